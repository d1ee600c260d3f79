"""Closes a user's link over the variables that it reads, so that changing them later does not change a model."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jboost.loss.links import Link, keywords_of
from jboost.loss.recording import Recording, record_jaxpr
from jboost.support import is_x64


@dataclasses.dataclass(frozen=True, eq=False)
class _RecordedFunction:
    """Replaces `Link.function`."""

    recordings: dict[bool, Recording]  # by whether JAX's x64 mode is on
    parameter_names: tuple[str, ...]
    output_structure: Any

    @property
    def __signature__(self) -> inspect.Signature:
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in self.parameter_names]
        return inspect.Signature([inspect.Parameter("_score", inspect.Parameter.POSITIONAL_ONLY), *keywords])

    def __call__(self, score: Array, /, **loss_params: Any) -> Any:
        recording = self.recordings.get(score.dtype == np.float64, self.recordings[False])
        leaves = jax.tree.leaves((score, loss_params))
        inputs = [jnp.asarray(leaf, dtype) for leaf, (_, dtype) in zip(leaves, recording.input_types, strict=True)]
        return self.output_structure.unflatten(recording(*inputs))


def record_link(link: Link, output_count: int, loss_params: Mapping[str, Any], options: Mapping[str, Any]) -> Link:
    """Return `link` as it behaves now, in JAX's current precision. `loss_params` stay arguments, and `options` do not."""
    if link.name is not None:
        return link
    keywords = keywords_of(link.function)
    parameters = {name: value for name, value in loss_params.items() if name in keywords}
    options = {name: value for name, value in options.items() if name in keywords}
    score = np.zeros(output_count if output_count > 1 else (), np.float64)
    recordings = {}
    for x64 in {False, is_x64()}:  # a float64 model predicts in float32 inside a caller's `jit`
        with jax.enable_x64(x64):
            arguments = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), (score, parameters)
            )
            try:
                jaxpr, outputs = jax.make_jaxpr(
                    lambda score, parameters: link.function(score, **options, **parameters), return_shape=True
                )(*arguments)
            except (TypeError, IndexError) as error:
                raise TypeError(
                    f"The link cannot be traced on one row's raw score of shape {score.shape}: {error}\n"
                    "Write it with jax.numpy, and pass its keywords in loss_params."
                ) from error
            recordings[x64] = record_jaxpr(jaxpr)
    return Link(_RecordedFunction(recordings, tuple(parameters), jax.tree.structure(outputs)))

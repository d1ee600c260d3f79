"""Links: from one row's raw score to its prediction. A model file can hold those that are named here."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """Compared by identity. A user's function gets a new `Link` at each fit, so no stale code is reused."""

    function: Callable[..., Any]
    name: str | None = None
    inverse: Callable[[Array], Array] | None = None

    def __call__(self, scores: Float[Array, "rows outputs"], loss_params: Mapping[str, Any]) -> Any:
        named = keywords_of(self.function)
        keywords = {name: value for name, value in loss_params.items() if name in named}
        return jax.vmap(lambda score: self.function(score, **keywords))(squeeze_outputs(scores))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_link, (self.name or self.function,)


def keywords_of(function: Callable[..., Any], n_positional: int = 1) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.values())[n_positional:]
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def squeeze_outputs(scores: Any) -> Any:
    """Users see no output axis where there is one output."""
    return scores[..., 0] if scores.shape[-1] == 1 else scores


def _sort_levels(score: Array, *, alpha: Any = None) -> Array:
    """Outputs that are levels of one target never cross. Those of several targets keep their order."""
    return jnp.sort(score) if np.size(alpha) > 1 else score


def _ordered_classes(score: Array, *, cuts: Array) -> Array:
    return jnp.diff(jax.nn.sigmoid(jnp.sort(cuts) - score), prepend=0, append=1)


def _location_and_scales(score: Array) -> Array:
    return jnp.exp(score).at[0].set(score[0])


def _mean_and_share(score: Array) -> Array:
    return jnp.stack([jnp.exp(score[0]), jax.nn.sigmoid(score[1])])


def split_mean_and_factor(score: Array) -> tuple[Array, Array]:
    """A mean, and the triangular factor `U` of the precision `U.T @ U`, whose diagonal is held as `-log`."""
    size = round(((8 * len(score) + 9) ** 0.5 - 3) / 2)
    factor = jnp.diag(jnp.exp(-score[size : 2 * size])).at[jnp.triu_indices(size, 1)].set(score[2 * size :])
    return score[:size], factor


def _mean_and_covariance(score: Array) -> dict[str, Array]:
    mean, factor = split_mean_and_factor(score)
    return {"mean": mean, "covariance": jnp.linalg.inv(factor.T @ factor)}


NAMED = {
    link.name: link
    for link in (
        Link(lambda score: score, "identity", lambda prediction: prediction),
        Link(lambda score: jax.nn.sigmoid(score), "sigmoid", jax.scipy.special.logit),
        Link(lambda score: jnp.exp(score), "exp", jnp.log),
        Link(lambda score: jax.nn.softmax(score), "softmax", jnp.log),
        Link(lambda score: jax.nn.softplus(score), "softplus", lambda mean: mean + jnp.log(-jnp.expm1(-mean))),
        Link(lambda score: jax.nn.sigmoid(2 * score), "sigmoid_of_double", lambda chance: jax.scipy.special.logit(chance) / 2),
        Link(lambda score: (score > 0).astype(score.dtype), "step"),
        Link(lambda score: jnp.argmax(score), "argmax"),
        Link(_ordered_classes, "ordered_classes"),
        Link(_sort_levels, "sort_levels"),
        Link(_location_and_scales, "location_and_scales"),
        Link(_mean_and_share, "mean_and_share"),
        Link(_mean_and_covariance, "mean_and_covariance"),
    )
}
_ALIASES = [
    (None, "identity"),
    (jax.nn.identity, "identity"),
    (jax.nn.sigmoid, "sigmoid"),
    (jax.lax.logistic, "sigmoid"),
    (jax.scipy.special.expit, "sigmoid"),
    (jnp.exp, "exp"),
    (jax.lax.exp, "exp"),
    (jax.nn.softmax, "softmax"),
    (jax.nn.softplus, "softplus"),
]


def as_link(link: str | Callable[..., Any] | None) -> Link:
    link = next((name for function, name in _ALIASES if function is link), link)
    if callable(link):
        return Link(link)
    if link not in NAMED:
        raise ValueError(f"There is no link named {link!r}. Pass a function, or one of {', '.join(map(repr, NAMED))}.")
    return NAMED[link]

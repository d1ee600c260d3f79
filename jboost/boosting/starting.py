"""The scores from which the first round starts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost.boosting.problem import Problem
from jboost.compiling import compiled
from jboost.data.shards import Shards
from jboost.kernels.backend import Backend
from jboost.kernels.fixed_point import row_sum, row_sums
from jboost.kernels.layout import Scores
from jboost.loss.calculus import Loss
from jboost.loss.rows import Rows, pad_scores, read_offset, score_dtype
from jboost.loss.start import find_start
from jboost.sharding import on_shards
from jboost.support import is_traced


class Origin(NamedTuple):
    """Where an earlier model left off."""

    scores: np.ndarray
    round: int
    optimizer_states: dict[str, Any]
    coefficients: np.ndarray
    first_noise: Any
    train_losses: np.ndarray | None  # None for a checkpoint, which always resumes the same fit

    def get_first_noise(self, mean_loss: float) -> Any:
        """Return `first_noise` if the training loss continues at `mean_loss`, and else 0, so that it is measured again.

        The noise has the scale of the earlier loss, labels and weights, and would misjudge the splits of others.
        """
        losses = self.train_losses
        if losses is None:
            return self.first_noise
        is_same_fit = len(losses) and np.isclose(mean_loss, losses[-1], rtol=1e-4, atol=1e-6 * np.ptp(losses))
        return self.first_noise if is_same_fit else 0


@compiled
def _begin(
    loss: Loss, rows: Rows, offset: Scores, given: Array, *, n_outputs: int, is_newton_step: bool, backend: Backend
) -> tuple[Array, ...]:
    """The start, which is found if `given` is NaN; the scores, their losses and the mean loss; and the loss's faults."""
    with backend.activate():
        offset = jnp.broadcast_to(offset, (len(offset), n_outputs))
        found, has_slope = find_start(loss, rows, offset, jnp.isnan(given[0]))
        start = jnp.where(jnp.isnan(given), found, given)
        if is_newton_step:
            gradient, hessian = row_sums(*loss.derivatives(offset, rows))
            start = -gradient / jnp.where(hessian > 0, hessian, jnp.inf)
        scores = start[None] + offset
        row_losses = lax.stop_gradient(loss.values(scores, rows))
        mean_loss = row_sum(row_losses) / loss.total_weight(rows)
        return start, scores, row_losses, mean_loss, has_slope, jnp.stack(rows.first_of(~jnp.isfinite(row_losses)))


def _given_start(problem: Problem, base_score: Any) -> Any:
    if base_score is None:
        return np.full(problem.n_outputs, np.nan, score_dtype())
    if isinstance(base_score, str):
        return np.zeros(problem.n_outputs, score_dtype())
    if np.size(base_score) not in (1, problem.n_outputs):
        raise ValueError(
            f"base_score has {np.size(base_score)} values, but there are {problem.n_outputs} outputs. Pass one, or one for each."
        )
    start = jnp.broadcast_to(jnp.asarray(base_score, score_dtype()), problem.n_outputs)
    start = start if problem.link.inverse is None else problem.link.inverse(start)
    if not is_traced(start) and not np.isfinite(start).all():
        raise ValueError(
            f"base_score is {base_score!r}, which the link {problem.link.name!r} cannot give. Pass a prediction, not a raw score."
        )
    return start


def _refuse_bad_start(start: Array, has_slope: Array, undefined: Array) -> None:
    count, row = np.asarray(undefined)
    if count:
        raise ValueError(
            f"The loss is not finite in {count:,} of the rows, such as row {row}, at the start {np.asarray(start).tolist()}. "
            "Check that row's label against the domain of the loss, or pass a base_score at which the loss is defined."
        )
    if not has_slope:
        raise ValueError(
            "The loss has a zero gradient in every row, at every score that was tried. It must depend on pred through smooth "
            "steps: replace a comparison, round, sign or argmax with a surrogate such as a sigmoid or a hinge."
        )


def begin(
    problem: Problem, loss: Loss, rows: list[Rows], shards: Shards, base_score: Any, origin: Origin | None, backend: Backend
) -> list[tuple[Array, Scores, Array, Array]]:
    """For each shard: the start, the scores, each row's loss, and the mean loss over all shards."""
    if origin is None:
        offsets = [read_offset(part, problem.n_outputs, problem.objective.offset_output) for part in shards.parts]
        given = _given_start(problem, base_score)
    else:
        offsets = [pad_scores(scores, shards.parts[0].padded_rows) for scores in shards.split(origin.scores)]
        given = np.zeros(problem.n_outputs, score_dtype())
    arguments = [(loss, own, offset, given) for own, offset in zip(rows, offsets, strict=True)]
    is_newton_step = origin is None and isinstance(base_score, str)
    results = on_shards(_begin, backend, arguments, n_outputs=problem.n_outputs, is_newton_step=is_newton_step, backend=backend)
    start, _, _, _, *faults = results[0]
    if not is_traced((start, faults)):
        _refuse_bad_start(start, *faults)
    return [own[:4] for own in results]

"""The second-order model of the loss that a round's trees are grown on, made safe for any loss."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jboost.boosting.noise import Noise, measure_noise
from jboost.boosting.settings import MAX_EXACT_OUTPUTS, Settings
from jboost.kernels.backend import over_shards
from jboost.kernels.fixed_point import row_sum, row_sums
from jboost.kernels.layout import Scores
from jboost.loss.calculus import Loss
from jboost.loss.landscape import defined
from jboost.loss.rows import Rows
from jboost.transforms import held_fixed
from jboost.tree.gain import Penalties

_DEFAULT_LAMBDA = 10  # rows of mean curvature
_DEFAULT_LAMBDA_OF_MANY = 30  # a leaf of many outputs has few rows that bear on each
_MAX_UNSOUND_SHARE = 0.01  # of the gradient's mass, in rows that have no positive curvature


class Undefined(NamedTuple):
    """Rows whose gradient is not finite, and which do not lie at their own minimum."""

    n_rows: Int32[Array, ""]
    first_row: Int32[Array, ""]


class Quadratic(NamedTuple):
    gradients: Scores
    hessians: Scores
    is_sound: Bool[Array, " outputs"]  # false where a constant has taken the Hessian's place
    penalties: Penalties
    min_child_weight: Float[Array, " outputs"]
    mean_hessian: Float[Array, " outputs"]
    noise: Noise


def _find_undefined(loss: Loss, rows: Rows, scores: Scores, gradients: Scores) -> Undefined:
    """Autodiff gives NaN at the tip of `sqrt(x**2)`, where 0 is right, but also behind a careless `where`."""
    is_suspect = ~jnp.isfinite(gradients)
    nudge = jnp.where(is_suspect, 2.0**-7 * jnp.maximum(jnp.abs(scores), 2.0**-7), 0)

    def look(carry: tuple[Array, Array], sign: Array) -> tuple[tuple[Array, Array], None]:
        return (jnp.fmin(*carry), loss.values(scores + sign * nudge, rows)), None

    (beside, here), _ = lax.scan(look, (jnp.full_like(rows.weight, jnp.inf),) * 2, jnp.array([-1, 1, 0], scores.dtype))
    floor = here - 8 * jnp.finfo(here.dtype).eps * row_sum(jnp.abs(defined(here))) / loss.total_weight(rows) * rows.weight
    is_undefined = is_suspect.any(axis=1) & ((loss.scope != "row") | ~jnp.isfinite(here) | (beside < floor))
    return Undefined(*rows.first_of(is_undefined))


def _constant_curvature(weight: Array, gradients: Scores, hessians: Scores, is_sound: Array) -> Float[Array, " outputs"]:
    """1 for a lone output. Among several, what makes each one's gain count as much as the others'."""
    if gradients.shape[1] == 1:
        return jnp.ones(1, gradients.dtype)
    squares, curvature = row_sum(gradients**2 / jnp.where(weight > 0, weight, 1)[:, None]), row_sum(hessians)
    typical_gain = jnp.where(is_sound, defined(squares / curvature), 0).sum() / is_sound.sum().astype(squares.dtype)
    constant = squares / jnp.where(typical_gain > 0, typical_gain * row_sum(weight), squares.mean())
    return jnp.where(defined(constant) > 0, constant, 1)


def _inspect(
    loss: Loss, rows: Rows, scores: Scores, gradients: Scores, hessians: Scores, may_be_sound: Array
) -> tuple[Array, Undefined, Array, Array]:
    """Whether every row is well behaved, which one quick pass shows. Only if not is the rest worked out."""
    n_outputs = scores.shape[1]

    def look_closely() -> tuple[Undefined, Array, Array]:
        is_finite = over_shards(jnp.sum(~jnp.isfinite(gradients), dtype=jnp.int32)) == 0
        undefined = lax.cond(is_finite, lambda: all_well[0], lambda: _find_undefined(loss, rows, scores, gradients))
        size, curvature = jnp.abs(defined(gradients)), defined(hessians)
        # The curvature of coupled rows may be an estimate, which is sometimes 0, so only its own mass counts.
        mass = size if loss.scope == "row" else jnp.abs(curvature)
        total, unsound = row_sums(mass, jnp.where(curvature > 0, 0, mass))
        is_sound = may_be_sound & (unsound < _MAX_UNSOUND_SHARE * total)
        return undefined, is_sound, _constant_curvature(rows.weight, size, jnp.maximum(curvature, 0), is_sound)

    all_well = (Undefined(jnp.int32(0), jnp.int32(0)), jnp.ones(n_outputs, bool), jnp.ones(n_outputs, scores.dtype))
    is_usable = jnp.isfinite(gradients) & jnp.isfinite(hessians) & ((hessians > 0) | ((hessians == 0) & (gradients == 0)))
    is_well = may_be_sound & (over_shards(jnp.sum(~is_usable, dtype=jnp.int32)) == 0)
    return is_well, *lax.cond(is_well, lambda: all_well, look_closely)


def approximate(
    loss: Loss,
    rows: Rows,
    scores: Scores,
    derivatives: tuple[Scores, Scores],
    settings: Settings,
    mode: str,
    weight_of_a_row: Array,
    first_noise: Array,
) -> tuple[Quadratic, Undefined, Array]:
    """`weight_of_a_row` is the share of all the weight that default penalties count as one row. `first_noise` is handed on."""
    is_well, undefined, is_sound, constant = held_fixed(_inspect)(loss, rows, scores, *derivatives, jnp.bool_(mode != "constant"))
    is_sound |= mode == "newton"

    def mended(gradients: Scores, hessians: Scores) -> tuple[Scores, Scores]:
        return defined(gradients), jnp.where(
            is_sound[None], jnp.maximum(defined(hessians), 0), rows.weight[:, None] * constant[None]
        )

    gradients, hessians = lax.cond(is_well, lambda *own: own, mended, *derivatives)
    is_needed = settings.has_default_lambda | settings.prune_noise | (scores.shape[1] > 1)
    mean_hessian = lax.cond(is_needed, row_sum, lambda _: jnp.ones_like(constant), hessians) * weight_of_a_row
    noise, flattening, first_noise = measure_noise(
        gradients, hessians, rows.weight, mean_hessian, first_noise, settings.prune_noise
    )

    def for_each_output(setting: Array, default: Array | float = jnp.nan) -> Array:
        return jnp.where(jnp.isnan(setting), default, jnp.broadcast_to(setting, mean_hessian.shape))

    default_rows = jnp.where(
        settings.prune_noise | (scores.shape[1] <= MAX_EXACT_OUTPUTS), _DEFAULT_LAMBDA, _DEFAULT_LAMBDA_OF_MANY
    )
    max_delta_step = jnp.where(settings.max_delta_step > 0, settings.max_delta_step, jnp.inf)
    penalties = Penalties(
        for_each_output(settings.reg_lambda, default_rows * mean_hessian * flattening),
        *map(for_each_output, (settings.reg_alpha, max_delta_step)),
    )
    return (
        Quadratic(gradients, hessians, is_sound, penalties, for_each_output(settings.min_child_weight), mean_hessian, noise),
        undefined,
        first_noise,
    )


def weight_of_a_row(weight: Float[Array, " rows"]) -> Float[Array, ""]:
    """A row counts as weight 1, or as the mean positive weight where that is less."""
    total, count = row_sums(weight, (weight > 0).astype(weight.dtype))
    return lax.stop_gradient(jnp.minimum(total / count, 1)) / total

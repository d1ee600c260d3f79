"""The second stage of a round: leaf values that are sure to lower the loss, and their derivatives.

Newton's step is tried where it is sound. A leaf in which it fails, or is unsound, gets the lowest
point of the true loss, found by search. If even that raises the loss, the step is halved until it does not.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jboost.boosting.curvature import Quadratic
from jboost.boosting.newton import newton_steps
from jboost.kernels.fixed_point import row_sum, sum_each
from jboost.kernels.layout import Summand
from jboost.loss.landscape import Assignment, Landscape, Steps, defined
from jboost.loss.search import Bracket, find_roots
from jboost.transforms import held_fixed, with_slope_of
from jboost.tree.arrays import Trees
from jboost.tree.constraints import monotone_bounds
from jboost.tree.gain import Bounds, Penalties
from jboost.tree.passes import is_leaf

_LEAST_SHARE = 2.0**-40
_SUFFICIENT_FALL = 0.4  # of what the slope promises; a whole Newton step on a parabola gives 0.5
_SLOPE_LEFT = 2.0**-14  # a search stops just short of level, at the near edge of a plateau


class Outcome(NamedTuple):
    """The loss after a step. It has no derivative."""

    by_row: Float[Array, " rows"]
    total: Float[Array, ""]


class Monotone(NamedTuple):
    """A monotone constraint on each output's tree."""

    left: Int32[Array, "outputs nodes"]
    signs: Float[Array, "outputs nodes"]  # of each node's feature
    newton_bounds: Bounds  # those that the search for splits assumed

    @classmethod
    def of(cls, trees: Trees, bounds: Bounds, signs: Any) -> "Monotone":
        left, feature = (jnp.broadcast_to(field, (signs.shape[1], field.shape[1])) for field in (trees.left, trees.feature))
        bounds = jax.tree.map(lambda end: end[0] if len(end) == 1 else end[..., 0].T, bounds)
        return cls(left, jnp.take_along_axis(signs.T, feature, axis=1), bounds)

    def bounds_for(self, steps: Steps, cover: Steps) -> Bounds:
        by_output = jax.vmap(monotone_bounds)(self.left, self.signs[..., None], steps.T[..., None], cover.T[..., None])
        return jax.tree.map(lambda end: end[..., 0].T, by_output)


class _Proposal(NamedTuple):
    newton: Steps
    gradients: Steps
    hessians: Steps
    is_sound: Bool[Array, " outputs"]
    penalties: Penalties
    learning_rate: Float[Array, ""]
    monotone: Monotone | None

    @property
    def target(self) -> Steps:
        reg_alpha = self.penalties.reg_alpha[None]
        return _SLOPE_LEFT * self.gradients + jnp.clip(self.gradients, -reg_alpha, reg_alpha)

    def steps(self, is_searched: Array, root: Steps) -> Steps:
        reg_lambda, _, max_delta_step = (penalty[None] for penalty in self.penalties)
        # Where Newton's step failed, the Hessian understates the curvature on the way to the root.
        secant = jnp.where(self.is_sound[None] & (root != 0), jnp.abs(self.gradients / jnp.where(root != 0, root, 1)), 0)
        curvature = jnp.maximum(self.hessians, secant)
        shrinkage = jnp.where(curvature > 0, curvature / jnp.where(curvature > 0, curvature + reg_lambda, 1), 1)
        return jnp.where(is_searched, jnp.clip(root * shrinkage, -max_delta_step, max_delta_step), self.newton)

    def values(self, verdict: "_Verdict", root: Steps) -> Steps:
        steps = self.steps(verdict.is_searched, root)
        if verdict.bounds is not None:
            lower, upper = verdict.bounds  # `clip` would halve the derivative of a step that only touches its bound
            steps = jnp.where(steps < lower, lower, jnp.where(steps > upper, upper, steps))
        # `defined` also keeps the product from fusing with a later sum, so predictions have the bits of training scores.
        return defined(steps * (self.learning_rate * verdict.share))


class _Before(NamedTuple):
    """Sums of the loss before the step."""

    by_leaf: Float[Array, " _"]  # one sum for all leaves if they share terms
    judged: Float[Array, " _"]  # as `_check` takes them


class _Verdict(NamedTuple):
    is_searched: Bool[Array, "nodes outputs"]
    bracket: Bracket
    share: Float[Array, "nodes 1"]  # of the step that is taken
    bounds: Bounds | None
    outcome: Outcome


def _search(
    landscape: Landscape, proposal: _Proposal, before: _Before, gradients: Array, is_wanted: Array, known: Bracket
) -> Bracket:
    """Outputs that keep Newton's step stay at 0 meanwhile."""
    dtype = gradients.dtype
    own_size = landscape.sums(jnp.abs(gradients))
    size, level = own_size.sum(axis=0), row_sum(jnp.abs(landscape.scores * gradients))
    # A loss over its slope is a distance, in whatever unit the scores have.
    reach = defined(jnp.abs(before.by_leaf[:, None]) / len(size) / (own_size if landscape.is_separable else size[None]))
    reach = jnp.where(reach > 0, reach, 1)
    guess = jnp.where(is_wanted, defined(reach * jnp.abs(proposal.gradients) / own_size), 0)
    eps = jnp.finfo(dtype).eps
    resolution = eps * jnp.maximum(defined(level / size)[None], guess)
    tolerance = jnp.clip((1 - proposal.learning_rate) / 4, 4 * eps, 0.25) if dtype == jnp.float32 else jnp.asarray(2.0**-36)
    found = find_roots(landscape.slopes, proposal.gradients, proposal.target, guess, resolution, tolerance)
    return jax.tree.map(lambda new, old: jnp.where(is_wanted, new, old), found, known)


def _loss_sums(landscape: Landscape, losses: Array, *, is_by_leaf: bool) -> Summand:
    judged = landscape.assignment if landscape.is_separable and is_by_leaf else Assignment.one_leaf()
    return Summand(losses if landscape.loss.scope == "batch" else landscape.sampled(losses), judged.leaves[0], judged.n_nodes)


def _check(landscape: Landscape, was: Array, proposal: _Proposal, values: Steps) -> tuple[Bool[Array, "nodes 1"], Outcome]:
    """Which leaves do not raise the loss, and the loss. Leaves that share a term of it, or a bound, pass or fail together."""
    loss, rows, _, _, factors = landscape
    after = loss.values(landscape.moved(values), rows)
    summands = [
        _loss_sums(landscape, after, is_by_leaf=proposal.monotone is None),
        *([] if factors is None else [Summand.whole(after)]),
    ]
    now, *others = sum_each(summands)
    total = others[0] if others else now
    rise = now - was - jnp.finfo(was.dtype).eps * (4 * jnp.abs(was) + 2.0**-9 * jnp.abs(was).max())  # beyond rounding
    if loss.coupling != "none":  # the outputs of a softmax can run far apart while the loss still creeps down
        rise -= _SUFFICIENT_FALL * (proposal.gradients * values).reshape(len(was), -1).sum(axis=1)
    is_lower = rise <= 0
    if loss.scope != "row":  # a loss that reweighs its terms as ranks change may rise while its slope still points onwards
        is_lower = lax.cond(
            is_lower[0], lambda: is_lower, lambda: jnp.isfinite(rise) & ((landscape.slopes(values) * values).sum() <= 0)
        )
    return jnp.broadcast_to(is_lower[:, None], (len(values), 1)), Outcome(after, total.sum())


def _judge(
    landscape: Landscape, proposal: _Proposal, row_losses: Array, before: _Before, gradients: Array, is_guarded: Array
) -> _Verdict:
    def attempt(carry: tuple[_Verdict, Array, Array]) -> tuple[_Verdict, Array, Array]:
        verdict, is_wanted, _ = carry
        bracket = lax.cond(
            is_wanted.any(),
            lambda: _search(landscape, proposal, before, gradients, is_wanted, verdict.bracket),
            lambda: verdict.bracket,
        )
        verdict = verdict._replace(is_searched=verdict.is_searched | is_wanted, bracket=bracket)
        if proposal.monotone is not None:
            verdict = verdict._replace(
                bounds=proposal.monotone.bounds_for(proposal.steps(verdict.is_searched, bracket.root), proposal.hessians)
            )
        values = proposal.values(verdict, bracket.root)
        is_lower, outcome = _check(landscape, before.judged, proposal, values)
        has_failed = ~(is_lower | (~is_guarded & jnp.isfinite(outcome.total))) & (
            (values != 0).any(axis=1, keepdims=True) | (proposal.monotone is not None)
        )
        # Coupled outputs cannot each find their own lowest point at once, so they keep Newton's direction.
        is_wanted = has_failed & ~verdict.is_searched & is_guarded & (landscape.loss.coupling == "none")
        halved = verdict.share * jnp.where(verdict.share > 1 / 8, 1 / 2, jnp.where(verdict.share > _LEAST_SHARE, 1 / 8, 0))
        share = jnp.where(has_failed & ~is_wanted.any(axis=1, keepdims=True), halved, verdict.share)
        return verdict._replace(share=share, outcome=outcome), is_wanted, (is_wanted | (share < verdict.share)).any()

    zeros = jnp.zeros_like(proposal.newton)
    verdict = _Verdict(
        zeros > 0,
        Bracket(zeros, zeros, zeros),
        jnp.ones_like(zeros[:, :1]),
        proposal.monotone and Bounds(zeros, zeros),
        Outcome(row_losses, zeros[0, 0]),  # only room for the result
    )
    return lax.while_loop(
        lambda carry: carry[2], attempt, (verdict, jnp.broadcast_to(~proposal.is_sound[None], zeros.shape), jnp.bool_(True))
    )[0]


def _root_to_first_order(landscape: Landscape, verdict: _Verdict, target: Steps) -> Steps:
    return lax.cond(
        verdict.is_searched.any(),
        jax.checkpoint(landscape.root_to_first_order),
        lambda *_: jnp.zeros_like(target),
        verdict.bracket,
        target,
    )


def fit_leaves(
    landscape: Landscape,
    quadratic: Quadratic,
    row_losses: Array,
    learning_rate: Array,
    monotone: Monotone | None,
    *,
    is_guarded: bool,
) -> tuple[Steps, Steps, Outcome, Steps]:
    """Leaf values, their sums of curvature, the loss after the step, and their sums of gradients.

    `row_losses` are those before it. A step that is not `is_guarded` may raise the loss, but never makes it infinite.
    """
    summands = [_loss_sums(landscape, row_losses, is_by_leaf=True)]
    summands += [] if monotone is None else [_loss_sums(landscape, row_losses, is_by_leaf=False)]
    gradients, hessians, *losses = landscape.sums_of((quadratic.gradients, quadratic.hessians), beside=summands)
    newton = defined(newton_steps(landscape, quadratic, gradients, hessians))
    newton = newton if monotone is None else jnp.clip(newton, *monotone.newton_bounds)
    proposal = _Proposal(
        newton, defined(gradients), defined(hessians), quadratic.is_sound, quadratic.penalties, learning_rate, monotone
    )
    verdict = held_fixed(_judge)(
        landscape, proposal, row_losses, _Before(losses[0], losses[-1]), quadratic.gradients, jnp.bool_(is_guarded)
    )
    root = with_slope_of(verdict.bracket.root, _root_to_first_order, landscape, verdict, proposal.target)
    values = proposal.values(verdict, root)
    values = values if monotone is None else jnp.where(jax.vmap(is_leaf)(monotone.left).T, values, 0)
    return values, proposal.hessians, verdict.outcome, proposal.gradients

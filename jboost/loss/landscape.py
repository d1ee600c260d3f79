"""The loss as a function of the values of leaves."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jboost import kernels
from jboost.kernels.fixed_point import segment_sums, sum_each
from jboost.kernels.layout import Scores, Summand
from jboost.loss.calculus import Loss
from jboost.loss.rows import Rows
from jboost.loss.search import Bracket
from jboost.support import pytree, static

Steps = Float[Array, "nodes outputs"]


@pytree
class Assignment:
    """Each row's leaf: in one tree for all outputs, or in a tree for each."""

    leaves: Int32[Array, "trees rows"]
    n_nodes: int = static()

    @classmethod
    def one_leaf(cls) -> "Assignment":
        return cls(jnp.zeros((1, 1), jnp.int32), 1)

    def spread(self, steps: Steps) -> Scores:
        if self.n_nodes == 1:
            return steps
        steps = kernels.unfused(steps)
        if len(self.leaves) == 1:
            return steps.at[self.leaves[0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.take_along_axis(steps, self.leaves.T, axis=0, mode="promise_in_bounds")

    def sums(self, values: Scores) -> Steps:
        if len(self.leaves) == 1:
            return segment_sums(values, self.leaves[0], self.n_nodes)
        return jax.lax.map(lambda pair: segment_sums(pair[0], pair[1], self.n_nodes), (values.T, self.leaves)).T


def defined(derivatives: Array) -> Array:
    return jnp.where(jnp.isfinite(derivatives), derivatives, 0)


class Landscape(NamedTuple):
    loss: Loss
    rows: Rows
    scores: Scores
    assignment: Assignment
    factors: Float[Array, " rows"] | None = None  # on the weights, from a sample of the rows

    def sampled(self, values: Array) -> Array:
        return values if self.factors is None else (values.T * self.factors.reshape(*[1] * (values.ndim - 1), -1)).T

    def sums(self, values: Scores) -> Steps:
        return self.assignment.sums(self.sampled(values))

    def sums_of(self, arrays: Sequence[Scores], *, beside: list[Summand]) -> list[Array]:
        """The `sums` of each array, and then other sums, which shards exchange all at once."""
        leaves, n_nodes = self.assignment.leaves, self.assignment.n_nodes
        if len(leaves) > 1:
            return [*map(self.sums, arrays), *sum_each(beside)]
        return sum_each([*(Summand(self.sampled(values), leaves[0], n_nodes) for values in arrays), *beside])

    @property
    def is_separable(self) -> bool:
        """Whether each term of the loss belongs to one leaf."""
        return self.loss.scope == "row" and len(self.assignment.leaves) == 1

    def moved(self, steps: Steps) -> Scores:
        return self.scores + self.assignment.spread(steps)

    def slopes(self, steps: Steps) -> Steps:
        """NaN for a leaf that leaves the loss's domain. A kink at which autodiff gives NaN counts as level."""
        values, gradients = self.loss.gradients(self.moved(steps), self.rows)
        return self.sums(jnp.where(jnp.isfinite(values)[:, None], jnp.where(jnp.isnan(gradients), 0, gradients), jnp.nan))

    def root_to_first_order(self, bracket: Bracket, target: Steps) -> Steps:
        """A function whose derivative, in all but the bracket, is that of the root that the search found.

        Where the loss is smooth that is one Newton step from the root. At a kink it is the point where
        the tangents on its two sides cross.
        """

        def ends_along(output: Array) -> tuple[Array, Array, Array]:
            """With one output at each end of its bracket, and the others at their roots: the rise, and the two slopes."""
            is_moved = (jnp.arange(bracket.root.shape[1]) == output)[None]
            near, far = (
                self.loss.gradients(self.moved(jnp.where(is_moved, end, bracket.root)), self.rows) for end in bracket[1:]
            )
            return far[0] - near[0], near[1][:, output], far[1][:, output]

        slope, curvature = (self.sums(defined(values)) for values in self.loss.derivatives(self.moved(bracket.root), self.rows))
        climb, near_slope, far_slope = (
            self.sums(defined(values).T) for values in jax.lax.map(ends_along, jnp.arange(bracket.root.shape[1]))
        )
        width, jump = bracket.far - bracket.near, far_slope - near_slope
        is_kink = jnp.abs(jump) > 4 * jnp.abs(curvature * width)
        crossing = (far_slope * width - climb) / jnp.where(is_kink, jump, 1)
        is_smooth = ~is_kink & (curvature > 0)
        return jnp.where(is_kink, crossing, jnp.where(is_smooth, (target - slope) / jnp.where(is_smooth, curvature, 1), 0))

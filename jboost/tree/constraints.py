"""What limits the splits of a node: monotone bounds, interaction sets and samples of the features."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jboost.randomness import Purpose, derive, uniform
from jboost.tree.gain import Bounds
from jboost.tree.passes import fold_down, fold_up


def draw_features(
    seeds: UInt32[Array, " nodes"], allowed: Bool[Array, "_ features"], share: Array, weights: Array
) -> Bool[Array, "nodes features"]:
    """A share of the allowed features, without replacement, in proportion to their weights. At least one."""
    count = jnp.maximum(jnp.floor(share * allowed.sum(axis=1).astype(share.dtype) + 1e-3).astype(jnp.int32), 1)
    arrivals = -jnp.log(uniform(seeds[:, None], jnp.arange(len(weights))[None])) / weights[None].astype(jnp.float32)
    arrivals = jnp.where(allowed, arrivals, jnp.inf)
    last = jnp.sort(arrivals, axis=1)[jnp.arange(len(seeds)), count - 1]
    return (arrivals <= last[:, None]) & (arrivals < jnp.inf)


class Context(NamedTuple):
    """What a node inherits from the splits above it. A field is None where nothing reads it."""

    bounds: Bounds | None
    path: UInt32[Array, " nodes"] | None  # names the node, however the nodes are numbered
    open_sets: Bool[Array, "nodes sets"] | None  # the interaction sets that hold every feature above
    last_feature: Int32[Array, " nodes"] | None


class Constraints(NamedTuple):
    """For one tree. A field is None where the constraint is off."""

    signs: Float32[Array, "features outputs"] | None
    interactions: Bool[Array, "sets features"] | None
    feature_weights: Float[Array, " features"]
    colsample_bylevel: Float[Array, ""] | None
    colsample_bynode: Float[Array, ""] | None
    seed: UInt32[Array, ""] | None = None
    candidates: Bool[Array, "tiles tile"] | None = None

    def roots(self, count: int) -> Context:
        no_bound = None if self.signs is None else jnp.full((count, self.signs.shape[1]), jnp.inf, jnp.float32)
        return Context(
            bounds=None if no_bound is None else Bounds(-no_bound, no_bound),
            path=None if self.colsample_bynode is None else jnp.zeros(count, jnp.uint32),
            open_sets=None if self.interactions is None else jnp.ones((count, len(self.interactions)), bool),
            last_feature=None if self.interactions is None else jnp.zeros(count, jnp.int32),
        )

    def child(self, parent: Context, feature: Array, weights: Float32[Array, "nodes 2 outputs"], is_right: bool) -> Context:
        """`weights` are those of both children, before their bounds."""
        if self.signs is not None and parent.bounds is not None:
            middle = jnp.clip(weights, parent.bounds.lower[:, None], parent.bounds.upper[:, None]).mean(axis=1)
            parent = parent._replace(bounds=_narrowed(parent.bounds, middle, self.signs[feature] * (1 if is_right else -1)))
        if parent.path is not None:
            parent = parent._replace(path=derive(parent.path, int(is_right)))
        if self.interactions is not None and parent.open_sets is not None:
            parent = parent._replace(open_sets=parent.open_sets & self.interactions.T[feature], last_feature=feature)
        return parent

    def allowed(self, context: Context, depth: Int32[Array, " nodes"], active: Array | None) -> Bool[Array, "_ features"] | None:
        """The features that each node may split on, of those `active` in the tree; None for all."""
        if all(part is None for part in (active, self.interactions, self.colsample_bylevel, self.colsample_bynode)):
            return None
        allowed = (self.feature_weights > 0 if active is None else active)[None]
        if self.colsample_bylevel is not None:
            allowed = draw_features(
                derive(self.seed, Purpose.LEVEL, depth), allowed, self.colsample_bylevel, self.feature_weights
            )
        if self.colsample_bynode is not None:
            allowed = draw_features(
                derive(self.seed, Purpose.NODE, context.path), allowed, self.colsample_bynode, self.feature_weights
            )
        if self.interactions is not None and context.open_sets is not None and context.last_feature is not None:
            is_last = context.last_feature[:, None] == jnp.arange(allowed.shape[1], dtype=jnp.int32)[None]
            allowed &= (depth == 0)[:, None] | is_last | (context.open_sets[:, :, None] & self.interactions[None]).any(axis=1)
        return allowed


def _narrowed(bounds: Bounds, middle: Array, side: Array) -> Bounds:
    """For a child that must lie above `middle` where `side` is positive, and below it where that is negative."""
    return Bounds(jnp.where(side > 0, middle, bounds.lower), jnp.where(side < 0, middle, bounds.upper))


def monotone_bounds(left: Array, signs: Float[Array, "nodes outputs"], values: Array, cover: Array) -> Bounds:
    """Bounds within which any leaf values are monotone. They change none that already keep their subtrees apart."""

    def combine(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
        return jnp.minimum(first[0], second[0]), jnp.maximum(first[1], second[1]), first[2] + second[2], first[3] + second[3]

    lowest, highest, total, mass = fold_up(left, (values, values, values * cover, cover), combine)
    edges = jnp.where(signs > 0, highest[left], lowest[left]), jnp.where(signs > 0, lowest[left + 1], highest[left + 1])
    middle = jnp.clip(total / jnp.where(mass > 0, mass, 1), jnp.minimum(*edges), jnp.maximum(*edges))

    def inherit(bounds: Bounds, parents: Array, is_right: Array) -> Bounds:
        return _narrowed(bounds, jnp.clip(middle[parents], *bounds), jnp.where(is_right[:, None], 1, -1) * signs[parents])

    return fold_down(left, Bounds(jnp.full_like(values, -jnp.inf), jnp.full_like(values, jnp.inf)), inherit)

"""DART: a round leaves out some earlier rounds, and then shares their weight with its own trees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jboost.boosting.settings import Plan, Settings
from jboost.kernels.layout import Keys, Scores
from jboost.model.prediction import add_trees
from jboost.randomness import Purpose, uniform
from jboost.tree.arrays import Trees


class Dropout(NamedTuple):
    is_dropped: Bool[Array, " trees"]
    dropped: Trees  # those trees first, then blank ones
    n_dropped: Int32[Array, ""]
    old_factor: Float[Array, ""]
    new_factor: Float[Array, ""]

    def contribution(self, like: Scores, keys: Keys, is_categorical: Array) -> Scores:
        """What the dropped trees add to the scores. Only they are walked."""
        rules = self.dropped.rules(is_categorical, keys.shape[-1])
        return add_trees(jnp.zeros_like(like), keys, rules, self.dropped.value, self.n_dropped)

    def reweigh(self, trees: Trees) -> Trees:
        return scaled(trees, jnp.where(self.is_dropped, self.old_factor, 1))


def scaled(trees: Trees, factors: Array) -> Trees:
    return trees._replace(
        value=trees.value * jnp.broadcast_to(factors, len(trees.left))[:, None, None], weight=trees.weight * factors
    )


def drop(
    trees: Trees, n_rounds: Array, per_round: int, learning_rate: Array, settings: Settings, seed: Array, plan: Plan
) -> Dropout:
    number = jnp.arange(len(trees.left) // per_round, dtype=jnp.int32)
    weights = jnp.where(
        number < n_rounds, lax.stop_gradient(trees.weight[::per_round]) if plan.sample_type == "weighted" else 1.0, 0
    )
    # Below 1 / n_rounds with a chance that is in proportion to the weight.
    draws = jnp.where(weights > 0, uniform(seed, Purpose.DROP, number) * weights.sum() / weights, jnp.inf)
    is_dropped = draws < settings.rate_drop * n_rounds.astype(draws.dtype)
    if plan.one_drop:
        arrivals = -jnp.log(uniform(seed, Purpose.ONE_DROP, number)) / weights
        is_dropped |= ~is_dropped.any() & (number == lax.argmin(arrivals, 0, jnp.int32)) & (weights > 0)
    is_dropped &= uniform(seed, Purpose.SKIP) >= settings.skip_drop

    count = is_dropped.sum(dtype=jnp.int32)
    peers = count.astype(learning_rate.dtype) if plan.normalize_type == "tree" else 1
    new_factor = jnp.where(count > 0, 1 / jnp.where(count > 0, peers + learning_rate, 1), 1)
    is_dropped = jnp.repeat(is_dropped, per_round)
    order = jnp.argsort(~is_dropped)
    dropped = jax.tree.map(lambda field: field[order], scaled(trees, is_dropped.astype(learning_rate.dtype)))
    return Dropout(is_dropped, dropped, count * per_round, peers * new_factor, new_factor)

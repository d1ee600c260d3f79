"""The first stage of a round: the splits of its trees, and each row's leaf. Nothing here is differentiated."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jboost.boosting.curvature import Quadratic
from jboost.boosting.settings import Plan, Settings
from jboost.boosting.sketch import sketch
from jboost.boosting.tree_methods import curvature_quantiles, midway_thresholds, pruned
from jboost.data.binning import Binned
from jboost.kernels.fixed_point import histogram_rounding, times_power_of_two
from jboost.kernels.keys import MINUS_INFINITY
from jboost.loss.rows import Rows
from jboost.randomness import Purpose, derive
from jboost.tree.arrays import Trees
from jboost.tree.constraints import draw_features
from jboost.tree.gain import Bounds, make_scorer
from jboost.tree.grower import Sample, grow, sample_of
from jboost.tree.level_grower import can_grow_by_level, grow_by_level


class Grown(NamedTuple):
    trees: Trees  # only their splits
    leaves: Int32[Array, "*trees rows"]
    bounds: Bounds | None


def _grow_tree(
    binned: Binned, rows: Rows, sample: Sample, quadratic: Quadratic, settings: Settings, seed: Array, plan: Plan
) -> Grown:
    store, constraints, dtype = binned.store, settings.constraints._replace(seed=seed), quadratic.gradients.dtype
    if settings.colsample_bytree is not None:
        weights = constraints.feature_weights
        active = draw_features(derive(seed, Purpose.TREE)[None], (weights > 0)[None], settings.colsample_bytree, weights)[0]
        store = dataclasses.replace(store, active=active)
    rounding, is_exact = histogram_rounding(quadratic.gradients, quadratic.hessians), plan.tree_method == "exact"
    width, noise = quadratic.gradients.shape[1], quadratic.noise
    gamma = settings.gamma + noise.least_gain(width)
    scorer = make_scorer(quadratic.penalties, quadratic.min_child_weight, gamma, rounding.exponent, noise.gain.sum() / width)
    is_pruned = settings.prune_noise | is_exact  # afterwards, since a weak split may open the way to a strong one
    if plan.tree_method == "approx":
        constraints = constraints._replace(candidates=curvature_quantiles(store, rounding, sample, scorer, plan.n_quantiles))
    structure = (grow_by_level if can_grow_by_level(store, rounding, plan.growth) else grow)(
        store,
        rounding,
        sample,
        scorer._replace(gamma=jnp.where(is_pruned, 0, scorer.gamma)),
        constraints,
        settings.limits,
        plan.growth,
    )
    structure = lax.cond(is_pruned, pruned, lambda structure, _: structure, structure, scorer.gamma)

    left, rules, gain, leaves, bounds = structure
    threshold = jnp.where(
        rules.bin[:, None] > 0, binned.edges.at[rules.feature, rules.bin].get(mode="clip"), MINUS_INFINITY[None]
    )
    threshold = midway_thresholds(binned, structure, rows.weight > 0, threshold) if is_exact else threshold
    threshold = jnp.where(((left > 0) & ~store.layout.is_categorical[rules.feature])[:, None], threshold, 0)
    gain = times_power_of_two(gain.astype(dtype), scorer.gain_exponent)
    bounds = jax.tree.map(
        lambda end: times_power_of_two(
            end.astype(dtype), (rounding.exponent[:width] - rounding.exponent[width : 2 * width])[None]
        ),
        bounds,
    )
    trees = Trees(*[None] * len(Trees._fields))._replace(left=left, feature=rules.feature, threshold=threshold, gain=gain)
    return Grown(trees._replace(missing_left=rules.missing_left, categories=rules.categories), leaves, bounds)


def grow_trees(
    binned: Binned, rows: Rows, factors: Array | None, quadratic: Quadratic, settings: Settings, seed: Array, *, plan: Plan
) -> Grown:
    """One tree for all outputs, or one for each, stacked. `factors` are those of the row sample."""
    sample = sample_of(None if factors is None else factors > 0, rows.n_rows, len(rows.weight))
    if factors is not None:
        quadratic = quadratic._replace(
            gradients=quadratic.gradients * factors[:, None], hessians=quadratic.hessians * factors[:, None]
        )
    if not plan.tree_for_each_output:
        return jax.tree.map(
            lambda field: field[None], _grow_tree(binned, rows, sample, sketch(quadratic, seed), settings, seed, plan)
        )

    def for_output(own: tuple[Quadratic, Array | None, Array]) -> Grown:
        own_settings = settings._replace(constraints=settings.constraints._replace(signs=own[1]))
        return _grow_tree(binned, rows, sample, own[0], own_settings, derive(seed, own[2]), plan)

    by_output = jax.tree.map(lambda field: field.T[..., None], (quadratic, settings.constraints.signs))
    return lax.map(for_output, (*by_output, jnp.arange(len(quadratic.is_sound))))

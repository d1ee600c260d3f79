"""Searches for the lowest point of many one-dimensional losses at once, from their slopes alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost.kernels.fixed_point import times_power_of_two

_FARTHEST = 1e30


class Bracket(NamedTuple):
    """Where the slope reaches its target, between a step that falls short and one that goes too far."""

    root: Array
    near: Array
    far: Array


class _Search(NamedTuple):
    trial: Array
    near: Array
    far: Array
    near_excess: Array  # the share of the first slope's excess over the target that is left at `near`
    far_excess: Array
    streak: Array  # trials in a row that fell short (positive) or went too far (negative)
    is_open: Array


def _interpolated(search: _Search) -> Array:
    """The best guess at the root that lies within the loss's domain."""
    share = search.near_excess / (search.near_excess - search.far_excess)
    return jnp.where(jnp.isnan(share) | (search.far == jnp.inf), search.near, search.near + share * (search.far - search.near))


def _next_trial(search: _Search, previous: _Search) -> Array:
    _, near, far, near_excess, far_excess, streak, _ = search
    # Repeated misses on one side widen the stride, so that a guess that is off by 1e20 costs few trials.
    stride = times_power_of_two(jnp.ones_like(near), 1 << jnp.clip(jnp.abs(streak) - 1, 0, 4))
    fall = previous.near_excess - near_excess
    secant = jnp.where(fall > 0, near + 1.2 * near_excess * (near - previous.near) / fall, jnp.inf)
    outwards = jnp.clip(secant, near * jnp.where(streak > 2, 2, 1.1), near * 2 * stride)

    share = jnp.clip(jnp.nan_to_num(near_excess / (near_excess - far_excess), nan=0.5), 0.02, 0.98)
    halfway = jnp.where(near > 0, jnp.sqrt(near) * jnp.sqrt(far), far * jnp.minimum(share, 1 / stride))
    inwards = jnp.where((jnp.abs(streak) > 1) | ((near > 0) & (far > 16 * near)), halfway, near + share * (far - near))
    return jnp.where(far == jnp.inf, outwards, inwards)


def find_roots(
    slopes_at: Callable[[Array], Array], slope: Array, target: Array, guess: Array, resolution: Array, tolerance: Array
) -> Bracket:
    """Walk downhill from 0, where the slope is `slope`, until it has fallen to `target`.

    `slopes_at` gives NaN outside the loss's domain. `guess` is the length of a first step, or 0 to
    stay. A search ends within `tolerance` of the root, relative to the step or to the slope, or
    within `resolution`. All end once those that go on hold less than `tolerance` of their column's slope.
    """
    direction, excess = -jnp.sign(slope), slope - target

    def advance(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        count, old = carry
        slopes = slopes_at(direction * old.trial)
        left = (slopes - target) / excess
        is_short = left > 0
        new = old._replace(
            near=jnp.where(is_short, old.trial, old.near),
            far=jnp.where(is_short, old.far, old.trial),
            near_excess=jnp.where(is_short, left, old.near_excess),
            far_excess=jnp.where(is_short, old.far_excess, left),
            streak=jnp.where(is_short, jnp.maximum(old.streak, 0) + 1, jnp.minimum(old.streak, 0) - 1),
        )
        # A slope of exactly 0 may lie far out on a plateau, whose near edge is wanted.
        is_level = (jnp.abs(left) <= tolerance) & ((slopes != 0) | (target == 0))
        is_tight = new.far - new.near <= jnp.maximum(tolerance * new.near, resolution)
        is_endless = new.near > _FARTHEST
        settled = jnp.where(is_level, old.trial, jnp.where(is_endless, guess, _interpolated(new)))
        is_done = is_level | is_tight | is_endless
        new = new._replace(trial=jnp.where(is_done, settled, _next_trial(new, old)), is_open=~is_done)
        return count + 1, jax.tree.map(lambda changed, kept: jnp.where(old.is_open, changed, kept), new, old)

    is_open, zeros = (guess > 0) & (excess * direction < 0), jnp.zeros_like(slope)
    first = _Search(
        jnp.where(is_open, guess, 0), zeros, zeros + jnp.inf, zeros + 1, zeros, jnp.zeros(slope.shape, jnp.int32), is_open
    )
    max_trials = 3 * jnp.finfo(slope.dtype).nmant
    stakes = jnp.where(is_open, jnp.abs(slope), 0)

    def is_unfinished(carry: tuple[Array, _Search]) -> Array:
        count, search = carry
        return (jnp.where(search.is_open, stakes, 0).sum(axis=0) > tolerance * stakes.sum(axis=0)).any() & (count < max_trials)

    _, search = lax.while_loop(is_unfinished, advance, (jnp.int32(0), first))
    root = jnp.where(search.is_open, _interpolated(search), search.trial)
    return Bracket(
        *(
            jnp.where(is_open, direction * steps, 0)
            for steps in (root, search.near, jnp.where(search.far < jnp.inf, search.far, root))
        )
    )

"""`prune_noise`: what keeps a long fit from learning noise, with no rows held out.

A split drawn at random gains about `sum(g**2) / sum(h)`. A split must gain a multiple of that, which falls as less of the
first noise is left, since what remains is then more often fine structure. A model that grows sure of its training rows
flattens its loss, so penalties follow the curvature of the first round rather than falling with it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jboost.kernels.fixed_point import row_sums
from jboost.kernels.layout import Scores
from jboost.loss.landscape import defined

_FIRST_MULTIPLE, _LEAST_SHARE = 7, 0.1  # chosen with benchmarks/defaults.py


class Noise(NamedTuple):
    """All zeros where `prune_noise` is off."""

    gain: Float[Array, " outputs"]  # of a random split
    multiple: Float[Array, " outputs"]

    def least_gain(self, width: int) -> Float[Array, ""]:
        """For a tree whose search sees this many outputs."""
        return (self.gain * (self.multiple + width - 1)).sum() / width


def measure_noise(
    gradients: Scores,
    hessians: Scores,
    weight: Array,
    mean_hessian: Array,
    first: Float[Array, "2 outputs"],
    is_on: Array,
) -> tuple[Noise, Float[Array, " outputs"], Float[Array, "2 outputs"]]:
    """The noise; a factor on the default `reg_lambda`; and the first round's gain and mean curvature, which were 0 until then."""

    def gain_of_a_random_split(gradients: Scores, hessians: Scores, weight: Array) -> Array:
        return defined(jnp.divide(*row_sums(gradients * (gradients / jnp.where(weight > 0, weight, 1)[:, None]), hessians)))

    gain = lax.cond(
        is_on, gain_of_a_random_split, lambda *_: jnp.zeros_like(mean_hessian), *lax.stop_gradient((gradients, hessians, weight))
    )
    first = jnp.where(is_on & (first == 0), jnp.stack([gain, mean_hessian]), first)
    flattening = jnp.maximum(first[1] / jnp.where(mean_hessian > 0, mean_hessian, 1), 1)
    multiple = _FIRST_MULTIPLE * jnp.clip(defined(gain / first[0]), _LEAST_SHARE, 1) * jnp.sqrt(flattening)
    return Noise(gain, lax.stop_gradient(multiple)), jnp.where(is_on, flattening, 1), first

"""Ways to tell JAX what to differentiate and what to batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost.kernels.backend import active_backend


def held_fixed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with no derivative, and run once for each member of a `vmap`.

    `grad` fails on kernels and on loops of unknown length, and a batched loop would copy all its
    state at each turn. Every array must come in as an argument.
    """
    return lambda *args: jax.custom_batching.sequential_vmap(function)(*lax.stop_gradient(args))


def with_slope_of(value: Any, function: Callable[..., Any], *args: Any) -> Any:
    """`value`, with the derivative of `function(*args)`, which runs only if that is asked for."""
    backend = active_backend()

    def differentiate(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        with backend.activate():
            return carrier(*primals), jax.jvp(function, primals[1], tangents[1])[1]

    carrier: Any = jax.custom_jvp(lambda value, args: value)
    carrier.defjvp(differentiate)
    return carrier(value, args)


def choose_cheaply(condition: Array, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`lax.cond` for branches of little work. An accelerator computes both, since the host would have to read `condition`."""
    if not active_backend().is_accelerator:
        return lax.cond(condition, if_true, if_false, *operands)
    return jax.tree.map(functools.partial(jnp.where, condition), if_true(*operands), if_false(*operands))

"""The diagonal of a Hessian, from as few Hessian-vector products as its structure allows.

Losses such as softmax and the listwise ones mix their inputs only through a few sums. Their Hessian
is a diagonal plus a low-rank term, and cutting the product at those sums gives both exactly.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

Coupling = Literal["none", "low_rank", "dense"]

_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type", "copy"}
_RESHAPING = {"reshape", "squeeze", "expand_dims", "broadcast_in_dim"}


class _MixesElements(Exception):
    pass


def _evaluate(closed: Any, inputs: Sequence[tuple[Any, bool]], at_sum: Callable[[Array], Array]) -> list[tuple[Any, bool]]:
    """Run a linear jaxpr on pairs: a value, and whether it follows the input element by element."""
    jaxpr = closed.jaxpr
    known = {variable: (value, False) for variable, value in zip(jaxpr.constvars, closed.consts, strict=True)}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[tuple[Any, bool]]:
        return [(atom.val, False) if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        operands, name = read(equation.invars), equation.primitive.name
        if name == "jit":
            known.update(zip(equation.outvars, _evaluate(equation.params["jaxpr"], operands, at_sum), strict=True))
            continue
        if equation.primitive.multiple_results:
            raise _MixesElements
        result = equation.primitive.bind(*(value for value, _ in operands), **equation.params)
        sizes = {value.size for value, follows in operands if follows}
        if sizes and result.size == 1:
            result, sizes = at_sum(result), set()
        elif sizes and (name not in _ELEMENTWISE | _RESHAPING or sizes != {result.size}):
            raise _MixesElements
        known[equation.outvars[0]] = (result, bool(sizes))
    return read(jaxpr.outvars)


def _low_rank_diagonal(product: Callable[[Array], Array], x: Array) -> tuple[Array, int]:
    """The diagonal, and the rank of the rest."""
    closed = jax.make_jaxpr(product)(x)

    def run(vector: Array, replace: Callable[[int, Array], Array]) -> tuple[Array, list[Array]]:
        sums: list[Array] = []

        def at_sum(value: Array) -> Array:
            sums.append(value)
            return replace(len(sums) - 1, value)

        return _evaluate(closed, [(vector, True)], at_sum)[0][0], sums

    diagonal, sums = run(jnp.ones_like(x), lambda _, value: jnp.zeros_like(value))
    if 2 * len(sums) >= x.size:
        raise _MixesElements
    for cut in range(len(sums)):
        response, _ = run(jnp.zeros_like(x), lambda index, value: jnp.full_like(value, index == cut))  # noqa: B023
        diagonal += response * jax.grad(lambda vector: run(vector, lambda _, value: value)[1][cut].sum())(x)  # noqa: B023
    return diagonal, len(sums)


def _probed_diagonal(product: Callable[[Array], Array], x: Array, n_probes: int) -> Array:
    """Exact with a probe for each element. With fewer, elements share probes, and random signs cancel their coupling."""
    n_probes = min(n_probes, x.size)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], x.size)
    probes = np.where(np.arange(x.size) % n_probes == np.arange(n_probes)[:, None], signs, 0).reshape(-1, *x.shape)
    if n_probes <= 4:  # XLA fuses a short chain far better than a batch
        return functools.reduce(jnp.add, (probe * product(probe) for probe in jnp.asarray(probes, x.dtype)))
    return jax.vmap(lambda probe: probe * product(probe))(jnp.asarray(probes, x.dtype)).sum(axis=0)


def hessian_diagonal(product: Callable[[Array], Array], x: Array, max_probes: int) -> tuple[Array, Coupling]:
    """`product` multiplies by the Hessian at `x`. It is exact unless the Hessian is dense and wider than `max_probes`."""
    if x.size == 1:
        return product(jnp.ones_like(x)), "none"
    try:
        diagonal, rank = _low_rank_diagonal(product, x)
    except _MixesElements:
        return _probed_diagonal(product, x, max_probes), "dense"
    return diagonal, "low_rank" if rank else "none"

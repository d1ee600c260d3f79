"""A user's function as it behaved at one moment, in a form on which compiled code can be keyed.

A function's identity misses a changed global, and so would reuse stale code. Two functions with the
same operations are the same program, so a new lambda for each fit compiles nothing.
"""

import dataclasses
import enum
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jboost.support import pytree, static

# The derivative rules under these paths are JAX's own, and wrap none of the user's. Those in lax/control_flow do: custom_root.
_JAX_RULES = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", *path)
    for path in (("lax", "other.py"), ("nn", ""), ("numpy", ""), ("scipy", ""))
)
_PLAIN_TYPES = (int, float, str, enum.Enum, np.generic, np.dtype, jax.sharding.Mesh, jax.sharding.AbstractMesh)


class _Opaque(Exception):
    """A jaxpr holds Python code, such as a user's rule for a derivative."""


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    results: Any
    digest: bytes = b""


@pytree
class Frozen:
    constants: list[Any]  # the arrays that the function closed over
    program: _Program = static()

    @property
    def shapes(self) -> list[tuple[Any, Any]]:
        return shapes_of([variable.aval for variable in self.program.jaxpr.invars])

    def __call__(self, *args: Any) -> Any:
        return jax.tree.unflatten(
            self.program.results, jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(args))
        )


def shapes_of(tree: Any) -> list[tuple[Any, Any]]:
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def abstract(tree: Any, *leading: int, drop: int = 0) -> Any:
    """Shapes and dtypes only, with `drop` first axes replaced by `leading`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape[drop:]), leaf.dtype), tree)


def _describe(value: Any) -> Any:
    """All of a jaxpr that decides what it does. Its text would not do, as that shortens arrays."""
    if hasattr(value, "eqns"):
        jaxpr, numbers = getattr(value, "jaxpr", value), dict[Any, int]()

        def named(atoms: Any) -> list[Any]:
            return [
                (
                    _describe(np.asarray(one.val)) if isinstance(one, core.Literal) else numbers.setdefault(one, len(numbers)),
                    str(one.aval),
                    getattr(one.aval, "weak_type", None),
                )
                for one in atoms
            ]

        inputs = named([*jaxpr.constvars, *jaxpr.invars])
        steps = [
            (one.primitive.name, named(one.invars), _describe(tuple(one.params.items())), named(one.outvars))
            for one in jaxpr.eqns
        ]
        return inputs, steps, named(jaxpr.outvars)
    if isinstance(value, tuple | list):
        return [
            (_describe(one), _describe(getattr(one, "consts", ()))) if hasattr(one, "eqns") else _describe(one) for one in value
        ]
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        return str(value.dtype), np.asarray(value).tobytes()
    if str(getattr(getattr(value, "debug_info", None), "func_filename", "")).startswith(_JAX_RULES):
        return value.debug_info.func_src_info
    if value is None or isinstance(value, _PLAIN_TYPES) or type(value).__name__ == "UnspecifiedValue":
        return repr(value)
    raise _Opaque


def freeze(function: Callable[..., Any], *args: Any, use: Callable[..., Any] = Frozen.__call__) -> Frozen:
    """`use(frozen, *args)` does all that will be done with the function, such as taking its derivatives."""
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    frozen = Frozen(list(closed.consts), _Program(closed.jaxpr, jax.tree.structure(shapes)))
    try:
        text = repr(_describe(closed.jaxpr))
    except _Opaque:  # lowering runs the user's rules, but takes ten times as long
        text = jax.jit(lambda *args: use(*args), keep_unused=True).lower(abstract(frozen), *args).as_text()
        if "callback" in text:  # the text does not say which Python function is called back
            text += str(id(closed.jaxpr))
    digest = hashlib.sha256((text + str(frozen.program.results)).encode()).digest()
    return Frozen(frozen.constants, dataclasses.replace(frozen.program, digest=digest))

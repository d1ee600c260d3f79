"""Records a JAX function as plain data: its primitives, with a copy of every value that it reads.

A jaxpr cannot serve for this. It aliases the NumPy arrays that the function closed over, calls custom derivative
rules lazily, and cannot be pickled.
"""

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core


class _Step(NamedTuple):
    operation: Callable[..., Sequence[Any]]
    operands: tuple[Any, ...]  # a Python int is the index of an earlier value; anything else is a constant


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A function from arrays to a list of arrays."""

    input_types: tuple[tuple[tuple[int, ...], Any], ...]  # (shape, dtype)
    steps: tuple[_Step, ...]
    outputs: tuple[Any, ...]  # encoded like `_Step.operands`

    def __call__(self, *inputs: Any) -> list[Any]:
        values = list(inputs)

        def resolve_operands(operands: tuple[Any, ...]) -> list[Any]:
            return [values[operand] if type(operand) is int else operand for operand in operands]

        for operation, operands in self.steps:
            values += operation(*resolve_operands(operands))
        return resolve_operands(self.outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class _JaxprParameter:
    """A parameter of a primitive that is itself a program, such as the body of a loop."""

    recording: Recording
    is_closed: bool

    def build_jaxpr(self) -> Any:
        closed = jax.make_jaxpr(self.recording)(*(jax.ShapeDtypeStruct(*entry) for entry in self.recording.input_types))
        return closed if self.is_closed else closed.jaxpr


@dataclasses.dataclass(frozen=True, eq=False)
class _PrimitiveCall:
    primitive: core.Primitive
    params: dict[str, Any]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        params = jax.tree.map(lambda value: value.build_jaxpr() if isinstance(value, _JaxprParameter) else value, self.params)
        return _bind_primitive(self.primitive, params, *inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_primitive_call, (_find_import_path(self.primitive), self.params)


@dataclasses.dataclass(frozen=True, eq=False)
class _FunctionCall:
    """A call of a `jit`, `custom_jvp` or `custom_vjp` function."""

    body: Recording
    jvp: Recording | None = None  # of the inputs, then their tangents
    vjp: Recording | None = None  # of the inputs, then the outputs' cotangents

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        body = jax.jit(self.body)
        function: Any = body
        if (jvp := self.jvp) is not None:
            function = jax.custom_jvp(lambda *inputs: body(*inputs))
            function.defjvp(lambda primals, tangents: (function(*primals), jvp(*primals, *tangents)))
        elif (vjp := self.vjp) is not None:
            function = jax.custom_vjp(lambda *inputs: body(*inputs))
            function.defvjp(
                lambda *primals: (body(*primals), primals), lambda primals, cotangents: tuple(vjp(*primals, *cotangents))
            )
        return function(*inputs)


def _bind_primitive(primitive: core.Primitive, params: dict[str, Any], *inputs: Any) -> list[Any]:
    result = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


@functools.cache
def _find_import_path(primitive: core.Primitive) -> str:
    """Return the shortest "module:attribute" of `primitive`, which is the public one if it has several."""
    paths = [
        f"{module_name}:{name}"
        for module_name, module in sys.modules.copy().items()
        for name, value in getattr(module, "__dict__", {}).copy().items()
        if value is primitive
    ]
    if not paths:
        raise TypeError(f"The JAX primitive {primitive.name!r} cannot be pickled, because no module defines it.")
    return min(sorted(paths), key=len)


def _restore_primitive_call(import_path: str, params: dict[str, Any]) -> _PrimitiveCall:
    return _PrimitiveCall(pkgutil.resolve_name(import_path), params)


def _copy_constant(value: Any, aval: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.array(value, aval.dtype)


def _is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def _record_derivative_rule(equation: Any) -> dict[str, Recording]:
    """Return the `jvp` or `vjp` argument of `_FunctionCall`."""
    function = functools.partial(_bind_primitive, equation.primitive, equation.params)

    def compute_jvp(primals: list[Any], tangents: list[Any]) -> Any:
        return jax.jvp(function, primals, tangents)[1]

    def compute_vjp(primals: list[Any], cotangents: list[Any]) -> Any:
        return jax.vjp(function, *primals)[1](cotangents)

    is_forward = equation.primitive.name == "custom_jvp_call"
    primals = [variable.aval for variable in equation.invars]
    tangents = [variable.aval.to_tangent_aval() for variable in (equation.invars if is_forward else equation.outvars)]
    arguments = jax.tree.map(lambda aval: jax.ShapeDtypeStruct(aval.shape, aval.dtype), (primals, tangents))
    jaxpr = jax.make_jaxpr(compute_jvp if is_forward else compute_vjp)(*arguments)
    # A rule usually calls its own function, so recording the rules inside it would not terminate.
    return {"jvp" if is_forward else "vjp": record_jaxpr(jaxpr, with_derivative_rules=False)}


def _record_equation(equation: Any, with_derivative_rules: bool) -> Callable[..., Sequence[Any]]:
    if equation.primitive.name == "jit":
        return _FunctionCall(record_jaxpr(equation.params["jaxpr"], with_derivative_rules=with_derivative_rules))
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        body = record_jaxpr(equation.params["call_jaxpr"], with_derivative_rules=False)
        return _FunctionCall(body, **(_record_derivative_rule(equation) if with_derivative_rules else {}))

    def record_parameter(value: Any) -> Any:
        if not _is_jaxpr(value):
            return value
        return _JaxprParameter(record_jaxpr(value, with_derivative_rules=with_derivative_rules), hasattr(value, "consts"))

    return _PrimitiveCall(equation.primitive, jax.tree.map(record_parameter, dict(equation.params), is_leaf=_is_jaxpr))


def record_jaxpr(closed: Any, *, with_derivative_rules: bool = True) -> Recording:
    """Convert a closed jaxpr, or an open one with no constants, to a `Recording`."""
    jaxpr = getattr(closed, "jaxpr", closed)
    operands: dict[Any, Any] = {variable: index for index, variable in enumerate(jaxpr.invars)}
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        operands[variable] = _copy_constant(value, variable.aval)

    def encode_operands(atoms: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(_copy_constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else operands[atom] for atom in atoms)

    steps = []
    value_count = len(jaxpr.invars)
    for equation in jaxpr.eqns:
        steps.append(_Step(_record_equation(equation, with_derivative_rules), encode_operands(equation.invars)))
        operands.update({variable: index for index, variable in enumerate(equation.outvars, value_count)})
        value_count += len(equation.outvars)
    input_types = tuple((variable.aval.shape, variable.aval.dtype) for variable in jaxpr.invars)
    return Recording(input_types, tuple(steps), encode_operands(jaxpr.outvars))

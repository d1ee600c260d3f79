"""`jax.jit`, with the compiler's options that suit programs of many small parts."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jboost import executables
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.forking import check_not_forked
from jboost.support import is_traced, is_x64

# A compiled boosting round holds about 400 memory maps and 20 MB, and Linux allows a process 65,530 maps by default.
_MAX_PROGRAMS = 24
MAX_SMALL_PROGRAMS = 256  # for functions that contain no loss, and that are called with many shapes

# These cut compile time by a third. The older emitters, which are gone from JAX 0.11, make scatters slow.
_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {"xla_llvm_disable_expensive_passes": True}
)
_OPTIONS["xla_disable_hlo_passes"] = "while-loop-invariant-code-motion"  # it holds 11 bytes a row to save trivial work
# XLA gives a reduction to its library YNNPACK only above some size, and that sums in another order. A row's loss would then
# depend on the number of rows in its shard. Products of matrices still go to the library.
_LOSS_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def _jit_copy(function: Callable[..., Any], **jit_options: Any) -> Any:
    """JAX keeps traces and executables for as long as their function lives, so dropping a copy releases all of them."""

    @functools.wraps(function)
    def copy(*args: Any, **static_args: Any) -> Any:
        return function(*args, **static_args)

    return jax.jit(copy, **jit_options)


def _get_signature(args: tuple[Any, ...], static_args: dict[str, Any]) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten((args, {}))
    types = tuple((aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, leaves))
    return structure, types, tuple(static_args.items()), is_x64()


def _find_placement(args: tuple[Any, ...], backend: Backend) -> executables.Placement | None:
    """Return where a program runs, if it is compiled ahead of time and cached on disk: on a lone CPU, or on one GPU."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return None
    if backend.family == "cpu":
        is_only_device = jax.device_count() == 1 and jax.default_backend() == "cpu"
        return executables.Placement(None, is_committed=False) if is_only_device else None
    if backend.family not in ("gpu", "cuda") or backend.mesh is not None:
        return None
    devices = {device for leaf in jax.tree.leaves(args) if getattr(leaf, "committed", False) for device in leaf.devices()}
    return None if len(devices) > 1 else executables.Placement(next(iter(devices), find_device(None)), bool(devices))


def compiled(
    function: Callable[..., Any] | None = None, *, donated: tuple[str, ...] = (), max_programs: int | None = None
) -> Callable[..., Any]:
    """Keyword-only arguments are static; one is a `backend` or a `plan`. Traced arguments make it part of the caller.

    Each signature has its own program. Only the `max_programs` most recently used stay in memory.
    """
    if function is None:
        return functools.partial(compiled, donated=donated, max_programs=max_programs)
    static_names = inspect.getfullargspec(function).kwonlyargs
    make_jitted = functools.partial(_jit_copy, function, static_argnames=static_names, donate_argnames=donated)

    @functools.lru_cache(max_programs or _MAX_PROGRAMS)
    def get_program(
        structure: Any,
        types: tuple[Any, ...],
        fixed: tuple[Any, ...],
        x64: bool,
        options: tuple[tuple[str, Any], ...],
        placement: executables.Placement | None,
    ) -> Any:
        jitted = make_jitted(compiler_options=dict(options) or None)
        if placement is None:
            return functools.partial(jitted, **dict(fixed))

        def lower() -> Any:
            sharding = jax.sharding.SingleDeviceSharding(placement.device) if placement.is_committed else None
            shapes = [jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak, sharding=sharding) for shape, dtype, is_weak in types]
            return jitted.lower(*structure.unflatten(shapes)[0], **dict(fixed))

        return executables.obtain(function.__name__.strip("_"), lower, (structure, types, fixed, x64), structure, placement)

    @functools.cache
    def choose_options(family: str | None) -> tuple[tuple[str, Any], ...]:
        is_on_cpu = family in ("cpu", "xla") or jax.default_backend() == "cpu"
        has_loss = max_programs != MAX_SMALL_PROGRAMS
        options = (_OPTIONS if family in ("cpu", None) else {}) | (_LOSS_OPTIONS if is_on_cpu and has_loss else {})
        return tuple(options.items())

    def prepared(*args: Any, **fixed: Any) -> Callable[..., Any]:
        """The function for concrete arguments of these shapes and types."""
        backend = fixed.get("backend") or fixed["plan"].backend
        with jax.core.eval_context():
            return get_program(*_get_signature(args, fixed), choose_options(backend.family), _find_placement(args, backend))

    def call(*args: Any, **fixed: Any) -> Any:
        check_not_forked()
        if is_traced(args):
            return get_program(*_get_signature(args, fixed), (), None)(*args)
        with jax.core.eval_context():
            return prepared(*args, **fixed)(*args)

    call.prepared = prepared  # type: ignore[attr-defined]
    call.outermost = make_jitted(compiler_options=_OPTIONS)  # type: ignore[attr-defined]
    return call

"""Which version of the kernels is traced, and for how many threads."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from jboost.kernels.cuda.self_test import verify_cuda_kernels
from jboost.kernels.forking import check_not_forked
from jboost.kernels.threads import resolve_thread_count
from jboost.support import default_device

FAMILIES = ("cpu", "xla", "gpu", "cuda", "tpu")
ROWS_AXIS = "rows"


def find_device(device: Any) -> Any:
    """From a JAX device, the name of a platform such as "gpu" or "cuda:1", or None for JAX's default."""
    device = default_device() if device is None else device
    if device is None or isinstance(device, jax.Device):
        return device or jax.local_devices()[0]
    platform, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if platform not in ("cpu", "gpu", "cuda", "rocm", "tpu") or not (number or "0").isdigit():
        raise ValueError(f"device is {device!r}. Pass 'cpu', 'gpu', 'tpu' or a JAX device.")
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, IndexError) as error:
        requirement = "jax[tpu]" if platform == "tpu" else "jax[cuda13]"
        raise ValueError(
            f"device is {device!r}, but JAX has only {jax.local_devices()}. Check the driver, and pip install '{requirement}'."
        ) from error


def find_mesh(device: Any) -> Mesh | None:
    """The devices that share the rows of a fit; None for one. Under `jax.distributed`, a platform's name means all of them."""
    if isinstance(device, Mesh | list | tuple | np.ndarray):
        devices = [find_device(one) for one in np.ravel(device.devices if isinstance(device, Mesh) else np.array(device, object))]
    elif jax.process_count() > 1 and (device is None or (isinstance(device, str) and ":" not in device)):
        devices = jax.devices(find_device(device).platform)
    else:
        return None
    processes = {one.process_index for one in devices}
    if len(set(devices)) < len(devices) or len({one.platform for one in devices}) != 1:
        raise ValueError(f"device is {device!r}. Pass one or more devices of one platform, each once.")
    if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise ValueError("device must hold only this process's devices, or some of every process's.")
    return Mesh(sorted(devices, key=lambda one: one.process_index), (ROWS_AXIS,))


def find_backend(device: Any, n_jobs: int | None) -> tuple["Backend", Any]:
    """For a fit on one device or several; and the first device of this process."""
    mesh = find_mesh(device)
    first = find_device(device) if mesh is None else mesh.local_devices[0]
    return dataclasses.replace(Backend.choose(n_jobs, first), mesh=mesh if mesh is not None and mesh.size > 1 else None), first


@dataclasses.dataclass(frozen=True)
class Backend:
    """A jitted function takes one as a static argument, and traces its body inside `activate`."""

    family: str | None  # None leaves the choice to the platform for which the caller's own code is lowered
    threads: int
    mesh: Mesh | None = None  # the devices over which rows are sharded

    @classmethod
    def choose(cls, n_jobs: int | None = None, device: Any = None) -> "Backend":
        check_not_forked()
        family = os.environ.get("JBOOST_KERNELS") or None
        if family not in (None, *FAMILIES):
            raise ValueError(f"JBOOST_KERNELS is {family!r}. Set it to one of {', '.join(FAMILIES)}, or unset it.")
        if family is None and device is not None:
            family = choose_family(device)
        return cls(family, resolve_thread_count(n_jobs))

    @property
    def is_accelerator(self) -> bool:
        """Sizes are chosen by this. They change the order in which nodes are numbered, and no prediction."""
        return (self.family or jax.default_backend()) not in ("cpu", "xla")

    @property
    def spans_hosts(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


@functools.cache
def _choose_cpu_family() -> str:
    from jboost.kernels.cpu.loader import check_native_kernels  # that package imports this module

    if os.name != "posix":
        return "xla"
    try:
        check_native_kernels()
    except Exception as error:  # Numba, LLVM and XLA each raise their own types
        warnings.warn(
            f"jboost cannot use its native CPU kernels ({type(error).__name__}: {error}). It falls back to the XLA kernels, "
            "which give the same results more slowly. Set JBOOST_KERNELS=xla to silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return "xla"
    return "cpu"


def family_for(platform: str) -> str:
    return _choose_cpu_family() if platform == "cpu" else "tpu" if platform == "tpu" else "gpu"


def choose_family(device: Any) -> str:
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return "cuda" if is_nvidia and verify_cuda_kernels(device) else family_for(device.platform)


_active: contextvars.ContextVar[Backend | None] = contextvars.ContextVar("jboost_backend", default=None)


def active_backend() -> Backend:
    return _active.get() or Backend.choose()


def is_sharded() -> bool:
    return active_backend().mesh is not None


def within_shard() -> Any:
    """A scope in which sums cover only this shard's rows."""
    return dataclasses.replace(active_backend(), mesh=None).activate()


def over_shards(counts: Any) -> Any:
    """Add up counts from every shard of the rows."""
    return lax.psum(counts, ROWS_AXIS) if is_sharded() else counts


def largest_over_shards(values: Array) -> Array:
    return lax.pmax(values, ROWS_AXIS) if is_sharded() else values

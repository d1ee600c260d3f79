"""Launches a shipped PTX kernel on XLA's stream, through XLA's own custom call. No Python runs at launch."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jboost.kernels.cuda.constants import BLOCK_THREADS

PTX_CALL_TARGET = "__gpu$xla.gpu.ptx"
PTX_DIRECTORY = Path(__file__).parent / "ptx"
KERNEL_MODULES = {
    "clear_histograms": "histogram",
    "build_histograms": "histogram",
    "scan_histograms": "histogram",
    "mark_rows": "routing",
    "scatter_rows": "routing",
    "assign_leaves": "routing",
    "stack_gradients": "sums",
    "measure_columns": "sums",
    "sum_segments": "sums",
    "bin_features": "keys",
    "find_leaves": "keys",
    "add_leaf_values_float32": "keys",
    "add_leaf_values_float64": "keys",
}


def compute_source_digest() -> str:
    """Return the hash of all that determines the PTX. Each PTX file starts with it."""
    package = Path(__file__).parent
    paths = [package / "constants.py", package / "generate_ptx.py", *sorted((package / "source").glob("*.py"))]
    return hashlib.sha256("".join(path.read_text() for path in paths).encode()).hexdigest()


@functools.cache
def read_ptx(name: str) -> str:
    return (PTX_DIRECTORY / f"{name}.ptx").read_text()


@functools.cache
def describe_platform(device: Any) -> tuple[str, ...]:
    """Return what a compiled program or a self-test depends on: the GPU model, the software and the PTX."""
    ptx_digest = hashlib.sha256("".join(map(read_ptx, KERNEL_MODULES)).encode()).hexdigest()
    return device.device_kind, device.client.platform_version, jax.__version__, ptx_digest


def get_multiprocessor_count() -> int:
    """Return that of the first GPU; of an H100 where a program is lowered with no GPU. It sizes grids, and changes no result."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def launch_kernel(
    name: str,
    operands: Sequence[Any],
    results: Sequence[jax.Array | jax.ShapeDtypeStruct],
    *,
    grid: tuple[int, ...],
    threads: int = BLOCK_THREADS,
    shared_bytes: int = 0,
    aliases: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Run a kernel. `results` gives shapes and dtypes, and `aliases` maps an operand's index to the result that overwrites it."""
    call = jax.ffi.ffi_call(
        PTX_CALL_TARGET,
        [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
        input_output_aliases=dict(aliases or {}),
        vmap_method="sequential",
    )
    dimensions = dict(zip(("grid_x", "grid_y", "grid_z"), (*grid, 1, 1), strict=False))
    dimensions |= {"block_x": threads, "block_y": 1, "block_z": 1, "shared_mem_bytes": shared_bytes}
    attributes = {key: np.int32(value) for key, value in dimensions.items()}
    return call(*operands, name=name, kernel_type="ptx", kernel_data=read_ptx(name), **attributes)

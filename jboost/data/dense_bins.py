"""Converts dense features to bin indices, block by block."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost import kernels
from jboost.compiling import MAX_SMALL_PROGRAMS, compiled
from jboost.data.disk import ArrayOnDisk
from jboost.data.table import Features
from jboost.data.upload import upload_blocks
from jboost.kernels.backend import Backend, choose_family, find_device
from jboost.kernels.cells import CellLayout
from jboost.kernels.keys import fit_thresholds, to_keys
from jboost.kernels.layout import Bundles
from jboost.support import aligned_zeros

Bins = tuple[Array, Array]  # by column, and in feature blocks


@compiled(max_programs=MAX_SMALL_PROGRAMS)
def _bin_block(
    bits: Array, edges: Array, layout: CellLayout, bundles: Bundles | None, *, by_feature: bool, backend: Backend
) -> Bins:
    with backend.activate():
        cuts = fit_thresholds(edges[:, 1:], bits.shape[-1])
        return kernels.bin_keys(to_keys(bits), cuts, layout, bundles, by_feature=by_feature)


@compiled(donated=("bins",), max_programs=MAX_SMALL_PROGRAMS)
def _write_block(bins: Bins | None, block: Bins, start: Array, stop: Array, *, row_count: int, backend: Backend) -> list[Array]:
    """Copy a block, without its padding, to the rows from `start` to `stop`. The first call allocates `bins`."""

    def write(buffer: Array, part: Array) -> Array:
        part = part[:, :row_count]
        window_start = jnp.minimum(start, row_count - part.shape[1])  # the padding may reach past the buffer
        row = window_start + lax.broadcasted_iota(jnp.int32, part.shape, 1)
        window = lax.dynamic_slice_in_dim(buffer, window_start, part.shape[1], axis=1)
        window = jnp.where((start <= row) & (row < stop), jnp.roll(part, start - window_start, axis=1), window)
        return lax.dynamic_update_slice_in_dim(buffer, window, window_start, axis=1)

    buffers = bins or [jnp.zeros((len(part), row_count, *part.shape[2:]), part.dtype) for part in block]
    return list(map(write, buffers, block))


def _read_blocks(features: Features, backend: Backend) -> Iterator[tuple[int, int, bool, Any]]:
    """Yield (start, stop, by_feature, bits), in the bits' own memory order. Transposing would take as long as binning."""
    # An empty stream has no block, but the first block determines the layout of the bins.
    for start, stop, bits in features.blocks(backend.is_accelerator) if features.n_rows else [(0, 0, features.bits(0, 0, 8))]:
        by_feature = not bits.flags.c_contiguous
        yield start, stop, by_feature, bits.swapaxes(0, 1) if by_feature else bits


def _bin_into_device_memory(features: Features, tables: tuple[Any, ...], row_count: int, backend: Backend) -> Bins:
    """Upload the features once. The bins never leave the device."""
    bins: Any = None
    for start, stop, by_feature, bits in upload_blocks(_read_blocks(features, backend), backend.threads):
        block = _bin_block(bits, *tables, by_feature=by_feature, backend=backend)
        bins = _write_block(bins, block, np.int32(start), np.int32(stop), row_count=row_count, backend=backend)
    return bins


def _bin_into_host_memory(
    features: Features, tables: tuple[Any, ...], row_count: int, backend: Backend, directory: Any
) -> tuple[np.ndarray, ...]:
    with contextlib.ExitStack() as files:

        def allocate(part: Array) -> Any:
            shape = (len(part), row_count, *part.shape[2:])
            return (
                aligned_zeros(shape, part.dtype)
                if directory is None
                else files.enter_context(ArrayOnDisk(directory, shape, part.dtype))
            )

        buffers: list[Any] = []
        launched = (
            (start, stop, _bin_block(bits, *tables, by_feature=by_feature, backend=backend))
            for start, stop, by_feature, bits in _read_blocks(features, backend)
        )
        # Each block is binned while the next is being read.
        for (start, stop, block), _ in itertools.pairwise(itertools.chain(launched, [(0, 0, ())])):
            buffers = buffers or list(map(allocate, block))
            for buffer, part in zip(buffers, block, strict=True):
                buffer[:, start:stop] = np.asarray(part)[:, : stop - start]
        return tuple(map(np.asanyarray, buffers))


def bin_dense_features(
    features: Features,
    edges: np.ndarray,
    layout: CellLayout,
    bundles: Bundles | None,
    row_count: int,
    backend: Backend,
    directory: Any,
) -> tuple[Any, ...]:
    """Return the bins by column and in feature blocks, padded to `row_count`; in files if there is a `directory`."""
    # The layout of feature blocks depends on the kernel set, so it cannot be left to a caller's transformation.
    backend = Backend(backend.family or choose_family(find_device(None)), backend.threads)
    tables = jax.device_put((edges, layout, bundles)) if backend.is_accelerator else (jax.device_put(edges), layout, bundles)
    if isinstance(features.matrix, jax.Array):
        return _bin_block(features.bits(0, features.n_rows, row_count), *tables, by_feature=False, backend=backend)
    if backend.is_accelerator and directory is None:
        return _bin_into_device_memory(features, tables, row_count, backend)
    return _bin_into_host_memory(features, tables, row_count, backend, directory)

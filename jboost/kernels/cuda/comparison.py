"""Compares each CUDA kernel with its XLA version on skewed data. As a script, it prints the kernels that differ, as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboost.kernels.backend import Backend
from jboost.kernels.cells import lay_out_cells
from jboost.kernels.cuda.constants import FEATURE_BLOCK_WIDTH
from jboost.kernels.cuda.kernels import CudaKernels
from jboost.kernels.gpu.kernels import GpuKernels
from jboost.kernels.interface import KernelSet
from jboost.kernels.layout import BinRules, BinStore, KeyRules, Ranges, Summand

_RACE_ROW_COUNT = 500_009  # enough for every multiprocessor to contend for the same counters
_TREE_SHAPE = (11, 31)


def _make_store(rng: np.random.Generator, row_count: int) -> BinStore:
    """A constant feature, a nearly constant one, a full one, one with missing values, and a categorical one."""
    value_counts = np.array([1, 2, 256, 100, 20])
    has_missing = np.array([False, False, False, True, True])
    columns = rng.integers(0, (value_counts + has_missing)[:, None], (len(value_counts), row_count)).astype(np.uint8)
    columns[1] = rng.random(row_count) < 0.02
    feature_blocks = np.pad(columns.T, ((0, 0), (0, FEATURE_BLOCK_WIDTH - len(columns))))[None]
    return BinStore(columns, feature_blocks, lay_out_cells(value_counts, has_missing, value_counts == 20))


def _make_pool(rng: np.random.Generator, store: BinStore, slot_count: int) -> np.ndarray:
    """Histograms of a few hundred rows with large values."""
    bins = store.columns[:, :300].T + store.layout.offsets[:-1]
    sums = np.zeros((store.layout.n_cells, slot_count, 2, 1), np.int64)
    np.add.at(sums, bins, rng.integers(-(2**40), 2**40, (len(bins), 1, *sums.shape[1:])))
    return np.ascontiguousarray(sums.swapaxes(0, 1)).view(np.uint32)


def _make_operands(row_count: int) -> dict[str, tuple[Any, ...]]:
    """Return the arguments of each method of `KernelSet` that has a CUDA kernel."""
    rng = np.random.default_rng(0)
    store = _make_store(rng, row_count)
    # One channel wraps the 32-bit counters around all the time, and the other passes their range.
    values = np.stack([np.full(row_count, 2.0**29), rng.standard_cauchy(row_count).clip(-1e3, 1e3) * 1e7], axis=1)
    values = values.astype(np.float32)
    row_index = rng.permutation(row_count).astype(np.int32)
    bounds = np.array([0, row_count - 50, row_count - 50, row_count - 43, row_count - 3], np.int32)
    ranges = Ranges(bounds[:-1], bounds[1:])
    slots = np.array([2, 0, 3, 1], np.int32)
    empty_pool = np.zeros((len(slots), store.layout.n_cells, 2, 2), np.uint32)
    bitsets = rng.integers(0, 2**32, (*_TREE_SHAPE, 1), np.uint32)
    bin_rules = BinRules(np.array([3, 4, 2, 1], np.int32), np.array([30, 1, 99, 1], np.int32), slots > 1, bitsets[0, :4])
    tree_rules = jax.tree.map(lambda field: np.resize(field, (9, *field.shape[1:])), bin_rules)
    left = np.array([1, 3, 5, 7, 0, 0, 0, 0, 0], np.int32)

    keys = rng.integers(0, 2**32, (row_count, 5, 1), np.uint32)
    keys[:, 4] = 0x80000000 + keys[:, 4] % 20
    keys[rng.random(keys.shape) < 0.05] = 0xFFFFFFFF
    cuts = np.sort(rng.integers(0, 2**32, (5, 256, 1), np.uint32), axis=1)
    cuts[:, -1] = 0xFFFFFFFF
    features = rng.integers(0, 5, _TREE_SHAPE, np.int32)
    node = np.arange(_TREE_SHAPE[1], dtype=np.int32)
    children = np.where((node < 15) & (rng.random(_TREE_SHAPE) < 0.8), 2 * node + 1, 0).astype(np.int32)
    key_rules = KeyRules.from_node_bitsets(features, bitsets, rng.random(_TREE_SHAPE) < 0.5, features == 4, bitsets, children)
    leaf_values = rng.normal(size=(*_TREE_SHAPE, 2)).astype(np.float32)
    segments = np.minimum(rng.geometric(0.5, row_count), 9).astype(np.int32)
    digits = np.stack([np.arange(5), np.ones(5)], axis=1).astype(np.int32)
    return {
        "stack_gradients": (values, values[:, :1], 4),
        "sum_segments": ([Summand(values, segments, 10), Summand(values[:, 1:], segments[:1], 1)],),
        "bin_features": (keys, cuts, np.full(5, 255, np.uint8), store.layout.is_categorical, digits, 5, False),
        "build_histograms": (empty_pool, slots, store, values, np.ones(2, np.float32), row_index, ranges),
        "scan_splits": (_make_pool(rng, store, len(slots)), slots, np.array([0, -1, -1, -1], np.int32), store, None),
        "partition_rows": (row_index, ranges, store, bin_rules),
        "assign_leaves": (row_index, None, None, left, store, tree_rules, np.int32(row_count - 3)),
        "find_leaves": (keys, key_rules),
        "add_leaf_values": (values, keys, key_rules, leaf_values * 1e8, np.int32(10), None),
    }


def _run_kernel(kernel_set: KernelSet, name: str, operands: tuple[Any, ...]) -> list[np.ndarray]:
    arrays = [None if type(operand) in (int, bool) else operand for operand in operands]

    def run(arrays: list[Any]) -> Any:
        with Backend("gpu", 1).activate():
            results = getattr(kernel_set, name)(
                *(operands[index] if array is None else array for index, array in enumerate(arrays))
            )
        # Feature blocks differ in their padding.
        return (results[0], jnp.asarray(results[1])[..., : len(results[0])]) if name == "bin_features" else results

    return jax.device_get(jax.tree.leaves(jax.jit(run)(arrays)))


def find_mismatches(row_count: int = _RACE_ROW_COUNT, thread_count: int = 8) -> list[str]:
    """Return the methods of `CudaKernels` whose results are not bitwise identical to those of `GpuKernels`."""
    operands = _make_operands(row_count)

    def is_mismatch(name: str) -> bool:
        actual, expected = (_run_kernel(kernel_set, name, operands[name]) for kernel_set in (CudaKernels(), GpuKernels()))
        return not all(map(np.array_equal, actual, expected))

    with ThreadPoolExecutor(thread_count) as pool:  # most of the time goes into compiling
        return [name for name, differs in zip(operands, pool.map(is_mismatch, operands), strict=True) if differs]


if __name__ == "__main__":
    json.dump(find_mismatches(), sys.stdout)

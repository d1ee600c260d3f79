"""Checks the dtype and shape of every kernel operand while it is traced, since native code reads raw pointers."""

from typing import Any

import numpy as np

from jboost.kernels.cells import CellLayout
from jboost.kernels.layout import BinRules, BinStore, Keys, Ranges, SparseKeys

Operands = dict[str, tuple[Any, str]]


def check_operands(kernel: str, **operands: tuple[Any, str]) -> None:
    """Raise unless each `(array, spec)` matches. A spec lists the allowed dtypes and the axes: "uint8|uint16 features rows".

    An axis is a number, `_` for any size, or a name with an optional `+1`, which has one size in all operands.
    """
    sizes: dict[str, int] = {}
    for name, (array, spec) in operands.items():
        dtypes, *axes = spec.split()
        if np.dtype(array.dtype).name not in dtypes.split("|"):
            raise TypeError(f"The kernel {kernel} needs {name} of dtype {dtypes.replace('|', ' or ')}, not {array.dtype}.")
        expected = [_bind_axis(axis, size, sizes) for axis, size in zip(axes, array.shape, strict=False)]
        if len(axes) != len(array.shape) or tuple(expected) != tuple(array.shape):
            bound = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
            raise ValueError(f"The kernel {kernel} needs {name} of shape ({', '.join(axes)}), not {array.shape}. Here {bound}.")


def _bind_axis(axis: str, size: int, sizes: dict[str, int]) -> int:
    """Return the expected size of `axis`. The first use of a name defines it."""
    if axis == "_" or axis.isdigit():
        return size if axis == "_" else int(axis)
    name, _, increment = axis.partition("+")
    return sizes.setdefault(name, size - int(increment or 0)) + int(increment or 0)


def describe_layout(layout: CellLayout) -> Operands:
    return {
        "value_counts": (layout.n_values, "int32 features"),
        "bin_offsets": (layout.offsets, "int32 features+1"),
        "is_categorical": (layout.is_categorical, "bool features"),
        "run_starts": (layout.run_starts, "int32 features 2"),
        "tile_runs": (layout.tile_runs, "int32 _"),
    }


def describe_store(store: BinStore) -> Operands:
    operands: Operands = {
        "columns": (store.columns, f"{store.layout.code_dtype} features rows"),
        "feature_blocks": (store.strips, f"{store.layout.code_dtype} _ rows _"),
        "active_features": (store.active, "bool features"),
    }
    if store.sparse is not None:
        axes = ("entries", "rows+1", "features", "features+1", "entries", "entries")
        for name, array, axis in zip(store.sparse._fields, store.sparse, axes, strict=True):
            operands[name] = (array, f"int32 {axis}")
    if store.bundles is not None:
        operands["bundle_starts"] = (store.bundles.starts, "int32 bundles+1")
        operands["bundle_offsets"] = (store.bundles.offsets, "int32 bundles+1")
    return describe_layout(store.layout) | {name: operand for name, operand in operands.items() if operand[0] is not None}


def describe_ranges(row_index: Any, ranges: Ranges) -> Operands:
    return {
        "row_index": (row_index, "int32 rows"),
        "starts": (ranges.start, "int32 nodes"),
        "stops": (ranges.stop, "int32 nodes"),
    }


def describe_bin_rules(rules: BinRules, layout: CellLayout) -> Operands:
    return {
        "split_features": (rules.feature, "int32 nodes"),
        "split_bins": (rules.bin, "int32 nodes"),
        "missing_left": (rules.missing_left, "bool nodes"),
        "categories": (rules.categories, f"uint32 nodes {layout.category_words}"),
    }


def describe_keys(keys: Keys) -> Operands:
    if not isinstance(keys, SparseKeys):
        return {"keys": (keys, "uint32 rows _ key_words")}
    return {
        "keys": (keys.keys, "uint32 _ key_words"),
        "key_features": (keys.features, "int32 _"),
        "row_starts": (keys.row_starts, "int32 rows+1"),
    }

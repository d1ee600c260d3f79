"""Checksums that reveal in-place changes to the arrays under a `Dataset`, without a copy of them."""

import zlib
from collections.abc import Sequence

import numpy as np

from jboost.data.table import Features
from jboost.support import in_threads

_BLOCK_BYTES = 1 << 22


def _split_into_blocks(array: np.ndarray) -> list[np.ndarray]:
    array = array.T if array.flags.f_contiguous else array
    array = array.reshape(-1) if array.flags.c_contiguous else array
    row_count = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    return [array[start : start + row_count] for start in range(0, len(array), row_count)]


def compute_checksum(arrays: Sequence[np.ndarray], thread_count: int) -> int:
    blocks = [block for array in arrays for block in _split_into_blocks(array)]
    is_large = sum(block.nbytes for block in blocks) > _BLOCK_BYTES
    checksums = in_threads(lambda block: zlib.crc32(np.ascontiguousarray(block).data), blocks, thread_count if is_large else 1)
    return zlib.crc32(np.array(checksums, np.uint32).data)


def compute_features_checksum(features: Features, thread_count: int) -> int:
    """Cover the values, and the categories that their codes stand for."""
    if features.sparse is not None:
        arrays = [features.sparse.data, features.sparse.indices, features.sparse.indptr]
    else:
        arrays = features.columns or [features.matrix]
    return zlib.crc32(repr(features.schema).encode(), compute_checksum(arrays, thread_count))

"""Kernels that read ordered keys: binning and prediction. A key has one word for a float32 and two for a float64."""

from typing import Any

import numpy as np

from jboost.kernels.cuda.constants import (
    BLOCK_THREADS,
    CATEGORICAL_FLAG,
    FEATURE_BLOCK_WIDTH,
    MISSING_LEFT_FLAG,
    TREE_BATCH_SIZE,
)
from jboost.kernels.cuda.source.intrinsics import cuda, device_function, int32, int64, load_quad, uint32
from jboost.kernels.cuda.source.pointers import Float32Pointer, Float64Pointer, Int32Pointer, UInt8Pointer, UInt32Pointer

_MISSING_KEY = 0xFFFFFFFF
_SIGN_BIT = 0x80000000
_LEAF_WORDS = TREE_BATCH_SIZE * BLOCK_THREADS


@device_function
def _read_key(keys: Any, index: int, key_words: int) -> tuple[int, int]:
    """Return the low and the high word. The low word of a one-word key is 0."""
    if key_words == 1:
        return uint32(0), keys[index]
    return keys[2 * index], keys[2 * index + 1]


@device_function
def _is_below(low: int, high: int, threshold_low: int, threshold_high: int) -> bool:
    return (high < threshold_high) | ((high == threshold_high) & (low < threshold_low))


def bin_features(
    sizes: Int32Pointer,
    keys: UInt32Pointer,
    cuts: UInt32Pointer,
    missing_bins: UInt8Pointer,
    is_categorical: UInt8Pointer,
    columns: UInt8Pointer,
    feature_blocks: UInt32Pointer,
) -> None:
    """Bin by binary search. A thread takes one row of one feature block; the grid is (row tiles, feature blocks)."""
    row_count = sizes[0]
    feature_count = sizes[1]
    key_words = sizes[2]
    cut_count = sizes[3]
    row_stride = sizes[4]
    feature_stride = sizes[5]
    row = int64(cuda.blockIdx.x) * BLOCK_THREADS + cuda.threadIdx.x
    if row >= row_count:
        return
    for word in range(FEATURE_BLOCK_WIDTH // 4):
        packed_bins = uint32(0)
        for byte in range(4):
            feature = int64(cuda.blockIdx.y) * FEATURE_BLOCK_WIDTH + 4 * word + byte
            if feature < feature_count:
                low, high = _read_key(keys, row * row_stride + feature * feature_stride, key_words)
                bin_index = int32(0)
                step = int32(cut_count >> 1)
                while step > 0:
                    cut_low, cut_high = _read_key(cuts, feature * cut_count + bin_index + step - 1, key_words)
                    bin_index = bin_index if _is_below(low, high, cut_low, cut_high) else int32(bin_index + step)
                    step = int32(step >> 1)
                if high == _MISSING_KEY:
                    bin_index = int32(missing_bins[feature])
                elif is_categorical[feature]:
                    bin_index = int32(high & 255)
                columns[feature * row_count + row] = bin_index & 255
                packed_bins = uint32(packed_bins | ((bin_index & 255) << 8 * byte))
        feature_blocks[(int64(cuda.blockIdx.y) * row_count + row) * (FEATURE_BLOCK_WIDTH // 4) + word] = packed_bins


@device_function
def _stage_keys(sizes: Any, keys: Any, shared: Any, row: int) -> None:
    """Copy a thread's row to shared memory as [word][thread], where reading it has no bank conflict."""
    row_words = sizes[1] * sizes[2]
    for word in range(row_words if sizes[5] and row < sizes[0] else 0):
        shared[uint32(_LEAF_WORDS + word * BLOCK_THREADS + cuda.threadIdx.x)] = keys[row * row_words + word]


@device_function
def _find_leaf(
    keys: Any, shared: Any, nodes: Any, categories: Any, root: int, first_key: int, key_words: int, category_words: int
) -> int:
    """`nodes` holds (threshold low, threshold high, feature and flags, left child or 0). `first_key` is -1 for staged keys."""
    node = uint32(0)
    threshold_low, threshold_high, flags, left_child = load_quad(nodes, 4 * root)
    while left_child > 0:
        feature = uint32(flags & (CATEGORICAL_FLAG - 1))
        if first_key < 0:
            word = uint32(_LEAF_WORDS + feature * key_words * BLOCK_THREADS + cuda.threadIdx.x)
            low = uint32(0) if key_words == 1 else shared[word]
            high = shared[uint32(word + (key_words - 1) * BLOCK_THREADS)]
        else:
            low, high = _read_key(keys, first_key + feature, key_words)
        is_missing = high == _MISSING_KEY
        is_left = _is_below(low, high, threshold_low, threshold_high)
        if flags & CATEGORICAL_FLAG:
            code = uint32(high ^ _SIGN_BIT)
            is_missing = code >= 32 * category_words
            if not is_missing:
                is_left = (categories[int64(threshold_high) * category_words + int64(code >> 5)] >> (code & 31)) & 1 == 1
        if is_missing:
            is_left = flags & MISSING_LEFT_FLAG != 0
        node = left_child if is_left else uint32(left_child + 1)
        threshold_low, threshold_high, flags, left_child = load_quad(nodes, 4 * (root + node))
    return node


def find_leaves(
    sizes: Int32Pointer, keys: UInt32Pointer, nodes: UInt32Pointer, categories: UInt32Pointer, leaves: Int32Pointer
) -> None:
    """A thread takes one row through all trees.

    `sizes` holds (rows, features, key words, nodes of a tree, category words, whether keys are staged, trees).
    """
    shared = cuda.shared.array(0, np.uint32)
    row = int64(cuda.blockIdx.x) * BLOCK_THREADS + cuda.threadIdx.x
    _stage_keys(sizes, keys, shared, row)
    first_key = -1 if sizes[5] else row * sizes[1]
    for tree in range(sizes[6] if row < sizes[0] else 0):
        leaf = _find_leaf(keys, shared, nodes, categories, int64(tree) * sizes[3], first_key, sizes[2], sizes[4])
        leaves[row * sizes[6] + tree] = int32(leaf)


@device_function
def _add_leaf_values(sizes: Any, tree_count: int, keys: Any, nodes: Any, categories: Any, values: Any, scores: Any) -> None:
    """Find the leaves of a batch of trees with a thread for each row, then add them in order with one for each score.

    `sizes` is that of `find_leaves`, followed by (outputs, leaf size).
    """
    key_words = sizes[2]
    node_count = sizes[3]
    category_words = sizes[4]
    output_count = uint32(sizes[7])
    leaf_size = uint32(sizes[8])
    group_count = output_count // leaf_size
    shared = cuda.shared.array(0, np.uint32)
    thread = uint32(cuda.threadIdx.x)
    first_row = int64(cuda.blockIdx.x) * BLOCK_THREADS
    block_rows = min(sizes[0] - first_row, BLOCK_THREADS)
    _stage_keys(sizes, keys, shared, first_row + thread)
    first_key = -1 if sizes[5] else (first_row + thread) * sizes[1]
    for first_tree in range(0, tree_count, TREE_BATCH_SIZE):
        batch_size = int32(min(tree_count - first_tree, TREE_BATCH_SIZE))
        for tree in range(batch_size if thread < block_rows else 0):
            root = (first_tree + tree) * node_count
            leaf = _find_leaf(keys, shared, nodes, categories, root, first_key, key_words, category_words)
            shared[uint32(tree * BLOCK_THREADS + thread)] = leaf
        cuda.syncthreads()
        for element in range(thread, block_rows * output_count, BLOCK_THREADS):
            row = uint32(element) // output_count
            output = uint32(element) % output_count
            # Trees take the output groups in turn, so every `group_count`-th one adds to this output.
            tree = int32(uint32(output // leaf_size + group_count - uint32(first_tree) % group_count) % group_count)
            if tree < batch_size:
                score = scores[first_row * output_count + element]
                while tree < batch_size:
                    node = (first_tree + tree) * node_count + shared[uint32(tree * BLOCK_THREADS + row)]
                    score += values[node * leaf_size + output % leaf_size]
                    tree = int32(tree + group_count)
                scores[first_row * output_count + element] = score
        cuda.syncthreads()


def add_leaf_values_float32(
    sizes: Int32Pointer,
    keys: UInt32Pointer,
    nodes: UInt32Pointer,
    categories: UInt32Pointer,
    tree_count: Int32Pointer,
    values: Float32Pointer,
    _alias: Float32Pointer,
    scores: Float32Pointer,
) -> None:
    _add_leaf_values(sizes, tree_count[0], keys, nodes, categories, values, scores)


def add_leaf_values_float64(
    sizes: Int32Pointer,
    keys: UInt32Pointer,
    nodes: UInt32Pointer,
    categories: UInt32Pointer,
    tree_count: Int32Pointer,
    values: Float64Pointer,
    _alias: Float64Pointer,
    scores: Float64Pointer,
) -> None:
    _add_leaf_values(sizes, tree_count[0], keys, nodes, categories, values, scores)

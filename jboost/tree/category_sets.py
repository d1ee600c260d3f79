"""Sparse storage for the category bitsets of finished trees.

A dense bitset has a bit for every category at every node, which is 8 KB a node for a column of 60,000 IDs.
"""

import dataclasses
import functools
import zlib
from typing import Any

import numpy as np
from jaxtyping import Bool, Int32, UInt16, UInt32

from jboost.kernels.cells import category_words

MAX_DENSE_WORDS = 4  # up to here a bitset takes less memory than the other arrays of its node
_BATCH_BYTES = 1 << 24


def _concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _decode_bitsets(counts: np.ndarray, boundaries: np.ndarray, word_count: int) -> np.ndarray:
    """Return a bitset for each entry of `counts`."""
    bitsets = np.zeros((counts.size, word_count), np.uint32)
    rows = np.flatnonzero(counts)
    row_counts = counts.ravel()[rows]
    offsets = np.append(0, np.cumsum(row_counts))
    batch_size = max(_BATCH_BYTES // (4 * word_count), 1)
    for start in range(0, len(rows), batch_size):
        stop = min(start + batch_size, len(rows))
        codes = boundaries[offsets[start] : offsets[stop]].astype(np.uint32)
        words = np.zeros((stop - start, word_count), np.uint32)
        row_indices = np.repeat(np.arange(stop - start), row_counts[start:stop])
        np.bitwise_xor.at(words, (row_indices, codes >> 5), np.uint32(1) << (codes & 31))
        for shift in (1, 2, 4, 8, 16):  # a prefix XOR within each word, and then across words
            words ^= words << shift
        words[:, 1:] ^= -np.bitwise_xor.accumulate(words[:, :-1] >> 31, axis=1)
        bitsets[rows[start:stop]] = words
    return bitsets.reshape(*counts.shape, word_count)


@dataclasses.dataclass(frozen=True, eq=False)
class CategorySets:
    """A read-only replacement for the array `Trees.categories`, which it can be indexed like and converted to.

    A bitset is stored as its boundaries: the codes whose bit differs from the previous one.
    """

    counts: Int32[np.ndarray, "trees nodes"]  # of each node's boundaries
    boundaries: UInt16[np.ndarray, " boundaries"]  # node by node, ascending
    word_count: int

    @classmethod
    def from_bitsets(cls, bitsets: UInt32[np.ndarray, "rows words"], mask: Bool[np.ndarray, "trees nodes"]) -> "CategorySets":
        """`bitsets` are those of the nodes in `mask`. The other nodes have empty sets."""
        changes = bitsets ^ (bitsets << 1)
        changes[:, 1:] ^= bitsets[:, :-1] >> 31
        row, word = np.nonzero(changes)
        entry, bit = np.nonzero(np.unpackbits(changes[row, word][:, None].view(np.uint8), axis=1, bitorder="little"))
        counts = np.zeros(mask.shape, np.int32)
        counts[mask] = np.bincount(row[entry], minlength=len(bitsets))
        return cls(counts, (32 * word[entry] + bit).astype(np.uint16), bitsets.shape[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.counts.shape, self.word_count

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint32)

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes + self.boundaries.nbytes

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum(self.counts).reshape(self.counts.shape) - self.counts

    def _gather_boundaries(self, index: Any) -> np.ndarray:
        return self.boundaries[_concatenate_ranges(np.ravel(self._offsets[index]), np.ravel(self.counts[index]))]

    def __getitem__(self, index: Any) -> np.ndarray:
        """Return dense bitsets. Only the selected nodes are decoded."""
        if isinstance(index, tuple) and len(index) == 3:
            return self[index[:2]][..., index[2]]
        return _decode_bitsets(np.asarray(self.counts[index]), self._gather_boundaries(index), self.word_count)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(_decode_bitsets(self.counts, self.boundaries, self.word_count), dtype)

    def truncate(self, tree_count: int, node_count: int) -> "CategorySets":
        """Return a copy of the first trees. Their nodes from `node_count` on must be unused."""
        counts = self.counts[:tree_count, :node_count].copy()
        return CategorySets(counts, self.boundaries[: counts.sum()].copy(), self.word_count)

    def keep_nodes(self, mask: Bool[np.ndarray, "trees nodes"]) -> "CategorySets":
        """Return a copy in which the nodes outside `mask` have empty sets."""
        return CategorySets(np.where(mask, self.counts, 0), self._gather_boundaries(mask), self.word_count)

    @functools.cached_property
    def _code_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """The class of each code, and the last code of each class, ascending. A class's codes belong to the same sets."""
        counts = self.counts[self.counts > 0]
        # A code's signature is the XOR of a random 128-bit key for each set that contains it.
        keys = np.random.default_rng(0).integers(0, 1 << 64, (len(counts), 2), np.uint64)
        changes = np.zeros((32 * self.word_count, 2), np.uint64)
        np.bitwise_xor.at(changes, self.boundaries, np.repeat(keys, counts, axis=0))
        signatures = np.bitwise_xor.accumulate(changes)
        _, first_from_end, inverse = np.unique(signatures[::-1], axis=0, return_index=True, return_inverse=True)
        last_codes = len(signatures) - 1 - first_from_end
        sorted_codes = np.sort(last_codes)
        return np.searchsorted(sorted_codes, last_codes[inverse.ravel()[::-1]]), sorted_codes

    @functools.cached_property
    def compact_codes(self) -> Int32[np.ndarray, " codes"]:
        """A new code for each code, and last for -1. Categories that no split separates share one."""
        return np.append(self._code_classes[0], -1).astype(np.int32)

    @functools.cached_property
    def compacted(self) -> "CategorySets":
        """The same sets over `compact_codes`."""
        last_codes = self._code_classes[1]
        word_count = min(category_words([len(last_codes)]), self.word_count)
        return CategorySets(self.counts, np.searchsorted(last_codes, self.boundaries).astype(np.uint16), word_count)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, CategorySets)
            and self.shape == other.shape
            and np.array_equal(self.counts, other.counts)
            and np.array_equal(self.boundaries, other.boundaries)
        )

    def __hash__(self) -> int:
        return zlib.crc32(self.boundaries[:1024].tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached arrays."""
        return CategorySets, (self.counts, self.boundaries, self.word_count)

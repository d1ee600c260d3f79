"""Sizes on which the kernels and the code that allocates their scratch memory must agree."""

SUM_BITS = 62
HISTOGRAM_BITS = 50  # below 2**51, an int64 becomes a float by one addition
PACKED_BITS = 19  # a value below 2**19 can be summed 2,048 times in half the range of 32 bits
FLUSH_ROWS = 1 << (30 - PACKED_BITS)
CHUNK_ROWS = 1024  # rows whose values are rounded once and then reused for each pass over features
FEATURE_CELLS = 256 + 24  # with 256, the frequent low codes of all features would share two sets of the L1 cache
MEMBERS_BYTES = 512  # for the list of a strip's active features
PIECE_ROWS = 16384  # the least that is worth a task of its own
PIECE_WORDS = 5  # what `partition` notes about each piece
COPIES = 4  # of each counter, so that neighbouring rows do not wait for each other
SEARCH_LANES = 32  # cells of a sparse row that are compared at once
ENTRIES_AT_ONCE = 8  # of a sparse row that are summed; spare ones go to cells that nothing reads
SORTED_LEVELS = 128  # past this, picking the ends of their order is faster than sorting a feature's levels
REMEMBERED_SEATS = 256  # threads that get the same share of the tasks in each call
MARKED_ROWS = 1 << 15  # neighbouring rows for which a sparse column is spread out at once
WALK_ROWS = 256  # rows that go down a tree together


def histogram_scratch(code_bytes: int, channels: int, strip_features: int, n_cells: int) -> int:
    """Bytes for each worker: a chunk's rows and values, packed sums, and wide sums."""
    packed_cells = FEATURE_CELLS * strip_features if code_bytes == 1 else n_cells + (1 << 16)
    wide_cells = 256 * strip_features if code_bytes == 1 else n_cells
    return MEMBERS_BYTES + CHUNK_ROWS * (12 + 4 * channels) + 4 * channels * packed_cells + 8 * channels * wide_cells

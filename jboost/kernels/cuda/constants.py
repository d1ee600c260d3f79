"""Sizes on which the CUDA kernels and the code that launches them must agree."""

WARP_SIZE = 32
BLOCK_THREADS = 256
MAX_BLOCK_THREADS = 1024
MAX_SHARED_BYTES = 1 << 16  # the limit of compute capability 7.5

MAX_BINS = 256  # of one feature, in the kernels that keep bins in shared memory
FEATURE_BLOCK_WIDTH = 32  # one row of a feature block is one 32-byte memory sector
HISTOGRAM_COUNTERS = MAX_BINS * 2 * FEATURE_BLOCK_WIDTH  # in shared memory, for two channels
MIN_HISTOGRAM_ROWS = 1024  # for one thread block, so that flushing its counters does not dominate

PARTITION_UNROLL = 8
PARTITION_TILE = BLOCK_THREADS * PARTITION_UNROLL
ROWS_PER_THREAD = 4  # independent loads in flight, in the kernels that stream over rows

SUM_COUNTERS = 4096  # 64-bit shared counters of one thread block
MAX_SUM_INPUTS = 3  # arrays that one launch sums
TREE_BATCH_SIZE = 8  # trees whose leaves a thread block holds in shared memory

# Flags above the feature index of a node in `traverse_trees`.
MISSING_LEFT_FLAG = 1 << 30
CATEGORICAL_FLAG = 1 << 29

"""Operations in which all threads of a thread block take part."""

from typing import Any

from jboost.kernels.cuda.constants import BLOCK_THREADS, WARP_SIZE
from jboost.kernels.cuda.source.intrinsics import cuda, device_function, int64, uint32

FULL_WARP = 0xFFFFFFFF
WARP_COUNT = BLOCK_THREADS // WARP_SIZE


@device_function
def sum_earlier_warps(warp_totals: Any, warp_total: int) -> tuple[int, int]:
    """Return the sum of `warp_total` over earlier warps and over all warps. The last lane of each warp supplies it.

    `warp_totals` is shared scratch memory of `WARP_COUNT` elements.
    """
    warp = uint32(cuda.threadIdx.x >> 5)
    if cuda.threadIdx.x & 31 == 31:
        warp_totals[warp] = warp_total
    cuda.syncthreads()
    earlier = int64(0)
    total = int64(0)
    for other_warp in range(WARP_COUNT):
        total += warp_totals[other_warp]
        if other_warp < warp:
            earlier = total
    cuda.syncthreads()
    return earlier, total


@device_function
def scan_block(warp_totals: Any, value: int) -> tuple[int, int]:
    """Return the inclusive prefix sum of `value` over the threads of a block, and its total."""
    prefix = int64(value)
    for step in range(5):
        neighbor = cuda.shfl_up_sync(FULL_WARP, prefix, 1 << step)
        if cuda.threadIdx.x & 31 >= 1 << step:
            prefix += neighbor
    earlier, total = sum_earlier_warps(warp_totals, prefix)
    return earlier + prefix, total

"""The Numba source of the CPU kernels. It is imported only when a kernel is not yet in the cache."""

"""Kernels for a CPU, written in Numba (`native/`) and called through XLA's FFI."""

"""Kernels in plain XLA for any GPU."""

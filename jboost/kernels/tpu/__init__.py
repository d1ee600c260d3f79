"""Kernels in plain XLA for a TPU."""

"""Kernels for NVIDIA GPUs: written in `source/`, compiled ahead of time to `ptx/`, and launched by XLA."""

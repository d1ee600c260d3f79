"""The reference kernels, in plain XLA."""

"""The CUDA kernels, in numba-cuda. Only `make ptx` and the simulator of the tests import them.

A kernel takes one flat pointer for each operand and then one for each result, and reads its sizes from the operand
`sizes`, so its PTX does not depend on shapes. A result that XLA aliases to an operand arrives twice; the operand is `_alias`.
Numba widens integer arithmetic to 64 bits, so hot loops narrow it again with `int32` and `uint32`.
"""

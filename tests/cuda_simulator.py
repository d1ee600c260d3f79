"""Runs the Python source of the CUDA kernels on a CPU, at their real block sizes, with a greenlet for each thread.

Numba's own simulator has no warp intrinsics, and with an OS thread for each CUDA thread it is too slow for whole fits.
Here every access is bounds-checked, fresh memory holds garbage, and blocks and warps run in a shuffled order, each
until its next barrier. So a missing barrier or an unwritten result changes the output.
"""

import contextlib
import ctypes
import importlib
import inspect
import math
import random
import sys
import threading
from types import ModuleType, SimpleNamespace
from unittest import mock

import greenlet
import jax
import numpy as np

from jboost.kernels.cuda import constants, launch

WARP_SIZE = constants.WARP_SIZE
GARBAGE_BYTE = 0x4D
MULTIPROCESSOR_COUNT = 3


class Memory:
    """A typed view of a buffer that yields Python numbers. A store wraps an integer around, as on a GPU."""

    __slots__ = ("convert", "view")

    def __init__(self, array):
        self.view = memoryview(array)
        self.convert = CONVERSIONS[array.dtype.name]

    def __getitem__(self, index):
        if index < 0:
            raise IndexError(f"negative index {index}")
        return self.view[index]

    def __setitem__(self, index, value):
        if index < 0:
            raise IndexError(f"negative index {index}")
        self.view[index] = self.convert(value)


CONVERSIONS = {
    "uint8": lambda value: value & 0xFF,
    "uint32": lambda value: value & 0xFFFFFFFF,
    "int32": lambda value: ((value + 2**31) & 0xFFFFFFFF) - 2**31,
    "int64": lambda value: ((value + 2**63) & (2**64 - 1)) - 2**63,
    "float32": lambda value: ctypes.c_float(value).value,
    "float64": float,
}


class Float32(float):
    """A loaded float32, whose sums round as float32 sums do."""

    def __add__(self, other):
        return Float32(ctypes.c_float(float(self) + other).value)


class Float32Memory(Memory):
    __slots__ = ()

    def __getitem__(self, index):
        return Float32(super().__getitem__(index))


def wrap_array(array):
    return Float32Memory(array) if array.dtype == np.float32 else Memory(array)


def allocate_garbage(size, dtype):
    return np.full(size * np.dtype(dtype).itemsize, GARBAGE_BYTE, np.uint8).view(dtype)


def to_float32(value):
    # An int64 must round once, not by way of a float64.
    return float(np.int64(value).astype(np.float32)) if isinstance(value, int) else ctypes.c_float(value).value


def round_to_integer(value, bits):
    return 0 if math.isnan(value) else round(min(max(value, -(2 ** (bits - 1))), 2 ** (bits - 1) - 1))


def update_atomically(operation):
    def update(memory, index, value):
        old = memory[index]
        memory[index] = operation(old, value)
        return old

    return update


def load_vector(length):
    def load(memory, index):
        assert index % length == 0, "misaligned vector load"
        return tuple(memory[index + lane] for lane in range(length))

    return load


def gather(length):
    load = load_vector(length)
    return lambda memory, offset, row, row_length: load(memory, offset + row * row_length)


def permute_bytes(low, high, selector):
    source = (low | high << 32).to_bytes(8, "little")
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes([255 * (source[nibble & 7] >> 7) if nibble & 8 else source[nibble] for nibble in nibbles], "little")


class Device:
    """Stands in for `numba.cuda`."""

    def __init__(self):
        self.threadIdx = SimpleNamespace(x=0)
        self.shared = SimpleNamespace(array=self._get_shared_array)
        self.local = SimpleNamespace(array=lambda size, dtype: wrap_array(allocate_garbage(size, dtype)))
        self.atomic = SimpleNamespace(add=update_atomically(int.__add__), max=update_atomically(max))
        self.popc = int.bit_count
        self._random = random.Random(0)

    def _get_shared_array(self, size, dtype):
        call_site = sys._getframe(1).f_lineno
        if call_site not in self._shared_arrays:
            self._shared_arrays[call_site] = wrap_array(allocate_garbage(size or self._shared_bytes // 4, dtype))
        return self._shared_arrays[call_site]

    def syncthreads(self):
        self._scheduler.switch(("barrier", None))

    def _gather_warp(self, value):
        return self._scheduler.switch(("warp", value))

    def shfl_up_sync(self, _mask, value, distance):
        values = self._gather_warp(value)
        lane = self.threadIdx.x % WARP_SIZE
        return values[lane - distance] if lane >= distance else value

    def ballot_sync(self, _mask, predicate):
        return sum(bit << lane for lane, bit in enumerate(self._gather_warp(int(predicate))))

    def _run_warp(self, threads, first_thread):
        """Run one warp to its next barrier, and return whether it waits there rather than having ended."""
        reply = None
        while True:
            requests = []
            for lane in range(WARP_SIZE):
                self.threadIdx.x = first_thread + lane
                requests.append(threads[first_thread + lane].switch(reply) or ("end", None))
            (kind,) = {kind for kind, _ in requests}  # all lanes must agree
            if kind != "warp":
                return kind == "barrier"
            reply = [value for _, value in requests]

    def run_kernel(self, kernel, pointers, grid, thread_count, shared_bytes):
        assert shared_bytes <= constants.MAX_SHARED_BYTES and thread_count <= constants.MAX_BLOCK_THREADS and min(grid) > 0
        self.gridDim = SimpleNamespace(**dict(zip("xyz", grid, strict=True)))
        self.blockDim = SimpleNamespace(x=thread_count)
        self._scheduler = greenlet.getcurrent()
        self._shared_bytes = shared_bytes
        for block in self._random.sample(list(np.ndindex(*grid)), math.prod(grid)):
            self.blockIdx = SimpleNamespace(**dict(zip("xyz", block, strict=True)))
            self._shared_arrays = {}
            threads = [greenlet.greenlet(lambda _: kernel(*pointers)) for _ in range(thread_count)]
            warps = list(range(0, thread_count, WARP_SIZE))
            is_waiting = True
            while is_waiting:
                self._random.shuffle(warps)
                (is_waiting,) = {self._run_warp(threads, first_thread) for first_thread in warps}  # all warps must agree


DEVICE = Device()
DEVICE_LOCK = threading.Lock()
INTRINSICS = ModuleType("jboost.kernels.cuda.source.intrinsics")
vars(INTRINSICS).update(
    cuda=DEVICE,
    device_function=lambda function: function,
    float32=to_float32,
    int32=CONVERSIONS["int32"],
    int64=CONVERSIONS["int64"],
    uint32=CONVERSIONS["uint32"],
    round_to_int32=lambda value: round_to_integer(value, 32),
    round_to_int64=lambda value: round_to_integer(value, 64),
    add_global=DEVICE.atomic.add,
    max_global=DEVICE.atomic.max,
    add_shared_at_byte=lambda memory, byte_offset, value: DEVICE.atomic.add(memory, byte_offset // 4, value),
    permute_bytes=permute_bytes,
    gather_one=gather(1),
    gather_pair=gather(2),
    load_pair=load_vector(2),
    load_quad=load_vector(4),
)
sys.modules[INTRINSICS.__name__] = INTRINSICS


def simulate_kernel(name, operands, results, *, grid, threads=constants.BLOCK_THREADS, shared_bytes=0, aliases=None):
    """Takes the place of `launch.launch_kernel`."""
    kernel = getattr(importlib.import_module(f"jboost.kernels.cuda.source.{launch.KERNEL_MODULES[name]}"), name)
    dtypes = [parameter.annotation.__metadata__[0] for parameter in inspect.signature(kernel).parameters.values()]
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]

    def run(*inputs):
        inputs = [np.array(array, order="C") for array in inputs]
        outputs = [allocate_garbage(result.size, result.dtype).reshape(result.shape) for result in results]
        for operand_index, result_index in (aliases or {}).items():
            outputs[result_index] = inputs[operand_index]
        pointers = [wrap_array(array.reshape(-1).view(dtype)) for array, dtype in zip(inputs + outputs, dtypes, strict=True)]
        with DEVICE_LOCK:  # XLA runs independent callbacks on several threads
            DEVICE.run_kernel(kernel, pointers, (*grid, 1, 1)[:3], threads, shared_bytes)
        return outputs

    return jax.pure_callback(run, results, *operands, vmap_method="sequential")


@contextlib.contextmanager
def simulate_gpu():
    """Trace the CUDA kernels as calls to the simulator, unless JAX has a real GPU."""
    with contextlib.ExitStack() as patches:
        if jax.default_backend() != "gpu":
            patches.enter_context(mock.patch.object(launch, "launch_kernel", simulate_kernel))
            patches.enter_context(mock.patch.object(launch, "get_multiprocessor_count", lambda: MULTIPROCESSOR_COUNT))
        yield

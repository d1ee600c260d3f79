"""Compiles kernels with Numba, keeps their machine code on disk, and registers them with XLA.

A cached kernel loads without importing Numba.
"""

import ctypes
import functools
import importlib
import os
import re
import sys
import threading
from pathlib import Path

import jax
import llvmlite
import llvmlite.binding as llvm
import numpy as np

from jboost.cache import Entry, processor, source_digest
from jboost.kernels.sizes import REMEMBERED_SEATS

_PROVIDED = ("llvm.", "calloc", "free", "sched_yield", "pthread_self")
_lock = threading.Lock()
_sitters = (ctypes.c_int64 * REMEMBERED_SEATS)()  # the thread that last had each share of a kernel's tasks
_engines: list[llvm.ExecutionEngine] = []  # they own the machine code

_HANDLER = """
define i64 @handler(i64 %frame) {{
  %handle = inttoptr i64 {handle} to ptr
  %error = call i64 %handle(i64 %frame, i64 {plan}, i64 {task}, i64 {assist}, i64 {sitters})
  ret i64 %error
}}"""


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


def _compile(kernel: str, constants: tuple[int, ...]) -> bytes:
    """An object file whose functions `entry0` and `entry1` are the two that the kernel's factory returns."""
    import numba

    module_name, factory = kernel.split(".")
    functions = getattr(importlib.import_module(f"{__package__}.native.{module_name}"), factory)(*constants)
    linked = llvm.parse_assembly("")
    for number, function in enumerate(functions):
        signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
        compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        for value in (*module.functions, *module.global_variables):
            if value.name == compiled.native_name:
                value.name = f"entry{number}"
            elif not value.is_declaration:
                value.linkage = "internal"
        linked.link_in(module)
    machine, passes = _target_machine(), llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(linked, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # Loading code that needs a missing symbol would abort the process.
    if needed := [f.name for f in linked.functions if f.is_declaration and not f.name.startswith(_PROVIDED)]:
        raise RuntimeError(f"The kernel {kernel} needs {needed}. Set JBOOST_KERNELS=xla, and please report this.")
    return machine.emit_object(linked)


def _machine_code(kernel: str, constants: tuple[int, ...]) -> bytes:
    # With NumPy's version in the key, a hit also shows that Numba, which rejects newer versions, can compile other kernels.
    entry = Entry(kernel, source_digest(Path(__file__).parents[1]), llvmlite.__version__, np.__version__, constants)
    if (code := entry.read()) is None:
        entry.write(code := _compile(kernel, constants))
    return code


def _addresses(names: list[str], *, source: str = "", code: bytes = b"") -> list[int]:
    machine = _target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    if code:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return [engine.get_function_address(name) for name in names]


@functools.cache
def _load(kernel: str, constants: tuple[int, ...]) -> list[int]:
    return _addresses(["entry0", "entry1"], code=_machine_code(kernel, constants))


@functools.cache
def _register(kernel: str, constants: tuple[int, ...]) -> str:
    jax.devices("cpu")  # a handler that is refused while the backend starts takes the backend down
    (handle, assist), (plan, task) = _load("bridge.runner", ()), _load(kernel, constants)
    (handler,) = _addresses(
        ["handler"],
        source=_HANDLER.format(handle=handle, plan=plan, task=task, assist=assist, sitters=ctypes.addressof(_sitters)),
    )
    target = ".".join(["jboost_cpu", kernel, *map(str, constants)])
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(ctypes.c_void_p(handler)), platform="cpu")
    return target


def ffi_target(kernel: str, constants: tuple[int, ...]) -> str:
    """The name under which XLA knows `module.factory(*constants)`."""
    with _lock:
        return _register(kernel, constants)


def check_native_kernels() -> None:
    """Raise if Numba cannot compile kernels or XLA rejects their handler."""
    numba = sys.modules.get("numba")
    if numba.config.DISABLE_JIT if numba else int(os.environ.get("NUMBA_DISABLE_JIT") or 0):
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    ffi_target("bridge.do_nothing", ())


def targets_in(program: str) -> list[str]:
    return sorted(set(re.findall(r"jboost_cpu\.([\w.]+)", program)))


def register_targets(targets: list[str]) -> None:
    """For a program that was traced by another process."""
    for module_name, factory, *constants in (target.split(".") for target in targets):
        ffi_target(f"{module_name}.{factory}", tuple(map(int, constants)))

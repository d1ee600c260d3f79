"""XLA's executables, kept on disk, so that a new process neither traces nor compiles what an earlier one did."""

import contextlib
import functools
import io
import os
import pickle
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from jboost.cache import Entry, source_digest
from jboost.kernels.cpu.loader import register_targets, targets_in
from jboost.kernels.cuda.launch import describe_platform

# A callback points into this process, and LAPACK is loaded only when a call to it is lowered.
_FOREIGN_CALL = re.compile(r'custom_call @(?!"?(jboost_cpu\.|mhlo\.|__gpu\$xla\.gpu\.ptx|AllocateBuffer))')
_KNOWN_PACKAGES = ("builtins", "jax", "jaxlib", "jboost", "numpy")


class Placement(NamedTuple):
    device: Any  # None for the only device, which is a CPU
    is_committed: bool  # whether the arguments, and so the results, are committed to it


@functools.cache
def _fingerprint() -> tuple[Any, ...]:
    """Losses are not part of it: a traced one carries its own digest."""
    sources = source_digest(Path(__file__).parent)
    return sources, jax.__version__, jaxlib.__version__, np.__version__, os.environ.get("XLA_FLAGS"), os.cpu_count()


class _Describer(pickle.Pickler):
    """Writes structures as bytes. It refuses a user's code, whose name does not say what it does."""

    def __init__(self, file: Any, programs: dict[bytes, Any]) -> None:
        super().__init__(file)
        self.fast, self._programs = True, programs  # with no memo, equal values give equal bytes

    def persistent_id(self, value: Any) -> Any:
        if isinstance(digest := getattr(value, "digest", None), bytes) and not isinstance(value, type):
            self._programs[digest] = value
            return digest
        owner = value if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
        if str(owner.__module__).partition(".")[0] not in _KNOWN_PACKAGES or hasattr(value, "__wrapped__"):
            raise pickle.PicklingError
        return None


def _describe(value: Any, programs: dict[bytes, Any]) -> bytes:
    _Describer(file := io.BytesIO(), programs).dump(value)
    return file.getvalue()


def obtain(name: str, lower: Callable[[], Any], signature: Any, inputs: Any, placement: Placement) -> Any:
    """A compiled function. `signature` is all that it depends on, and `inputs` the structure of its arguments."""
    programs: dict[bytes, Any] = {}
    device = placement.device or jax.devices()[0]
    target = placement.device and (device.id, describe_platform(device), placement.is_committed)
    try:
        entry = Entry(name, _fingerprint(), target, _describe(signature, programs))
    except (pickle.PicklingError, TypeError, ValueError):
        return lower().compile()
    if (stored := entry.read()) is not None:
        targets, code, outputs = pickle.loads(stored)
        register_targets(targets)
        reader: Any = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(programs.__getitem__)})
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            output_structure = reader(io.BytesIO(outputs)).load()
            return serialize_executable.deserialize_and_load(code, inputs, output_structure, device.client, [device])
    lowered = lower()
    executable, text = lowered.compile(), lowered.as_text()
    if not _FOREIGN_CALL.search(text):
        with contextlib.suppress(pickle.PicklingError, NotImplementedError):
            code, _, outputs = serialize_executable.serialize(executable)
            entry.write(pickle.dumps((targets_in(text), code, _describe(outputs, programs))))
    return executable

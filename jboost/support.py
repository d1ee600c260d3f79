"""Small pieces that every layer uses."""

import dataclasses
import difflib
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")

if TYPE_CHECKING:
    AnyArray = Any
else:
    AnyArray = jax.Array | np.ndarray  # for what lives on the host as well as on a device


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` that is part of its structure, not one of its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX can flatten."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def default_device() -> Any:
    """What `jax.default_device` has set, if anything."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def in_threads(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    if threads == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error about a misspelt name, with a space before it; or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(word, list(choices), 1))


def reduce_decorated(wrapper: Any) -> str | None:
    """The name to pickle a decorated function by, if it has taken the function's place in an importable module."""
    module, name = getattr(wrapper, "__module__", ""), getattr(wrapper, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not wrapper:
        return None
    return None if module == "__main__" else name


def ceil_div(count: Any, size: Any) -> Any:
    return -(-count // size)


def round_up(count: int, *, steps: int = 1) -> int:
    """The next of `steps` evenly spaced sizes in each doubling. Few sizes mean few compilations."""
    step = max((1 << max(count - 1, 0).bit_length()) // (2 * steps), 1)
    return ceil_div(count, step) * step


def padded_row_count(n_rows: int) -> int:
    """Small data is padded freely, since compiling costs more than the padding does."""
    return round_up(max(n_rows, 256), steps=1 if n_rows <= 4096 else 4 if n_rows <= 1 << 18 else 32)


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one at `path`, whatever happens meanwhile."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that JAX can use on a CPU without copying it. NumPy also asks for huge pages, which XLA does not."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(n_bytes + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)

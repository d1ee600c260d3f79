"""Compiled code on disk. A checksum guards each entry, so a stale, damaged or unwritable cache only costs time."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from jboost.support import write_atomically

MAX_BYTES = 1 << 29
_CHECKSUM_BYTES = 32


@functools.cache
def processor() -> tuple[str, str, str]:
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def source_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


class Entry:
    def __init__(self, name: str, *key: object) -> None:
        self._key = hashlib.sha256(repr((processor(), name, key)).encode())
        folder = Path(os.environ.get("JBOOST_CACHE_DIR") or platformdirs.user_cache_dir("jboost"))
        self._path = folder / f"{name}-{self._key.hexdigest()[:24]}.bin"

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key.digest() + content).digest()

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            stored = self._path.read_bytes()
            if stored[:_CHECKSUM_BYTES] == self._checksum(stored[_CHECKSUM_BYTES:]):
                with contextlib.suppress(OSError):
                    self._path.touch()
                return stored[_CHECKSUM_BYTES:]
        return None

    def write(self, content: bytes) -> None:
        """Entries that have gone unread for longest make room."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path, self._checksum(content) + content)
            entries, total = [(path.stat(), path) for path in self._path.parent.glob(f"*-{'[0-9a-f]' * 24}.bin")], 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                if (total := total + status.st_size) > MAX_BYTES:
                    path.unlink()

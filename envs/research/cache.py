"""What the tools have returned, on disk, so that every process on a machine shows the same bytes."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
from filelock import FileLock

from counterturn.envs.errors import InputError

FORMAT = 1
"""Raise it when the same page and settings come to give another entry."""
Entry = dict[str, Any]


@dataclass(frozen=True)
class Cache:
    folder: Path
    retry_seconds: float
    """How long an entry stands whose `failed` is true."""

    def get(self, key: str, make: Callable[[], Entry]) -> Entry:
        """Of those who ask at once, one calls `make`, and the others wait for it. If it raises, nothing is stored."""
        name = hashlib.sha256(f"{FORMAT} {key}".encode()).hexdigest()
        path = self.folder / name[:2] / name[2:]
        if entry := self._read(path):
            return entry
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder}: {error.strerror}. Set env.cache.") from error
        with FileLock(path.with_suffix(".lock")):  # The kernel frees it if its holder dies.
            if not (entry := self._read(path)):
                entry, partial = make(), path.with_suffix(".partial")
                partial.write_bytes(msgpack.packb(entry))
                partial.replace(path)
        return entry

    def _read(self, path: Path) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # A crash may have left it cut short.
            entry: Entry = msgpack.unpackb(path.read_bytes())
            if not entry.get("failed") or time.time() - path.stat().st_mtime < self.retry_seconds:
                return entry
        return None

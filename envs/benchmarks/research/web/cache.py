"""Caches the tools' results on disk, so that every process on a machine shows the same bytes."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
from filelock import FileLock

from counterturn.envs.core.errors import RunError
from counterturn.envs.core.waiting import queued

FORMAT = 2
"""Increase this version when a change of code makes the same page and settings give a different entry."""
Entry = dict[str, Any]
SUBFOLDERS = 256
"""The cache has this many subfolders, named by a hash's first two digits."""
BLOCK = 4096
"""Even the smallest file takes this many bytes on disk."""


@dataclass(frozen=True)
class Cache:
    """Stores entries in a folder that processes share, with one file for each key and least-recently-used eviction."""

    folder: Path
    retry_seconds: float
    """An entry whose `provisional` is true expires after this long."""
    limit: int
    """Limits the size in bytes. Each subfolder has an equal share, so that a write need not list the whole cache."""

    def get(self, key: str, make: Callable[[], Entry]) -> Entry:
        """Returns the entry for `key`, and calls `make` to create it if there is none.

        Among concurrent callers, one calls `make` and the others wait for it. If it raises, nothing is stored.
        """
        name = hashlib.sha256(f"{FORMAT} {key}".encode()).hexdigest()
        path = self.folder / name[:2] / name[2:]
        if entry := self._read(path):
            return entry
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"Cannot write to {self.folder}: {error.strerror}. Set env.cache.") from error
        try:
            # The kernel frees it if its holder dies. A lock's file cannot be removed safely, so entries share 65,536.
            with queued(FileLock(path.with_name(f"{name[2:4]}.lock"))):
                if not (entry := self._read(path)):
                    entry = make()
                    partial = path.with_suffix(".partial")
                    partial.write_bytes(msgpack.packb(entry))
                    partial.replace(path)
                    self._make_room(path)
        except OSError as error:  # A full disk or a corpus that has gone is not the policy's doing.
            raise RunError(f"A page could not be read or cached: {error}.") from error
        return entry

    def _read(self, path: Path) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # A crash may have left it cut short.
            entry: Entry = msgpack.unpackb(path.read_bytes())
            if entry.get("provisional"):
                return entry if time.time() - path.stat().st_mtime < self.retry_seconds else None
            with suppress(OSError):  # The folder may be another user's.
                os.utime(path)
            return entry
        return None

    def _make_room(self, newest: Path) -> None:
        """Removes the least recently used entries of `newest`'s subfolder until it fits its share of the limit."""
        found = {}
        for path in newest.parent.glob("[0-9a-f]" * len(newest.name)):
            with suppress(FileNotFoundError):
                found[path] = path.stat()
        room = self.limit // SUBFOLDERS
        for path in sorted(found, key=lambda file: (file == newest, found[file].st_mtime_ns), reverse=True):
            room -= max(found[path].st_size, BLOCK)
            if room < 0 and path != newest:
                path.unlink(missing_ok=True)

"""Lets the instances of an environment in a process share what it loads."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from counterturn.envs.core.reads import RECORDING, note_reads, recording_reads

P = ParamSpec("P")
T = TypeVar("T")

MOST_CHECKED = 256
"""A result that was read from more files is checked against them only at a run's start, and not for each instance."""


def shared(load: Callable[P, T]) -> Callable[P, T]:
    """Caches a loader's result until a file that it read changes. Of threads that ask at once, only the first loads."""
    lock = threading.Lock()

    @functools.lru_cache(16)
    def slot(call: tuple[object, ...]) -> dict[str, Any]:
        return {}

    def is_current(kept: dict[str, Any]) -> bool:
        files = kept["files"] if RECORDING.get() or len(kept["files"]) <= MOST_CHECKED else {}
        return all(_versions(path) == version for path, version in files.items())

    @functools.wraps(load)
    def loaded(*arguments: P.args, **keys: P.kwargs) -> T:
        call = (arguments, *keys.items())
        with lock:
            kept = slot(call)
            versions = _versions(call)
            if kept.get("versions") != versions or not is_current(kept):
                with recording_reads() as reads:
                    kept["result"] = load(*arguments, **keys)
                files = {path: _versions(path) for path in map(Path, reads.data)}
                kept.update(versions=versions, reads=reads, files=files)
            note_reads(kept["reads"])
            result: T = kept["result"]
            return result

    return loaded


def _versions(argument: object) -> list[object]:
    if isinstance(argument, Path) and argument.exists():
        status = argument.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return list(map(_versions, argument)) if isinstance(argument, tuple) else []

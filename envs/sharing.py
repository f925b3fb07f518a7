"""Lets the instances of an environment in a process share what it loads."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def shared(load: Callable[P, T]) -> Callable[P, T]:
    """Keeps a result until a file that an argument names changes. Of threads that ask at once, only the first loads."""
    lock = threading.Lock()

    @functools.lru_cache(16)
    def slot(call: tuple[object, ...]) -> dict[str, Any]:
        return {}

    @functools.wraps(load)
    def loaded(*arguments: P.args, **keys: P.kwargs) -> T:
        call = (arguments, *keys.items())
        with lock:
            kept, versions = slot(call), _versions(call)
            if kept.get("versions") != versions:
                kept.update(result=load(*arguments, **keys), versions=versions)
            result: T = kept["result"]
            return result

    return loaded


def _versions(argument: object) -> list[object]:
    if isinstance(argument, Path) and argument.exists():
        status = argument.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return list(map(_versions, argument)) if isinstance(argument, tuple) else []

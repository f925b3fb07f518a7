"""Makes what an agent's file did at import safe for the forks that inherit it, and finds what cannot be."""

import atexit
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from counterturn.envs.hosting.tracebacks import is_users_file
from counterturn.envs.hosting.user_code import ROOT

HARMLESS_THREADS = ("tqdm",)
"""The packages whose threads a fork can do without."""
CLEANING_SECONDS = 10


class Inheritance:
    """Owns the record of what importing the user's file has added to this process. It is made before that import."""

    def __init__(self) -> None:
        self._modules = set(sys.modules)
        self._threads = set(threading.enumerate())
        self._descriptors = set(_descriptors())
        self._files: list[Any] = []
        self._forgotten: list[object] = []

    def settle(self) -> None:
        """Prepares for forks. Their collectors will not touch what exists by now, so its memory stays shared."""
        self.flush()
        self._files = _open_files()
        gc.freeze()

    def unshareable(self) -> str:
        """Names something that the import has left and that forks cannot share, or returns "" if there is nothing.

        A fork has none of its parent's threads, and two forks on one connection would read each other's answers.
        """
        for thread in set(threading.enumerate()) - self._threads:
            if type(thread).__module__.partition(".")[0] not in HARMLESS_THREADS:
                return f"the thread {thread.name!r} running"
        if any(stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) for mode in self._opened().values()):
            return "a connection, a pipe or an event loop open"
        return ""

    def separate(self) -> None:
        """Gives a new fork its own position in each file that is open for reading, and its own random numbers."""
        for descriptor, mode in self._opened().items():
            if stat.S_ISREG(mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                again = os.open(f"/dev/fd/{descriptor}", os.O_RDONLY)
                os.lseek(again, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(again, descriptor, inheritable=False)
                os.close(again)
        for library in ("numpy.random", "torch"):  # Python's `random` does this by itself.
            if seed := getattr(sys.modules.get(library), "seed", None):
                seed()

    def disown_cleanups(self) -> None:
        """Leaves the import's exit handlers to the fork server, so that a new fork's `clean_up` runs only its own."""
        atexit._clear()
        finalize: Any = weakref.finalize  # It removes a `TemporaryDirectory`, for one.
        for finalizer in list(finalize._registry):
            finalizer.atexit = False
        finalize._registered_with_atexit = False

    def clean_up(self) -> None:
        """Runs the exit handlers that a fork has registered, and waits for them no longer than `CLEANING_SECONDS`."""
        with suppress(RuntimeError):  # The agent has used up its threads.
            (handlers := threading.Thread(target=atexit._run_exitfuncs, daemon=True)).start()
            handlers.join(CLEANING_SECONDS)

    def forget_users_modules(self) -> None:
        """Makes the next import run the user's files again. The old modules stay alive, so none is finalised."""
        for name in set(sys.modules) - self._modules:
            file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            if name.startswith(ROOT) or (is_users_file(file) and not name.startswith("counterturn.")):
                self._forgotten.append(sys.modules.pop(name))

    def flush(self) -> None:
        """Writes out the buffers of all open files, which a process that is killed would lose, and forks repeat."""
        for file in (*self._files, *_open_files(), sys.stdout, sys.stderr):
            with suppress(Exception):
                file.flush()

    def _opened(self) -> dict[int, int]:
        return {number: mode for number, mode in _descriptors().items() if number not in self._descriptors}


def _open_files() -> list[Any]:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    return [held for held in gc.get_objects() if type(held) in kinds]


def _descriptors() -> dict[int, int]:
    """Returns the mode of each open file descriptor."""
    modes = {}
    for number in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with suppress(OSError):  # One of them was the listing's own.
            modes[number] = os.fstat(number).st_mode
    return modes

"""Records which files an environment reads, so that a run can be tied to their content."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Reads:
    """Holds the absolute paths that some code has used."""

    data: set[str] = field(default_factory=set)
    """The files and folders that Counterturn's own readers have read."""
    opened: set[str] = field(default_factory=set)
    """Every file that Python has opened for reading, and every folder that it has listed."""
    written: set[str] = field(default_factory=set)
    """Every file that Python has opened for writing."""

    def add(self, other: "Reads") -> None:
        """Adds the paths of another recording to this one."""
        self.data |= other.data
        self.opened |= other.opened
        self.written |= other.written


RECORDING: ContextVar[Reads | None] = ContextVar("reads", default=None)
"""Where the current thread or asyncio task records its reads, if it does."""


@contextmanager
def recording_reads() -> Iterator[Reads]:
    """Records the paths that the body uses. An enclosing recording gets them too."""
    _install_hook()
    token = RECORDING.set(reads := Reads())
    try:
        yield reads
    finally:
        RECORDING.reset(token)
        note_reads(reads)


def start_recording() -> Reads:
    """Records the paths that the current thread uses from now on, until `RECORDING` is set to None."""
    _install_hook()
    RECORDING.set(reads := Reads())
    return reads


def note_reads(reads: Reads) -> None:
    """Adds to the current recording, if there is one. A cache calls this for the reads that it has spared."""
    if current := RECORDING.get():
        current.add(reads)


def note_data(path: Path) -> None:
    """Marks a file or folder as data in the current recording, if there is one."""
    if current := RECORDING.get():
        current.data.add(absolute(path))


def absolute(path: Any) -> str:
    """Returns a path as absolute text. Links are not followed, since one may later be pointed elsewhere."""
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or not (reads := RECORDING.get()):
        return
    if isinstance(arguments[0], str | bytes | os.PathLike):  # Otherwise it is a file descriptor.
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        (reads.written if writes else reads.opened).add(absolute(arguments[0]))

"""Reads from /proc what a tree of processes uses."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

HELD = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+) kB", re.MULTILINE)


@dataclass
class Usage:
    """Holds what a tree of processes uses, in total."""

    seconds: float = 0.0
    """The processor time."""
    memory: int = 0
    """The bytes held, without those of mapped files."""
    threads: int = 0
    working: bool = False
    """Whether any thread runs, or waits for a core or a disk."""


def usage(root: int) -> Usage:
    """Returns the usage of a process and all its descendants."""
    total = Usage()
    processes = [root]
    for process in processes:
        with contextlib.suppress(OSError):  # It may end at any moment.
            total.seconds += sum(map(int, _stat(Path(f"/proc/{process}"))[11:15])) / os.sysconf("SC_CLK_TCK")
            total.memory += 1024 * sum(map(int, HELD.findall(Path(f"/proc/{process}/status").read_bytes())))
            for thread in Path(f"/proc/{process}/task").iterdir():
                with contextlib.suppress(OSError):
                    total.threads += 1
                    total.working |= _stat(thread)[0] in (b"R", b"D")
                    processes += map(int, (thread / "children").read_bytes().split())
    return total


def children(process: int) -> list[int]:
    """Returns the ids of the children of a process's first thread, or none if it has ended."""
    try:
        return list(map(int, Path(f"/proc/{process}/task/{process}/children").read_bytes().split()))
    except OSError:
        return []


def files(process: int, folder: str) -> int:
    """Returns the number of files in the file system that the process sees at `folder`."""
    try:
        system = os.statvfs(f"/proc/{process}/root{folder}")
    except OSError:
        return 0
    return system.f_files - system.f_ffree


def _stat(folder: Path) -> list[bytes]:
    """Returns the fields of a `stat` file after the name, which may itself hold brackets."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()

"""Finds and kills all that a process has started, including what has moved to a session of its own."""

import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
MOST_SWEEPS = 100


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that a daemon can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    """Sends a signal to a process group, if any of it is left."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def children_by_parent() -> defaultdict[int, list[int]]:
    """Returns the ids of each process's children. Without Linux's `/proc`, it finds none."""
    children = defaultdict(list)
    for status in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (status / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(status.name))
    return children


def kill_descendants(root: int) -> bool:
    """Kills a process's descendants, and returns whether it found any."""
    children = children_by_parent()
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process, [])
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)
    return bool(found)


def end_orphans(spared: Container[int]) -> None:
    """Kills and reaps this process's children in other sessions, and then theirs, except the `spared` ones."""
    for _ in range(MOST_SWEEPS):
        ended = False
        for child in children_by_parent()[os.getpid()]:
            with suppress(OSError):
                if child not in spared and os.getsid(child) != os.getsid(0):
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
                    ended = True
        if not ended:
            return


def end_descendants() -> None:
    """Kills and reaps this process's descendants, until none is left to start another."""
    with suppress(ChildProcessError):
        for _ in range(MOST_SWEEPS):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            if not kill_descendants(os.getpid()):
                return
            time.sleep(0.005)

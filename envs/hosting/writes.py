"""Tells the driver which of the files that a run is tied to are written by its own environment, such as a cache."""

import functools
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from counterturn.envs.core.reads import absolute

VARIABLE = "COUNTERTURN_WATCHED"
"""Passes the folder of a `WriteLog` on to an environment's own interpreter."""
LIST = "paths.json"
TARGETS = {"open": 0, "os.rename": 1, "os.remove": 0, "sqlite3.connect": 0}
"""For each of Python's audit events that changes a file, which of its arguments is that file."""
_MARKS: dict[str, Path] = {}
"""For each watched path that this process has not written yet, the file that it then creates."""


class WriteLog:
    """Holds the driver's list of watched paths, in a folder where a sandbox leaves a mark before it writes to one."""

    def __init__(self, folder: Path, paths: Iterable[str]) -> None:
        self.folder = folder
        self._paths = sorted(paths)
        (folder / LIST).write_text(json.dumps(self._paths))

    def written(self) -> set[str]:
        """Returns the watched files that have been written, and the watched folders in which one has."""
        return {self._paths[int(mark.name)] for mark in self.folder.glob("[0-9]*")}


def report_writes(folder: Path | str | None) -> None:
    """Makes this process, and any environment's interpreter that it starts, mark its writes in a `WriteLog`."""
    if folder:
        with suppress(OSError):  # An evaluation on a cluster has no folder that every node sees.
            paths = json.loads(Path(folder, LIST).read_text())
            _MARKS.clear()
            _MARKS.update({path: Path(folder, str(number)) for number, path in enumerate(paths)})
            os.environ[VARIABLE] = str(folder)
            _install_hook()


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in TARGETS or not _MARKS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    if isinstance(target := arguments[TARGETS[event]], str | bytes | os.PathLike):
        with suppress(OSError):  # Under --debug the process outlives the log.
            path = Path(absolute(target))
            for mark in [_MARKS.pop(str(watched), None) for watched in (path, *path.parents)]:
                if mark:
                    mark.touch()

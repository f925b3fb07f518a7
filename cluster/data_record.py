"""Ties a run to its data, so that a task's number means the same task from the first step to the last."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from counterturn.cluster.durable import write_file
from counterturn.cluster.env_section import READ_AT_IMPORT
from counterturn.cluster.job_code import moved
from counterturn.cluster.options import Recipe
from counterturn.cluster.orders import Share
from counterturn.cluster.validation import matches
from counterturn.envs.data_sets import TABLES, files_under, format_of
from counterturn.envs.errors import RunError, require
from counterturn.envs.files import read_json
from counterturn.envs.plugins import Plugin
from counterturn.envs.reads import Reads, absolute

FILE = "data.json"
DATA_FORMATS = (*TABLES, ".txt", ".yaml", ".yml", ".xml", ".xlsx", ".pkl", ".pickle", ".npy", ".npz")
"""A file that no key names counts as data only with one of these endings."""
ARROW_FORMATS = (".parquet", ".arrow", ".feather")
"""Arrow opens these files without Python, so a recording of reads misses them."""
NOT_THE_USERS = re.compile(r"/\.|/(site|dist)-packages/|/lib/python3|^/(proc|sys|etc)/")
"""Hidden folders, installed packages and the system's files."""
IF_NO_DATA = "If it holds no tasks and is meant to change, list it in checkpoint.ignore_files."


def _data_paths(plugin: Plugin, reads: Reads) -> set[str]:
    """Returns the files and folders that hold an environment's data, given what it read while it started.

    They are what Counterturn's readers read for it, what it read at a path that one of its keys names, and any other
    data file that it read. Its code, installed packages, hidden caches and the files that it writes are left out.
    """
    paths = set(reads.data)
    for key, named in _named_paths(plugin):
        inside = {path for path in reads.opened | reads.data if f"{path}{os.sep}".startswith(f"{named}{os.sep}")}
        formats = TABLES if key == "data" else ARROW_FORMATS
        if named.is_file() and format_of(named) in formats:
            inside.add(str(named))
        elif key == "data" and not any(map(os.path.isfile, inside)):
            inside |= {str(path) for path in files_under(named, ARROW_FORMATS)}
        paths |= {path for path in inside if not path.endswith((".py", ".pyc"))}
    for path in reads.opened:
        if format_of(Path(path)) in DATA_FORMATS and not NOT_THE_USERS.search(path):
            paths.add(path)
    return {path for path in paths - reads.written if os.path.isfile(path) or os.path.isdir(path)}  # noqa: PTH112, PTH113


def _named_paths(plugin: Plugin) -> Iterator[tuple[str, Path]]:
    """Yields the keys that name a path. Text may be a folder's name by chance, so there it counts only for `data`."""
    for key, value in plugin.options.items():
        for own in value if isinstance(value, list | tuple) else [value]:
            exists = os.path.exists if isinstance(own, Path) or key == "data" else os.path.isfile
            if isinstance(own, str | Path) and exists(own):
                yield key, Path(absolute(own))


@dataclass
class DataRecord:
    """The digests of a run's data as they were at its start, which the run's folder keeps in `data.json`."""

    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file, by its path."""
    folders: dict[str, str] = field(default_factory=dict)
    """For each folder, a digest of the names of the data files in it, which changes when one is added."""
    tasks: dict[str, str] = field(default_factory=dict)
    """For `training` and `evaluation`, a digest of the tasks' numbers."""
    ignored: Sequence[str] = ()
    """The patterns of `checkpoint.ignore_files`."""
    _versions: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe, reads: Reads, **tasks: Sequence[Share]) -> "DataRecord":
        """Hashes the data among the `reads` of a recipe's start, and the numbers of each named set of `tasks`."""
        digests = {name: _tasks_digest(shares) for name, shares in tasks.items()}
        record, paths = cls(tasks=digests, ignored=recipe.checkpoint.ignore_files), set()
        for part in recipe.environments.values():
            reads.add(READ_AT_IMPORT[part.plugin.name])
            paths |= _data_paths(part.plugin, reads)
        paths = {path for path in paths if not record._is_ignored(path)}
        folders = set(filter(os.path.isdir, paths))
        for path in sorted(paths - folders):
            record._versions[path], record.files[path] = _version(path), _file_digest(path)
        for path in sorted(folders):
            if folders.isdisjoint(map(str, Path(path).parents)):
                record.folders[path] = record._folder_digest(path)
        return record

    def require_unchanged(self) -> None:
        """Stops the run if its data has changed. A file is read again only if its size or times have."""
        changed = [path for path, digest in self.folders.items() if self._folder_digest(path) != digest]
        for path, digest in self.files.items():
            if (version := _version(path)) != self._versions[path]:
                if _file_digest(path) == digest:
                    self._versions[path] = version
                else:
                    changed.append(path)
        if changed:
            raise RunError(
                f"{changed[-1]} has changed since this run began, so its tasks may no longer be the same. Nothing that "
                f"was played since has been used. Put it back, and the same command goes on. {IF_NO_DATA}"
            )

    def require_as_stored(self, run: Path, shipped: Path | None) -> None:
        """Refuses to resume a run whose data has changed. `shipped` is the folder of a Ray job's files."""
        if not (run / FILE).exists():
            return
        stored, now = read_json(run / FILE), self._table(run, shipped)
        whole = isinstance(stored, dict) and all(isinstance(stored.get(key), dict) for key in now)
        require(whole, f"{run / FILE} is not as a run wrote it. Delete it to resume without checking the data.")
        for kind in ("files", "folders"):
            for path, digest in stored[kind].items():
                current = now[kind].get(path)
                if not current and kind == "files":  # A cache in this process may have spared the read.
                    current = _file_digest(path)
                require(
                    not current or current == digest or self._is_ignored(path),
                    f"{path} has changed since the run in {run} began, so its tasks may no longer be the same. "
                    f"Put it back, or choose another --out. {IF_NO_DATA}",
                )
        for name, digest in stored["tasks"].items():
            require(
                now["tasks"].get(name) == digest,
                f"The environment has other {name} tasks than when the run in {run} began. "
                "Put its data and its tasks(split) back as they were, or choose another --out.",
            )

    def store(self, run: Path, shipped: Path | None, resumed: bool) -> None:
        """Writes the record to a run's folder. A resumed run keeps the digests of files that it has not read again."""
        table = self._table(run, shipped)
        if resumed and (run / FILE).exists():
            table["files"] = read_json(run / FILE)["files"] | table["files"]
        write_file(run / FILE, json.dumps(table, indent=2))

    def _table(self, run: Path, shipped: Path | None) -> dict[str, dict[str, str]]:
        """Ray unpacks a job in a new place each time, so its files are named by the run's copy of them."""

        def lasting(digests: dict[str, str]) -> dict[str, str]:
            return {moved(path, shipped, run / "code") if shipped else path: own for path, own in digests.items()}

        return {"files": lasting(self.files), "folders": lasting(self.folders), "tasks": self.tasks}

    def _folder_digest(self, folder: str) -> str:
        formats = {format_of(Path(path)) for path in self.files if path.startswith(folder + os.sep)}
        paths = (path for path in files_under(Path(folder), formats) if not self._is_ignored(str(path)))
        names = sorted(os.fsencode(path.relative_to(folder)) for path in paths) if formats else []
        return hashlib.sha256(b"\0".join(names)).hexdigest()

    def _is_ignored(self, path: str) -> bool:
        return matches(path, (f"*{os.sep}{pattern.lstrip(os.sep)}" for pattern in self.ignored))


def _version(path: str) -> tuple[int, ...]:
    try:
        status = Path(path).stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _file_digest(path: str) -> str:
    """Returns empty text for a file that cannot be read."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def _tasks_digest(shares: Sequence[Share]) -> str:
    digest = hashlib.sha256()
    for share in shares:
        digest.update(np.sort(np.asarray(share.tasks, "<i8") + share.first).tobytes())
    return digest.hexdigest()

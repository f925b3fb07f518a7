"""Ties a run to its data, so that a task's number means the same task from the first step to the last."""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from counterturn.cluster.config.env_section import READ_AT_IMPORT
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.config.validation import matches
from counterturn.cluster.planning.task_sampler import MixtureComponent
from counterturn.cluster.store.atomic import write_file
from counterturn.cluster.store.job_code import rebase_paths
from counterturn.cluster.store.run_folder import is_run
from counterturn.envs.core.errors import RunError, require
from counterturn.envs.core.reads import Reads, absolute
from counterturn.envs.data.data_sets import TABLES, files_under, format_of, split_of
from counterturn.envs.data.files import read_json
from counterturn.envs.data.hub import cache_folder
from counterturn.envs.data.splits import TaskList
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.writes import WriteLog

FILE = "data.json"
DATA_FORMATS = (*TABLES, ".txt", ".yaml", ".yml", ".xml", ".xlsx", ".pkl", ".pickle", ".npy", ".npz")
"""A file that no key names counts as data only with one of these endings."""
ARROW_FORMATS = (".parquet", ".arrow", ".feather")
"""Arrow opens these files without Python, so a recording of reads misses them."""
NOT_THE_USERS = re.compile(r"/\.|/(site|dist)-packages/|/lib/python3|^/(proc|sys|etc)/")
"""Matches paths in hidden folders, installed packages and the system's files."""
IF_NO_DATA = "If it holds no tasks and is meant to change, list it in checkpoint.ignore_files."
_RELEASING = threading.Lock()
"""This lock is held while a record is checked, since concurrent rollouts check it from several threads."""


def data_paths(recipe: Recipe, reads: Reads) -> set[str]:
    """Returns the files and folders that hold the data of all a recipe's environments."""
    plugins = [part.plugin for part in recipe.environments.values()]
    for plugin in plugins:
        reads.add(READ_AT_IMPORT[plugin.name])
    return {path for plugin in plugins for path in _data_paths(plugin, reads)}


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
    paths -= reads.written | {path for path in paths - reads.data if _is_a_runs_output(path)}
    return {path for path in paths if os.path.isfile(path) or os.path.isdir(path)}  # noqa: PTH112, PTH113


def _is_a_runs_output(path: str) -> bool:
    """Returns whether a path is in a run's folder, such as its metrics, and not in its copy of a job's files."""
    folders = (Path(path), *Path(path).parents)
    return any(is_run(folder) and not Path(path).is_relative_to(folder / "code") for folder in folders)


def _named_paths(plugin: Plugin) -> Iterator[tuple[str, Path]]:
    """Yields the keys that name a path. Text may be a folder's name by chance, so there it counts only for `data`."""
    for key, value in plugin.options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            exists = os.path.exists if isinstance(item, Path) or key == "data" else os.path.isfile
            if isinstance(item, str | Path) and exists(item):
                yield key, Path(absolute(item))


@dataclass
class DataRecord:
    """The digests of a run's data as they were at its start, which the run's folder keeps in `data.json`."""

    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file, by its path."""
    folders: dict[str, str] = field(default_factory=dict)
    """For each folder, a digest of the names of the data files in it, which changes when one is added."""
    tasks: dict[str, str] = field(default_factory=dict)
    """For `training` and `evaluation`, a digest of the tasks' numbers."""
    held_out: str = ""
    """A digest of the held-out tasks' content, by which `compare` tells whether two runs had the same."""
    ignored: Sequence[str] = ()
    """The patterns of `checkpoint.ignore_files`."""
    _task_files: set[str] = field(default_factory=set)
    """The files that surely hold tasks. Any other path is released once the environment itself writes to it."""
    _logs: list[WriteLog] = field(default_factory=list)
    _home: tuple[Path, Path | None] | None = None
    """The folders of the run and of its job's files, once the record has been stored."""
    _versions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Each file's inode, size and times when it was last hashed."""

    @classmethod
    def of(cls, recipe: Recipe, reads: Reads, **tasks: Sequence[MixtureComponent]) -> "DataRecord":
        """Hashes the data among the `reads` of a recipe's start, and the numbers of each named set of `tasks`."""
        digests = {name: _tasks_digest(components) for name, components in tasks.items()}
        record = cls(tasks=digests, ignored=recipe.checkpoint.ignore_files)
        for part in recipe.environments.values():
            record._task_files |= {str(path) for key, path in _named_paths(part.plugin) if key == "data"}
        paths = {path for path in data_paths(recipe, reads) if not record._is_ignored(path)}
        # A Hub data set is tied by its commit. The bytes of its Parquet files depend on the library that wrote them.
        paths -= {path for path in paths if Path(path).is_relative_to(cache_folder())}
        folders = set(filter(os.path.isdir, paths))
        for path in sorted(paths - folders):
            record._versions[path] = _version(path)
            record.files[path] = _file_digest(path)
        for path in sorted(folders):
            if folders.isdisjoint(map(str, Path(path).parents)):
                record.folders[path] = record._folder_digest(path)
        record._task_files = (record._task_files | reads.data) & record.files.keys()
        record.held_out = record._content_digest(tasks.get("evaluation", ()))
        return record

    def watch(self, scratch: Path) -> Path:
        """Returns a new folder in `scratch`, in which sandboxes are to report their writes by `report_writes`."""
        self._logs.append(log := WriteLog(Path(tempfile.mkdtemp(dir=scratch)), self._releasable()))
        return log.folder

    def release_written(self) -> None:
        """Stops tracking the files that the environment itself has written, such as a cache or a log.

        They are removed from `data.json` too.
        """
        with _RELEASING:
            if written := self._releasable() & set().union(*(log.written() for log in self._logs)):
                self._release(written)
                if self._home:
                    self.store(*self._home, resumed=True, released=written)

    def require_unchanged(self) -> None:
        """Stops the run if its data has changed. A file is read again only if its size or times have."""
        with _RELEASING:
            changed = [path for path, digest in self.folders.items() if self._folder_digest(path) != digest]
            for path, digest in self.files.items():
                if (version := _version(path)) != self._versions[path]:
                    if _file_digest(path) == digest:
                        self._versions[path] = version
                    else:
                        changed.append(path)
        self.release_written()  # After the check, since a write is marked before it is made.
        if changed := [path for path in changed if path in self.files or path in self.folders]:
            raise RunError(
                f"{changed[-1]} has changed since this run began, so its tasks may no longer be the same. Nothing that "
                f"was played since has been used. Put it back, and the same command goes on. {IF_NO_DATA}"
            )

    def require_as_stored(self, run: Path, shipped: Path | None) -> None:
        """Refuses to resume a run whose data has changed. `shipped` is the folder of a Ray job's files."""
        if not (run / FILE).exists():
            return
        stored = read_json(run / FILE)
        now = self._table(run, shipped)
        well_formed = isinstance(stored, dict) and all(isinstance(stored.get(key), dict) for key in now)
        require(well_formed, f"{run / FILE} is not as a run wrote it. Delete it to resume without checking the data.")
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

    def store(self, run: Path, shipped: Path | None, resumed: bool, released: Collection[str] = ()) -> None:
        """Writes the record to a run's folder.

        A resumed run keeps the digests of files that it has not read again, except the `released` ones. It is not tied
        to a file that has appeared since its start, which cannot have held its tasks.
        """
        self._home = (run, shipped)
        earlier = {}
        if resumed and (run / FILE).exists():
            stored = read_json(run / FILE)
            known = stored["files"] | stored["folders"]
            gone = {_stable_path(path, run, shipped) for path in released}
            self._release({path for path in self._releasable() if _stable_path(path, run, shipped) not in known})
            earlier = {path: digest for path, digest in stored["files"].items() if path not in gone}
        table = self._table(run, shipped)
        write_file(
            run / FILE, json.dumps(table | {"files": earlier | table["files"], "held_out": self.held_out}, indent=2)
        )

    def _releasable(self) -> set[str]:
        return {*self.files, *self.folders} - self._task_files

    def _release(self, paths: Collection[str]) -> None:
        self.files = {path: digest for path, digest in self.files.items() if path not in paths}
        self.folders = {path: digest for path, digest in self.folders.items() if path not in paths}

    def _table(self, run: Path, shipped: Path | None) -> dict[str, dict[str, str]]:
        def with_stable_paths(digests: dict[str, str]) -> dict[str, str]:
            return {_stable_path(path, run, shipped): digest for path, digest in digests.items()}

        return {"files": with_stable_paths(self.files), "folders": with_stable_paths(self.folders), "tasks": self.tasks}

    def _content_digest(self, components: Sequence[MixtureComponent]) -> str:
        """Hashes the tasks' identities where the environment gives them, and else their numbers and the task files."""
        digest = hashlib.sha256()
        for component in components:
            if isinstance(component.tasks, TaskList) and (identities := component.tasks.identities):
                content = sorted(str(identities[task]) for task in component.tasks)
            else:
                content = [
                    _tasks_digest([MixtureComponent(component.tasks)]),
                    *sorted(self.files[path] for path in self._task_files),
                ]
            digest.update(json.dumps(content).encode())
        return digest.hexdigest() if components else ""

    def _folder_digest(self, folder: str) -> str:
        """Hashes the names of the files like those that were read there. Beside splits, only a split's files count."""
        read = [Path(path).relative_to(folder) for path in self.files if path.startswith(folder + os.sep)]
        tables = [name for name in read if format_of(name) in TABLES]
        paths = files_under(Path(folder), set(map(format_of, read))) if read else ()
        names = [path.relative_to(folder) for path in paths if not self._is_ignored(str(path))]
        if tables and all(map(split_of, tables)):
            names = list(filter(split_of, names))
        return hashlib.sha256(b"\0".join(sorted(map(os.fsencode, names)))).hexdigest()

    def _is_ignored(self, path: str) -> bool:
        return matches(path, (f"*{os.sep}{pattern.lstrip(os.sep)}" for pattern in self.ignored))


def _stable_path(path: str, run: Path, shipped: Path | None) -> str:
    """Returns the path under which a file is recorded.

    Ray unpacks a job in a new place each time, so a job's files are named by the run's copy of them.
    """
    return str(rebase_paths(path, shipped, run / "code")) if shipped else path


def _version(path: str) -> tuple[int, ...]:
    try:
        status = Path(path).stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _file_digest(path: str) -> str:
    """Returns a file's SHA-256, or an empty string if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def _tasks_digest(components: Sequence[MixtureComponent]) -> str:
    digest = hashlib.sha256()
    for component in components:
        digest.update(np.sort(np.asarray(component.tasks, "<i8") + component.first).tobytes())
    return digest.hexdigest()

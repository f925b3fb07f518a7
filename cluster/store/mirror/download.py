"""Brings a run from its mirror into a folder that is empty or behind."""

import json
import logging
import shutil
import threading
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import tomli_w

from counterturn.actors.sandbox.threads import DaemonPool
from counterturn.cluster.signals import stop_if_interrupted
from counterturn.cluster.store.atomic import file_checksum, flush, remove_folder
from counterturn.cluster.store.job_code import rebase_paths
from counterturn.cluster.store.mirror.bucket import FILES_AT_ONCE, Bucket, Missing
from counterturn.cluster.store.mirror.manifest import (
    ELSEWHERE,
    EPISODES,
    EXPORTS,
    GROWING_FILES,
    Damaged,
    Manifest,
    Stored,
    history_at,
    read_catalog,
    trained_apart,
)
from counterturn.cluster.store.run_folder import DOWNLOAD, LOG_FILE, RunFolder, is_run
from counterturn.envs.core.errors import InputError, RunError, require

logger = logging.getLogger(__name__)


class Download:
    """Fetches a mirror's files beside the run's own, verifies them, and only then moves them into their places.

    It may be killed at any point. The next try keeps the large files that have arrived.
    """

    def __init__(self, bucket: Bucket, manifest: Manifest, run: RunFolder) -> None:
        self._bucket = bucket
        self._manifest = manifest
        self._run = run
        self._staged = RunFolder(run.path / DOWNLOAD)
        self._abandoned = threading.Event()

    def run(self, require_same_run: Callable[[RunFolder], None]) -> None:
        """Downloads and installs the run. It raises `InputError` before any weights come if it is the wrong one."""
        url = self._bucket.url
        logger.info(f"Downloading the run from {url}, which has step {self._manifest.step}.")
        files = list(read_catalog(self._bucket, self._manifest).files.values())
        if any(stored.name.startswith("checkpoints/") for stored in files):  # The run will export its model anew.
            files = [stored for stored in files if not stored.name.startswith(EXPORTS)]
        self._drop_unlisted({stored.name for stored in files})

        damaged = self._fetch(stored for stored in files if not _is_large(stored))
        self._require_essentials(damaged)
        self._join(stored for stored in files if stored.name in GROWING_FILES and stored not in damaged)
        self._relocate(Path(self._manifest.folder), self._staged.path)
        try:
            if self._run.has_begun():  # The two runs' ids have been compared.
                self._require_earlier_part()
            else:
                self._require_described(require_same_run)
        except InputError:
            shutil.rmtree(self._staged.path)
            raise
        self._relocate(self._staged.path, self._run.path)

        damaged += self._fetch(filter(_is_large, files))
        self._require_essentials(damaged)
        lost = set(map(_unit_of, damaged))
        self._settle({stored.name for stored in files if _unit_of(stored) not in lost}, damaged)

    def _require_earlier_part(self) -> None:
        """Refuses a folder whose last checkpoint the mirror's run did not go through, since it would be lost."""
        if step := self._run.saved_step():
            is_same = history_at(self._run, step) == history_at(self._staged, step)
            require(is_same, trained_apart(self._run, self._manifest, self._bucket.url))

    def _require_described(self, require_same_run: Callable[[RunFolder], None]) -> None:
        """Refuses a mirror whose run is not the command's, in words that name the mirror and not a folder."""
        try:
            require_same_run(self._staged)
        except InputError as error:
            message = str(error).replace(str(self._staged.path), self._bucket.url)
            raise InputError(message.replace("another --out", "another checkpoint.mirror")) from error

    def _settle(self, names: set[str], damaged: list[Stored]) -> None:
        """Installs the files that are whole, and raises `Damaged` unless they reach the mirror's step."""
        checkpoints = self._run.checkpoints
        steps = [step for step in self._staged.checkpoints.steps() if _state_of(self._run, step) in names]
        reached = self._manifest.step if self._staged.is_finished_sft() else max(steps, default=0)
        if reached < self._manifest.step:
            advice = "It has no other checkpoint to go on from."
            if reached > checkpoints.last():
                self._install(names)
            if checkpoints.last():
                advice = f"With another checkpoint.mirror, the run goes on after step {checkpoints.last()}."
            raise Damaged(f"{self._describe(damaged)} {advice}")
        if damaged:
            logger.warning(f"{self._describe(damaged)} The run does not need it, and goes on without.")
        self._install(names)

    def _require_essentials(self, damaged: list[Stored]) -> None:
        spared = (*EPISODES, "checkpoints/", LOG_FILE, "curve.png")
        if essential := [stored for stored in damaged if not stored.name.startswith(spared)]:
            raise Damaged(f"{self._describe(essential)} Put it back, or begin anew. {ELSEWHERE}")

    def _describe(self, damaged: list[Stored]) -> str:
        if not damaged:
            return f"The mirror {self._bucket.url} is damaged: it lacks the weights of step {self._manifest.step}."
        first = min(damaged, key=lambda stored: not stored.name.startswith("checkpoints/"))
        more = f", and so are {len(damaged) - 1} more" * (len(damaged) > 1)
        return f"The mirror's {first.name} ({self._bucket.url}/{first.key}) is missing or damaged{more}."

    def _drop_unlisted(self, names: set[str]) -> None:
        """Removes what an earlier try fetched and the mirror no longer has."""
        for path in sorted(self._staged.path.rglob("*"), reverse=True):
            if path.is_dir():
                with suppress(OSError):
                    path.rmdir()
            elif path.relative_to(self._staged.path).as_posix() not in names:
                path.unlink()

    def _fetch(self, files: Iterable[Stored]) -> list[Stored]:
        """Downloads files side by side, and returns those that are missing or damaged."""
        threads = DaemonPool(FILES_AT_ONCE)
        damaged = []
        try:
            for stored, future in [(stored, threads.submit(self._fetch_one, stored)) for stored in files]:
                while not future.done():
                    stop_if_interrupted()
                    with suppress(TimeoutError):
                        future.exception(timeout=0.2)
                damaged += [] if future.result() else [stored]
        except BaseException as error:
            self._abandoned.set()
            threads.shutdown(wait=isinstance(error, Exception))  # A signal does not wait for a silent store.
            raise
        threads.shutdown()
        return damaged

    def _fetch_one(self, stored: Stored) -> bool:
        self._require_wanted()
        path = self._path(stored)
        path.parent.mkdir(parents=True, exist_ok=True)
        if _is_large(stored) and _matches(path, stored):
            flush([path])
            return True
        path.unlink(missing_ok=True)
        if _is_large(stored) and _matches(self._run.path / stored.name, stored):
            return True
        with suppress(Missing):
            self._bucket.download(stored.key, path, self._require_wanted)
        if not _matches(path, stored):
            path.unlink(missing_ok=True)
            return False
        if stored.is_executable:
            path.chmod(path.stat().st_mode | 0o100)
        flush([path])
        return True

    def _require_wanted(self) -> None:
        if self._abandoned.is_set():
            raise RunError("The download was abandoned.")

    def _path(self, stored: Stored) -> Path:
        if stored.name in GROWING_FILES:
            return self._staged.path / "pieces" / stored.key.replace("/", "-")
        return self._staged.path / stored.name

    def _join(self, pieces: Iterable[Stored]) -> None:
        """Builds the growing files. Each piece takes the place of all that followed its offset."""
        for name in GROWING_FILES:
            (self._staged.path / name).write_bytes(b"")
        for piece in pieces:
            with (self._staged.path / piece.name).open("r+b") as file:
                file.seek(min(piece.offset, file.seek(0, 2)))
                file.write(self._path(piece).read_bytes())
                file.truncate()

    def _relocate(self, old: Path, new: Path) -> None:
        """Rewrites the paths into `code/` for a run whose folder has moved."""
        folder = self._staged.path
        require(is_run(folder), f"The mirror {self._bucket.url} is damaged: it has no recipe. {ELSEWHERE}")
        if not (folder / "code").exists():
            return
        recipe = tomllib.loads((folder / "recipe.toml").read_text(encoding="utf-8"))
        text = tomli_w.dumps(rebase_paths(recipe, old / "code", new / "code"))
        (folder / "recipe.toml").write_text(text, encoding="utf-8")
        if (folder / "data.json").exists():
            data = json.loads((folder / "data.json").read_bytes())
            for kind in ("files", "folders"):
                data[kind] = {
                    rebase_paths(path, old / "code", new / "code"): value for path, value in data[kind].items()
                }
            (folder / "data.json").write_text(json.dumps(data, indent=2))

    def _install(self, names: set[str]) -> None:
        """Moves the files into the run's folder, which counts as no run from the first move until the last."""
        run = self._run
        flush(self._staged.path.iterdir())
        (run.path / "run.json").unlink(missing_ok=True)
        flush([run.path])
        for step in run.checkpoints.steps():
            if _state_of(run, step) not in names:
                remove_folder(run.checkpoints.folder(step))
        tensors = run.checkpoints.path.glob("step-??????/**/*.safetensors")
        for path in [*run.episode_files(), *run.evaluation_files(), *tensors]:
            if path.relative_to(run.path).as_posix() not in names:
                path.unlink()
        moved = [name for name in sorted(names - {"run.json"}) if (self._staged.path / name).exists()]
        for name in moved:
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staged.path / name).replace(run.path / name)
        flush({run.path / folder for name in moved for folder in Path(name).parents})
        (self._staged.path / "run.json").replace(run.path / "run.json")
        flush([run.path])
        shutil.rmtree(self._staged.path)


def _is_large(stored: Stored) -> bool:
    """Returns whether a file holds weights or episodes, which say nothing about what the run is."""
    is_weights = stored.name.endswith(".safetensors") and not stored.name.startswith("code/")
    return is_weights or stored.name.startswith(EPISODES)


def _unit_of(stored: Stored) -> str:
    """Returns what is lost with an object: its whole checkpoint, or else its file."""
    return "/".join(stored.name.split("/")[:2]) if stored.name.startswith("checkpoints/") else stored.name


def _state_of(run: RunFolder, step: int) -> str:
    return (run.checkpoints.folder(step) / "state.json").relative_to(run.path).as_posix()


def _matches(path: Path, stored: Stored) -> bool:
    return path.is_file() and path.stat().st_size == stored.size and file_checksum(path) == stored.sha256

"""Stores a run's checkpoints, and decides which is the best and which are kept."""

import hashlib
import json
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from counterturn.cluster.intervals import success_of
from counterturn.cluster.store.atomic import file_checksum, new_folder, remove_folder
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.files import open_text, parse_json

FORMAT = 1
"""The format version of `state.json` and the tensors beside it. A checkpoint that names none has version 1."""


def best_step(steps: Iterable[int], lines: Iterable[Mapping[str, Any]]) -> int | None:
    """Returns the best of the evaluated `steps`, or None: by held-out success, then reward, then the latest."""

    def merit(line: Mapping[str, Any]) -> tuple[float, float, int]:
        return success_of(line, "eval_"), line.get("eval_reward", -math.inf), line["step"]

    chosen = set(steps)
    scored = (line for line in lines if line["step"] in chosen and "eval_success" in line)
    return max(map(merit, scored), default=[None])[-1]


class Checkpoints:
    """Finds, writes, verifies and removes the checkpoints in one folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pruning = threading.Lock()
        self._held: set[int] = set()
        self._overdue: set[int] = set()
        """The checkpoints that would have been removed if they were not held."""

    def steps(self) -> list[int]:
        """Returns the checkpoints' steps in order. A user's copy under a longer name is not among them."""
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.path.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def last(self) -> int:
        """Returns the step of the newest checkpoint, or 0 if there is none."""
        return max(self.steps(), default=0)

    def last_folder(self) -> Path | None:
        """Returns the folder of the newest checkpoint, if there is one."""
        return self.folder(step) if (step := self.last()) else None

    def folder(self, step: int) -> Path:
        """Returns the folder of a step's checkpoint, whether or not it exists."""
        return self.path / f"step-{step:06d}"

    def state(self, step: int) -> dict[str, Any]:
        """Returns a checkpoint's `state.json`. Raises `InputError` if a file of tensors is truncated or missing."""
        folder = self.folder(step)
        with open_text(folder / "state.json") as file:
            state: dict[str, Any] = parse_json(file.read(), str(folder / "state.json"))
        require(isinstance(state, dict) and "methods" in state, f"{folder / 'state.json'} is not a checkpoint's state.")
        require(
            state.get("format", 1) <= FORMAT,
            f"{folder} has format {state.get('format')}, and needs a newer Counterturn.",
        )
        try:  # The quarantine is the only part that a user may edit.
            TaskQuarantine.restored(state.get("poison", {}))
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"In {folder / 'state.json'}, `poison` must hold objects whose keys are tasks.") from error
        sizes = _sizes(folder)
        for name, size in state.get("files", {}).items():
            if sizes.get(name) != size:
                raise self._damaged(step, f"{name} has {sizes.get(name, 0)} bytes, and had {size}")
        return state

    def verify(self, step: int) -> None:
        """Reads a whole checkpoint, and refuses it unless its files have the checksums that were saved with them."""
        state = self.state(step)
        if state.get("checksum", checksum := _state_checksum(state)) != checksum:
            raise self._damaged(step, "state.json does not match its checksum, and only its `poison` may be edited")
        if saved := state.get("checksums"):
            found = checksums(self.folder(step))
            for name in saved | found:
                if saved.get(name) != found.get(name):
                    raise self._damaged(step, f"{name} {'does not match its checksum' if name in saved else 'is new'}")

    def _damaged(self, step: int, damage: str) -> InputError:
        earlier = [saved for saved in self.steps() if saved < step]
        advice = f"Without that folder, the run goes on after step {earlier[-1]}." if earlier else "It is the only one."
        return InputError(f"The checkpoint {self.folder(step)} is damaged: {damage}. {advice}")

    @contextmanager
    def new(self, step: int) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yields a folder for the tensors and a dictionary for `state.json`, and commits both atomically.

        The caller adds the folder's `checksums` to the dictionary.
        """
        state: dict[str, Any] = {"format": FORMAT, "step": step}
        with new_folder(self.folder(step)) as folder:
            yield folder, state
            plain = json.loads(json.dumps(state | {"files": _sizes(folder)}))
            (folder / "state.json").write_text(json.dumps(plain | {"checksum": _state_checksum(plain)}))

    def prune(self, keep: int, best: int | None) -> None:
        """Removes all checkpoints but the newest `keep` and the best. One that is held goes when it is released."""
        with self._pruning:
            self._overdue = set(self.steps()[:-keep]) - {best or 0}
            self._remove_overdue()

    @contextmanager
    def held(self, steps: Iterable[int]) -> Iterator[None]:
        """Keeps `prune` from removing these checkpoints while another thread reads them in the block."""
        with self._pruning:
            self._held = set(steps)
        try:
            yield
        finally:
            with self._pruning, suppress(FileNotFoundError):  # `sft` removes all its checkpoints when it ends.
                self._held = set()
                self._remove_overdue()

    def _remove_overdue(self) -> None:
        for step in sorted(self._overdue - self._held):
            self._overdue.remove(step)
            remove_folder(self.folder(step))


def checksums(folder: Path, known: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns the SHA-256 of each file of tensors in a checkpoint. Those that are not `known` are read in parallel."""
    sums = dict(known or {})
    names = [name for name in _sizes(folder) if name not in sums]
    with ThreadPoolExecutor() as threads:
        return sums | dict(zip(names, threads.map(file_checksum, (folder / name for name in names)), strict=True))


def _state_checksum(state: Mapping[str, Any]) -> str:
    fixed = {key: value for key, value in state.items() if key not in ("poison", "checksum")}
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()


def _sizes(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in sorted(folder.rglob("*.safetensors"))}

"""The folder that a run writes, and resumes from."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import filelock
import tomli_w

from counterturn.cluster.options import Recipe
from counterturn.cluster.recipe import parse_recipe, recipe_table
from counterturn.cluster.recipe_files import read_recipe
from counterturn.cluster.validation import flatten
from counterturn.envs.errors import InputError, require
from counterturn.envs.files import open_text, parse_json

FORMAT = 1
PACKAGES = ("counterturn", "torch", "transformers", "ray", "vllm")
MAY_CHANGE = (
    *("steps", "deadline", "checkpoint.every", "metrics.port", "metrics.host", "learner.ranks", "learner.token_budget"),
    *("rollout.replicas", "rollout.workers", "rollout.sandboxes", "rollout.max_queue_bytes"),
    *("rollout.step_deadline", "rollout.max_failed_share"),
    *("rollout.tensor_parallel", "rollout.share_gpu", "rollout.gpu_memory"),
    *("learner.activation_checkpointing", "learner.cpu_offload", "learner.compile"),
)
"""The keys that a resumed run may set otherwise."""

Line = dict[str, Any]
"""One line of `metrics.jsonl`."""


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and (path / "recipe.toml").is_file()


def _write(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _named(folder: Path, pattern: str) -> list[Path]:
    """A user's copy under a longer name is not the run's to read or remove."""
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.model, self.curve = self.path / "model", self.path / "curve.png"
        self._metrics, self._checkpoints = self.path / "metrics.jsonl", self.path / "checkpoints"

    def command(self) -> str:
        """Which command made the run."""
        with open_text(self.path / "run.json") as file:
            header = parse_json(file.read(), str(self.path / "run.json"))
        require(
            isinstance(header, dict) and isinstance(header.get("format"), int) and "command" in header,
            f"{self.path} is not a run of Counterturn: its run.json has no format version.",
        )
        require(
            header["format"] <= FORMAT, f"{self.path} has format {header['format']}, and needs a newer Counterturn."
        )
        return str(header["command"])

    def recipe(self) -> dict[str, Any]:
        self.command()
        return read_recipe(str(self.path / "recipe.toml"))

    def require_fit(self, recipe: Recipe, command: Literal["train", "sft"]) -> None:
        """Refuses a folder that holds anything but an earlier part of this same run."""
        if not is_run(self.path):
            others = not self.path.is_dir() or any(own.name != ".lock" for own in self.path.iterdir())
            require(
                not (self.path.exists() and others),
                f"{self.path} exists and is not a run's folder. Choose another --out.",
            )
            return
        made_by = self.command()
        require(made_by == command, f"{self.path} holds a run of `counterturn {made_by}`. Choose another --out.")
        require(
            self.checkpoint() or not self.model.exists(),
            f"{self.path} already holds a model, and no checkpoint to go on from. Choose another --out.",
        )
        if command == "sft" or not (self.checkpoint() or any(line["step"] for line in self.lines())):
            return
        before, now = flatten(recipe_table(parse_recipe(self.recipe()))), flatten(recipe_table(recipe))
        changed = [key for key in now | before if key not in MAY_CHANGE and before.get(key) != now.get(key)]
        require(
            not changed,
            f"{self.path} holds a run with other settings: "
            + "; ".join(f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in changed[:5])
            + ". Resume it with its own, or choose another --out.",
        )
        done = self.done()
        require(recipe.steps >= done, f"{self.path} has already trained {done} steps, more than steps={recipe.steps}.")

    @contextmanager
    def opened(self, recipe: Recipe, command: Literal["train", "sft"]) -> Iterator[None]:
        """Holds the folder for this process, and drops what was written after its last checkpoint."""
        self.require_fit(recipe, command)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"Another process is training in {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            _write(self.path / "recipe.toml", tomli_w.dumps(recipe_table(recipe)))
            _write(
                self.path / "run.json",
                json.dumps({"format": FORMAT, "command": command, "packages": _versions()}, indent=2),
            )
            done = self.done()
            _write(
                self._metrics,
                "".join(json.dumps(line) + "\n" for line in self.lines() if done and line["step"] <= done),
            )
            for path in self.episode_files():
                if self.step_of(path) > done:
                    path.unlink()
            yield
        finally:
            lock.release()

    def lines(self) -> list[Line]:
        """A last line without its line end was cut by a crash, and is left out."""
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.exists() else ""
        lines = enumerate(text.split("\n")[:-1], 1)
        return [parse_json(line, f"{self._metrics}, line {number}") for number, line in lines if line.strip()]

    def record(self, line: Line) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def episode_file(self, step: int, rank: int) -> Path:
        (self.path / "episodes").mkdir(exist_ok=True)
        return self.path / "episodes" / f"step-{step:06d}-rank-{rank:03d}.parquet"

    def episode_files(self) -> list[Path]:
        return _named(self.path / "episodes", r"step-\d+-rank-\d+\.parquet")

    @staticmethod
    def step_of(path: Path) -> int:
        """Of an episode file or a checkpoint."""
        return int(path.name.split("-")[1])

    def checkpoint(self) -> Path | None:
        return max(_named(self._checkpoints, r"step-\d+"), key=self.step_of, default=None)

    def state(self) -> dict[str, Any]:
        """What the last checkpoint holds beside tensors."""
        folder = self.checkpoint()
        state: dict[str, Any] = json.loads((folder / "state.json").read_bytes()) if folder else {"step": 0}
        return state

    def done(self) -> int:
        return int(self.state()["step"])

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """A folder to fill. Only once it is whole does it take the place of the last checkpoint."""
        previous = self.checkpoint()
        with _whole_or_nothing(self._checkpoints / f"step-{step:06d}") as folder:
            yield folder
        if previous:
            shutil.rmtree(previous)

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        with _whole_or_nothing(self.model) as folder:
            yield folder

    @contextmanager
    def new_adapter(self) -> Iterator[Path]:
        with _whole_or_nothing(self.path / "adapter") as folder:
            yield folder


@contextmanager
def _whole_or_nothing(target: Path) -> Iterator[Path]:
    partial = target.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)


def _versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found

"""Reads and writes the folder that a run records its results in, and resumes from."""

import json
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import tomli_w

from counterturn.cluster.config.loader import Table, read_recipe
from counterturn.cluster.config.validation import differences, flatten
from counterturn.cluster.store.atomic import PARTIAL, flush, locked, new_folder, sweep, write_file
from counterturn.cluster.store.checkpoints import Checkpoints, best_step
from counterturn.cluster.store.earlier_defaults import DEFAULTS, completed, earlier_values, with_values
from counterturn.cluster.store.job_code import rebase_paths
from counterturn.cluster.store.model_record import ModelRecord
from counterturn.cluster.store.observer import RunObserver
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.files import open_text, parse_json

if TYPE_CHECKING:  # A recipe loads torch, which those who only read a run do without.
    from counterturn.cluster.config.schema import Recipe

FORMAT = 1
PACKAGES = ("counterturn", "torch", "transformers", "ray", "vllm")
MAY_CHANGE = (
    *("steps", "schedule_steps", "deadline", "learner.ranks", "learner.context_parallel", "learner.token_budget"),
    *("rollout.replicas", "rollout.workers", "rollout.sandboxes", "rollout.max_queue_bytes"),
    *("rollout.step_deadline", "rollout.max_failed_share", "rollout.max_forfeited_share"),
    *("rollout.tensor_parallel", "rollout.share_gpu", "rollout.gpu_memory", "rollout.frozen_replicas"),
    *("rollout.scorers", "rollout.scorer_gpus"),
    *("learner.activation_checkpointing", "learner.cpu_offload", "learner.compile"),
    *("checkpoint.*", "cluster.*", "metrics.*", "rollout.recycle", "env.python", "env.parts.*.python"),
    *(f"env.{part}{key}" for part in ("", "parts.*.") for key in ("reward_timeout", "reward_processes")),
    *(
        f"{section}.*.{key}"
        for section in ("llm", "eval.llm")
        for key in ("url", "key", "replicas", "tensor_parallel", "concurrency", "deadline", "retries", "budget")
    ),
)
"""The recipe keys that may change when a run is resumed."""
DOWNLOAD = f"{PARTIAL}-download"
"""The folder, inside the run's, in which the files of its mirror wait until all have arrived."""
FIRST_FILES = {".lock", ".recipe.toml", "recipe.toml", ".run.json", DOWNLOAD}
"""The files that a trainer may leave if it is killed before it has written `run.json`."""
LOG_FILE = "run.log"
"""The run's log. A folder that holds nothing else counts as empty."""

MetricsRow = dict[str, Any]
"""One line of `metrics.jsonl`."""


def is_run(path: Path) -> bool:
    """Returns whether the folder holds a run."""
    return (path / "run.json").is_file() and (path / "recipe.toml").is_file()


class RunFolder:
    """Reads and writes the files of one run, and refuses to resume it with other settings or another model."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.model = self.path / "model"
        self.curve = self.path / "curve.png"
        self.log = self.path / LOG_FILE
        self.spent = self.path / "llm_tokens.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.starting_model = ModelRecord()
        self.observers: list[RunObserver] = []

    def command(self) -> str:
        """Returns the command that made the run: `train` or `sft`."""
        return str(self._header()["command"])

    def identity(self) -> str:
        """Returns the random id that tells this run from any other, or empty text if it has not been given one."""
        return str(self._header().get("id", "")) if is_run(self.path) else ""

    def _header(self) -> dict[str, Any]:
        with open_text(self.path / "run.json") as file:
            header = parse_json(file.read(), str(self.path / "run.json"))
        require(
            isinstance(header, dict) and isinstance(header.get("format"), int) and "command" in header,
            f"{self.path} is not a run of Counterturn: its run.json has no format version.",
        )
        require(
            header["format"] <= FORMAT, f"{self.path} has format {header['format']}, and needs a newer Counterturn."
        )
        return dict(header)

    def recipe(self) -> dict[str, Any]:
        """Returns the table of the recipe that the run has used."""
        version = self._header().get("defaults", 1)
        return completed(read_recipe(str(self.path / "recipe.toml")), version)

    def usable(self, table: Table) -> Table:
        """Returns a recipe's table for this run, less the template arguments that its earlier release had ignored."""
        from counterturn.cluster.store.template_keys import without_unread_arguments

        if self._header().get("defaults", 1) > 1:
            return table
        return without_unread_arguments(table, str(self.model) if self.model.exists() else None)

    def has_begun(self) -> bool:
        """Returns whether the folder holds a run with work to keep, which ties it to its settings."""
        if not is_run(self.path):
            return False
        trained = self.command() == "train" and any(line["step"] for line in self._each_line())
        return trained or self.checkpoints.last() > 0 or self.is_finished_sft()

    def is_finished_sft(self) -> bool:
        """Returns whether the folder holds an `sft` run that has written its model and removed its checkpoints."""
        return is_run(self.path) and self.command() == "sft" and self.model.exists() and not self.checkpoints.last()

    def saved_step(self) -> int:
        """Returns the last step whose weights are in the folder, or 0."""
        if self.is_finished_sft():
            return max((int(line["step"]) for line in self._each_line()), default=0)
        return self.checkpoints.last()

    def recorded_model(self) -> ModelRecord:
        """Returns the record of the starting model's files, which is empty unless the run has begun and keeps one."""
        return ModelRecord(self._header().get("model_files") if self.has_begun() else None)

    def earlier_values(self, now: dict[str, Any]) -> dict[str, Any]:
        """Returns the keys that the run has at an earlier release's default, of those that concern the recipe `now`."""
        return earlier_values(self._header().get("defaults", 1), flatten(self.recipe()), now)

    def require_fit(self, recipe: "Recipe", command: Literal["train", "sft"], shipped: Path | None = None) -> None:
        """Raises `InputError` unless the folder is new, empty, or holds an earlier part of this same run.

        `shipped` is the folder of the files that were uploaded with a cluster job.
        """
        if not is_run(self.path):
            names = {path.name for path in self.path.iterdir()} - {LOG_FILE} if self.path.is_dir() else {self.path.name}
            others = names and not (".lock" in names and names <= FIRST_FILES)
            require(
                not (self.path.exists() and others),
                f"{self.path} exists and is not a run's folder. Choose another --out.",
            )
            return
        require(
            self.command() != command or self.checkpoints.last() or not self.model.exists(),
            f"{self.path} already holds a model, and no checkpoint to go on from. Choose another --out.",
        )
        self.require_same_run(recipe, command, shipped)

    def require_same_run(self, recipe: "Recipe", command: Literal["train", "sft"], shipped: Path | None = None) -> None:
        """Raises `InputError` unless the folder's run was made by this command and, if it has begun, this recipe."""
        from counterturn.cluster.config.parse import parse_recipe, recipe_table

        made_by = self.command()
        done = self.saved_step()
        require(made_by == command, f"{self.path} holds a run of `counterturn {made_by}`. Choose another --out.")
        if not self.has_begun():
            return
        stored = with_values(self.usable(self.recipe()), self.earlier_values(flatten(recipe_table(recipe))))
        if recipe.model.path.startswith(f"{stored['model']['path']}@"):  # An earlier release stored no commit.
            stored["model"]["path"] = recipe.model.path
        for name, part in recipe.environments.items():  # Reading a recipe may run its interpreter, which may have gone.
            if part.plugin.python:
                (stored["env"].get("parts", {}).get(name, {}) if name else stored["env"])["python"] = part.plugin.python
        earlier = parse_recipe(stored)
        before = flatten(recipe_table(earlier)) | {"the order of env.parts": list(earlier.parts)}
        now = flatten(self._table(recipe, shipped)) | {"the order of env.parts": list(recipe.parts)}
        changed = differences(before, now, MAY_CHANGE)
        require(
            not changed,
            f"{self.path} holds a run with other settings: {changed}. Resume it with its own, or choose another --out.",
        )
        require(recipe.steps >= done, f"{self.path} has already trained {done} steps, more than steps={recipe.steps}.")

    @contextmanager
    def opened(self, recipe: "Recipe", command: Literal["train", "sft"], shipped: Path | None = None) -> Iterator[None]:
        """Locks the folder, stores the recipe, and drops what was written after the last checkpoint."""
        from counterturn.cluster.config.parse import recipe_table

        self.require_fit(recipe, command, shipped)
        with self.locked():
            if done := self.checkpoints.last():
                self.checkpoints.verify(done)
            defaults = self._header().get("defaults", 1) if self.has_begun() else DEFAULTS
            self.starting_model = self.recorded_model()
            if not (command == "sft" and recipe.sft.scratch) and (
                change := self.starting_model.change(recipe.model.path, recipe.model.chat_template)
            ):
                raise InputError(f"{change} Put it back, or choose another --out.")
            table = self._table(recipe, shipped)
            write_file(self.path / "recipe.toml", tomli_w.dumps(table))
            header: dict[str, Any] = {"format": FORMAT, "command": command, "packages": _versions()}
            header |= {"defaults": defaults, "model_files": self.starting_model.checksums}
            self._write_header(header)
            if shipped and table != recipe_table(recipe):
                skipped = shutil.ignore_patterns("__pycache__")
                shutil.copytree(shipped, self.path / "code", ignore=skipped, dirs_exist_ok=True)
            self.rewind()
            yield

    def locked(self) -> AbstractContextManager[None]:
        """Returns a context in which no other process may write to the folder."""
        return locked(self.path, f"Another process is training in {self.path}.")

    @contextmanager
    def reopened(self) -> Iterator[None]:
        """Locks the folder of a finished run, and gives the run an id if an earlier release wrote it."""
        with self.locked():
            self._write_header(self._header())
            yield

    def _write_header(self, header: dict[str, Any]) -> None:
        identity = self.identity() or secrets.token_hex(16)
        write_file(self.path / "run.json", json.dumps(header | {"id": identity}, indent=2))

    def rewind(self) -> int:
        """Drops the metrics and episodes written after the last checkpoint, and returns that checkpoint's step."""
        done = self.checkpoints.last()
        self._write_lines(kept := [line for line in self.lines() if done and line["step"] <= done])
        for observer in self.observers:
            observer.rewound(kept)
        for path in self.episode_files():
            if self.step_of(path) > done:
                path.unlink()
        for folder in (self.path, self.checkpoints.path):
            sweep(folder)
        return done

    def amend(self, more: MetricsRow) -> None:
        """Adds keys to the last row of `metrics.jsonl`."""
        *earlier, last = self.lines()
        self._write_lines([*earlier, last | more])
        for observer in self.observers:
            observer.recorded({"step": last["step"]} | more)

    def lines(self) -> list[MetricsRow]:
        """Returns the rows of `metrics.jsonl`."""
        return list(self._each_line())

    def _each_line(self) -> Iterator[MetricsRow]:
        """Yields the rows of `metrics.jsonl`. A last line without its newline was cut by a crash, and is left out."""
        if not self.metrics.exists():
            return
        with open_text(self.metrics) as file:
            for number, text in enumerate(file, 1):
                if text.strip() and text.endswith("\n"):
                    line = parse_json(text, where := f"{self.metrics}, line {number}")
                    has_step = isinstance(line, dict) and isinstance(line.get("step"), int)
                    require(has_step, f"{where} is not an object with a whole number as its step.")
                    yield line

    def record(self, line: MetricsRow) -> None:
        """Appends a row to `metrics.jsonl`."""
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
        for observer in self.observers:
            observer.recorded(line)

    def episode_file(self, step: int, rank: int) -> Path:
        """Returns the path to which a learner rank writes a step's episodes, and creates its folder."""
        (self.path / "episodes").mkdir(exist_ok=True)
        return self.path / "episodes" / f"step-{step:06d}-rank-{rank:03d}.parquet"

    def episode_files(self) -> list[Path]:
        """Returns the run's episode files in order. A user's copy under a longer name is not among them."""
        paths = (self.path / "episodes").glob("*")
        return sorted(path for path in paths if re.fullmatch(r"step-\d+-rank-\d+\.parquet", path.name))

    @staticmethod
    def step_of(path: Path) -> int:
        """Returns the step that an episode file belongs to."""
        return int(path.name.split("-")[1])

    def best(self, *unsaved: int) -> int | None:
        """Returns the step of the best evaluated checkpoint, or None. The `unsaved` steps count as checkpoints too."""
        return best_step([*self.checkpoints.steps(), *unsaved], self._each_line())

    @contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yields the folder and the state of a new checkpoint, and then prunes the older ones.

        They are removed only once the new one is complete, and the metrics and episodes before it are on the disk.
        """
        last = self.checkpoints.last()
        flush([self.metrics, *(path for path in self.episode_files() if self.step_of(path) > last)])
        with self.checkpoints.new(step) as new:
            yield new
        self.checkpoints.prune(keep, self.best())
        for observer in self.observers:
            observer.saved()

    def new_model(self) -> AbstractContextManager[Path]:
        """Returns a context with a folder to fill, which then atomically becomes `model/`."""
        return new_folder(self.model)

    def new_adapter(self) -> AbstractContextManager[Path]:
        """Returns a context with a folder to fill, which then atomically becomes `adapter/`."""
        return new_folder(self.path / "adapter")

    def _table(self, recipe: "Recipe", shipped: Path | None) -> Table:
        """Returns the recipe's table to store, with the paths of a job's uploaded files moved into `code/`."""
        from counterturn.cluster.config.parse import recipe_table

        table: Table = (
            rebase_paths(recipe_table(recipe), shipped, self.path / "code") if shipped else recipe_table(recipe)
        )
        return table

    def _write_lines(self, lines: Iterable[MetricsRow]) -> None:
        write_file(self.metrics, "".join(json.dumps(line) + "\n" for line in lines))


def _versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found

"""Reads and writes the folder that a run records its results in, and resumes from."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from counterturn.cluster.config.loader import Table, read_recipe
from counterturn.cluster.config.validation import flatten
from counterturn.cluster.store.atomic import PARTIAL, flush, locked, new_folder, sweep, write_file
from counterturn.cluster.store.checkpoints import Checkpoints, best_step
from counterturn.cluster.store.earlier_defaults import completed, earlier_values
from counterturn.cluster.store.model_record import ModelRecord
from counterturn.cluster.store.observer import RunObserver
from counterturn.envs.core.errors import require
from counterturn.envs.data.files import open_text, parse_json

FORMAT = 1
DOWNLOAD = f"{PARTIAL}-download"
"""The folder, inside the run's, in which the files of its mirror wait until all have arrived."""
LOG_FILE = "run.log"
"""The run's log. A folder that holds nothing else counts as empty."""

MetricsRow = dict[str, Any]
"""One line of `metrics.jsonl`."""


def is_run(path: Path) -> bool:
    """Returns whether the folder holds a run."""
    return (path / "run.json").is_file() and (path / "recipe.toml").is_file()


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.model = self.path / "model"
        self.curve = self.path / "curve.png"
        self.log = self.path / LOG_FILE
        self.spent = self.path / "llm_tokens.json"
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "evaluations"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.starting_model = ModelRecord()
        self.teacher = ModelRecord()
        self.observers: list[RunObserver] = []

    def command(self) -> str:
        """Returns the command that made the run: `train`, `sft` or `eval`."""
        return str(self.header()["command"])

    def identity(self) -> str:
        """Returns the random id that tells this run from any other, or empty text if it has not been given one."""
        return str(self.header().get("id", "")) if is_run(self.path) else ""

    def header(self) -> dict[str, Any]:
        """Returns `run.json`, and refuses one of a newer format."""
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
        version = self.header().get("defaults", 1)
        return completed(read_recipe(str(self.path / "recipe.toml")), version)

    def usable(self, table: Table) -> Table:
        """Returns a recipe's table for this run, less the template arguments that its earlier release had ignored."""
        from counterturn.cluster.store.template_keys import without_unread_arguments

        if self.header().get("defaults", 1) > 1:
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

    def recorded_model(self, key: str = "model_files") -> ModelRecord:
        """Returns the record of a model's files in `run.json`. It is empty unless the run has begun and keeps one."""
        return ModelRecord(self.header().get(key) if self.has_begun() else None)

    def earlier_values(self, now: dict[str, Any]) -> dict[str, Any]:
        """Returns the keys that the run has at an earlier release's default, of those that concern the recipe `now`."""
        return earlier_values(self.header().get("defaults", 1), flatten(self.recipe()), now)

    def locked(self) -> AbstractContextManager[None]:
        """Returns a context in which no other process may write to the folder."""
        return locked(self.path, f"Another process is training in {self.path}.")

    @contextmanager
    def reopened(self) -> Iterator[None]:
        """Locks the folder of a finished run, and gives the run an id if an earlier release wrote it."""
        with self.locked():
            self.write_header(self.header())
            yield

    def write_header(self, header: dict[str, Any]) -> None:
        """Writes `run.json` with the run's id, which is made if the run has none."""
        identity = self.identity() or secrets.token_hex(16)
        write_file(self.path / "run.json", json.dumps(header | {"id": identity}, indent=2, sort_keys=True))

    def rewind(self) -> int:
        """Drops the metrics and episodes written after the last checkpoint, and returns that checkpoint's step."""
        done = self.checkpoints.last()
        self._write_lines(kept := [line for line in self.lines() if done and line["step"] <= done])
        for observer in self.observers:
            observer.rewound(kept)
        for path in self.episode_files():
            if self.step_of(path) > done:
                path.unlink()
        evaluated = {line["step"] for line in kept if "eval_episodes" in line}
        for path in self.evaluation_files():
            if self.step_of(path) not in evaluated:
                path.unlink()
        for partial in self.evaluations.glob(".step-*"):
            partial.unlink()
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

    def evaluation_file(self, step: int) -> Path:
        """Returns the path of the held-out episodes that were played after a step, whether or not it exists."""
        return self.evaluations / f"step-{step:06d}.parquet"

    def evaluation_files(self) -> list[Path]:
        """Returns the files of the run's evaluations in order. A user's copy under a longer name is not among them."""
        paths = (path for path in self.evaluations.glob("*") if re.fullmatch(r"step-\d{6,}\.parquet", path.name))
        return sorted(paths, key=self.step_of)

    def image(self, name: str) -> Path | None:
        """Returns the file of an image that a training or a held-out episode shows, if the folder has it."""
        paths = (folder / "images" / name for folder in (self.path / "episodes", self.evaluations))
        return next(filter(Path.is_file, paths), None)

    @staticmethod
    def step_of(path: Path) -> int:
        """Returns the step that a file of training or held-out episodes belongs to."""
        return int(path.stem.split("-")[1])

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
        # A resume may have played the evaluation of `last` again.
        flush(path for path in self.evaluation_files() if self.step_of(path) >= last)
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

    def _write_lines(self, lines: Iterable[MetricsRow]) -> None:
        write_file(self.metrics, "".join(json.dumps(line) + "\n" for line in lines))

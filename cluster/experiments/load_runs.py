"""Reads what a comparison needs from a run: its settings, and one metric against steps, episodes and tokens."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from counterturn.cluster.config.validation import flatten, matches
from counterturn.cluster.intervals import success_of
from counterturn.cluster.store.run_folder import MetricsRow, RunFolder, is_run
from counterturn.envs.core.errors import require
from counterturn.envs.data.files import read_json

COSTS = {"episodes": ("episodes",), "tokens": ("sampled_tokens", "branch_tokens")}
AXES = ("steps", *COSTS)
DATA_KEYS = ("env.*", "eval.data", "eval.split")

Values = NDArray[np.float64]


@dataclass(frozen=True)
class RunHistory:
    """One run's values of one metric, with the steps, episodes and tokens that it had spent at each."""

    folder: Path
    seed: int
    spent: dict[str, Values]
    """For each of `AXES`, the running total at each of `values`."""
    values: Values
    resolution: float
    """How much one episode changes a success rate. It is 0 for other metrics."""
    finished: bool
    remarks: list[str]
    """Problems with the run, each worded to follow its folder's name in a note."""
    held_out: str = ""
    """A digest of its held-out tasks. A run of an earlier release has none."""
    data_settings: str = ""
    """The keys that choose its held-out tasks, with their values."""

    def at(self, axis: str, points: Values) -> Values:
        """Returns the metric at the given points of an axis, by linear interpolation."""
        return np.interp(points, self.spent[axis], self.values)


def runs_in(path: Path) -> list[Path]:
    """Returns the path if it is a run's folder, and otherwise the runs directly in it, such as a sweep's."""
    return [path] if is_run(path) else sorted(filter(is_run, path.glob("*/")))


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Returns each run folder once, and refuses a path that neither is a run nor holds one."""
    found: dict[Path, Path] = {}
    for path in paths:
        runs = runs_in(path)
        require(runs, f"{path} is not a run's folder, and holds none directly.")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def read_settings(folder: Path) -> dict[str, Any]:
    """Returns a run's recipe by dotted keys, with paths inside the run's folder made relative.

    A job keeps a copy of its code in its run's folder, and that path must not put the run in a separate group.
    """
    run = RunFolder(folder)
    require(is_run(folder), f"{folder} is not a run's folder.")
    settings = {
        key: value.replace(f"{run.path.resolve()}/", "") if isinstance(value, str) else value
        for key, value in flatten(run.recipe()).items()
    }
    for key in ("seed", "steps"):
        require(isinstance(settings.get(key, 0), int), f"{key} in {folder / 'recipe.toml'} is not a whole number.")
    return {"seed": 0} | settings


def read_lines(folder: Path) -> list[MetricsRow]:
    """Returns the lines of a run's `metrics.jsonl`, and raises `InputError` unless their steps increase."""
    lines = RunFolder(folder).lines()
    rising = all(one["step"] < other["step"] for one, other in pairwise(lines))
    require(rising, f"Each line of {folder / 'metrics.jsonl'} must have a step above the last one's.")
    return lines


def read_history(folder: Path, metric: str) -> RunHistory:
    """Reads a run's history of one metric, and remarks on an unfinished run or on failed episodes."""
    settings = read_settings(folder)
    lines = read_lines(folder)
    measured = np.array([_is_number(line.get(metric)) for line in lines], bool)
    kept = [line for line, has_value in zip(lines, measured, strict=True) if has_value]
    spent = {"steps": np.array([line["step"] for line in kept], float)}
    for axis, keys in COSTS.items():
        costs = [sum(line[key] for key in keys if _is_number(line.get(key))) for line in lines]
        spent[axis] = np.cumsum(costs, dtype=float)[measured]

    done = lines[-1]["step"] if lines else 0
    prefix = "eval_" * metric.startswith("eval_")
    planned = int(settings.get("steps") or done)
    last = kept[-1] if kept else {}
    remarks = [f"is unfinished, at step {done} of {planned}"] * (done < planned)
    played, failed = (last.get(prefix + key) for key in ("episodes", "failed_episodes"))
    played, failed = (count if _is_number(count) else 0 for count in (played, failed))
    if failed and played and metric.endswith("success"):
        remarks.append(f"has {failed} of {played} episodes that failed, and count as no success, in its last {metric}")
    elif failed and (scored := played - failed):
        remarks.append(f"has its last {metric} from {scored} of {played} episodes, as the others failed")
    return RunHistory(
        folder=folder,
        seed=settings["seed"],
        spent=spent,
        values=np.array(
            [success_of(line, prefix) if metric == f"{prefix}success" else line[metric] for line in kept], float
        ),
        resolution=1 / played if played and metric.endswith("success") else 0,
        finished=done >= planned,
        remarks=remarks,
        held_out=held_out_digest(folder),
        data_settings=data_settings(settings),
    )


def data_settings(settings: Mapping[str, Any]) -> str:
    """Returns the keys that choose a run's held-out tasks, with their values, as text."""
    return repr(sorted((key, value) for key, value in settings.items() if matches(key, DATA_KEYS)))


def held_out_digest(folder: Path) -> str:
    """Returns the digest of a run's held-out tasks, or empty text if it recorded none."""
    record = read_json(path) if (path := folder / "data.json").exists() else {}
    return str(record.get("held_out", "")) if isinstance(record, dict) else ""


def _is_number(value: Any) -> TypeGuard[float]:
    """Returns whether a value is a finite number."""
    return isinstance(value, int | float) and abs(value) < math.inf

"""What a comparison reads of a run: its settings, and one metric against what had been spent."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from counterturn.cluster.config.validation import flatten, matches
from counterturn.cluster.experiments.stats import Values
from counterturn.cluster.intervals import success_of
from counterturn.cluster.store.run_folder import MetricsRow, RunFolder, is_run
from counterturn.envs.core.errors import require
from counterturn.envs.data.files import read_json

COSTS = {"episodes": ("episodes",), "tokens": ("sampled_tokens", "branch_tokens")}
AXES = ("steps", *COSTS)
DATA_KEYS = ("env.*", "eval.data", "eval.split")


@dataclass(frozen=True)
class RunHistory:
    folder: Path
    seed: int
    spent: dict[str, Values]
    """By each of `AXES`: the sum so far, at each value."""
    values: Values
    grain: float
    """For a share of successes, what one episode changes."""
    finished: bool
    remarks: list[str]
    held_out: str = ""
    """A digest of its held-out tasks. A run of an earlier release has none."""
    data_settings: str = ""
    """The keys that choose its held-out tasks, with their values."""

    def at(self, axis: str, points: Values) -> Values:
        """On the straight line between the two nearest values."""
        return np.interp(points, self.spent[axis], self.values)


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for them."""
    found: dict[Path, Path] = {}
    for path in paths:
        runs = [path] if is_run(path) else sorted(filter(is_run, path.glob("*/")))
        require(runs, f"{path} is not a run's folder, and holds none directly.")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def read_settings(folder: Path) -> dict[str, Any]:
    """The recipe by dotted keys. A job keeps its code in its run, which must not set it apart from the others."""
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
    lines = RunFolder(folder).lines()
    rising = all(one["step"] < other["step"] for one, other in pairwise(lines))
    require(rising, f"Each line of {folder / 'metrics.jsonl'} must have a step above the last one's.")
    return lines


def read_trace(folder: Path, metric: str) -> RunHistory:
    settings, lines = read_settings(folder), read_lines(folder)
    measured = np.array([_is_number(line.get(metric)) for line in lines], bool)
    kept = [line for line, own in zip(lines, measured, strict=True) if own]
    spent = {"steps": np.array([line["step"] for line in kept], float)}
    for axis, keys in COSTS.items():
        costs = [sum(line[key] for key in keys if _is_number(line.get(key))) for line in lines]
        spent[axis] = np.cumsum(costs, dtype=float)[measured]

    done, prefix = lines[-1]["step"] if lines else 0, "eval_" * metric.startswith("eval_")
    planned, last = int(settings.get("steps") or done), kept[-1] if kept else {}
    remarks = [f"is unfinished, at step {done} of {planned}"] * (done < planned)
    played, failed = (last.get(prefix + key) for key in ("episodes", "failed_episodes"))
    played, failed = (own if _is_number(own) else 0 for own in (played, failed))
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
        grain=1 / played if played and metric.endswith("success") else 0,
        finished=done >= planned,
        remarks=remarks,
        held_out=_held_out(folder),
        data_settings=repr(sorted(own for own in settings.items() if matches(own[0], DATA_KEYS))),
    )


def _held_out(folder: Path) -> str:
    record = read_json(path) if (path := folder / "data.json").exists() else {}
    return str(record.get("held_out", "")) if isinstance(record, dict) else ""


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < math.inf

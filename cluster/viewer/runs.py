"""Summarises several runs for one page, from their recipes and metrics alone."""

import functools
import hashlib
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from counterturn.cluster.experiments.grouping import Groups, group_runs, settings_in, short_names
from counterturn.cluster.experiments.load_runs import data_settings, held_out_digest, read_lines, read_settings, runs_in
from counterturn.cluster.experiments.paths import short_setting, short_settings, tails
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.curves import MOST_POINTS
from counterturn.cluster.viewer.groups import Shown
from counterturn.cluster.viewer.held_out import evaluations
from counterturn.cluster.viewer.overview import stamp
from counterturn.envs.core.errors import InputError, require


@dataclass(frozen=True)
class _Reading:
    """What was read from one run while it had this stamp."""

    stamp: str
    about: Shown
    curves: dict[str, np.ndarray]
    """Each metric's points, as [points, 2] of step and value."""


class Runs:
    """The runs in some folders, which may gain more. It reads a run again only when that run has changed.

    A run's key is a digest of its path, so an address stays right when runs are added.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = list(paths)
        self._readings: dict[str, _Reading] = {}
        self._reading = threading.Lock()

    def folders(self) -> dict[str, RunFolder]:
        """Returns the runs that are there now, by their keys."""
        return {_key(folder): RunFolder(folder) for path in self._paths for folder in runs_in(path)}

    def folder(self, key: str) -> RunFolder:
        """Returns the run with this key."""
        folders = self.folders()
        require(key in folders, "That run is not among those that the viewer was given.")
        return folders[key]

    def stamp(self) -> str:
        """Returns a string that changes when a run changes, comes or goes."""
        return _digest(repr([(key, stamp(run)) for key, run in self.folders().items()]))

    def overview(self) -> Shown:
        """Returns the runs, their groups and the names of their metrics. A run that cannot be read is a fault."""
        marked = self.stamp()
        folders = self.folders()
        readings, faults = self._read(folders)
        paths = {key: run.path.resolve() for key, run in folders.items()}
        names = tails(map(str, paths.values()))
        runs = {key: own.about | {"key": key, "name": names[str(paths[key])]} for key, own in readings.items()}
        trained = [folders[key].path for key, run in runs.items() if run["command"] == "train"]
        groups = _grouped(tuple((path, (path / "recipe.toml").stat().st_mtime_ns) for path in trained))
        lines = _lines(groups, runs)
        strata = short_names(line["stratum"] for line in lines)
        parents = {path.parent for path in paths.values()}
        return {
            "stamp": marked,
            "name": parents.pop().name if len(parents) == 1 else "runs",
            "command": "runs",
            "live": any(run["live"] for run in runs.values()),
            "runs": list(runs.values()),
            "groups": lines,
            "strata": list(strata.items()),
            "metrics": list(dict.fromkeys(name for reading in readings.values() for name in reading.curves)),
            "faults": faults,
        }

    def metric(self, name: str, most: int = MOST_POINTS) -> list[tuple[str, list[list[float]]]]:
        """Returns each run's key with its points of a metric.

        Beyond `most` steps, every run keeps the same evenly spread ones and its own ends, so that means stay exact.
        """
        readings, _ = self._read(self.folders())
        curves = {key: reading.curves[name] for key, reading in readings.items() if name in reading.curves}
        steps = np.unique(np.concatenate([[], *(points[:, 0] for points in curves.values())]))
        ends = [step for points in curves.values() for step in points[[0, -1], 0]]
        chosen = np.concatenate([steps[:: max(1, math.ceil(len(steps) / most))], ends])
        return [(key, points[np.isin(points[:, 0], chosen)].tolist()) for key, points in curves.items()]

    def _read(self, folders: dict[str, RunFolder]) -> tuple[dict[str, _Reading], list[str]]:
        readings = {}
        faults = []
        with self._reading:
            for key, run in folders.items():
                known = self._readings.get(key)
                try:
                    readings[key] = known if known and known.stamp == stamp(run) else _reading(run)
                except InputError as error:
                    faults.append(str(error))
            self._readings = readings
        return readings, faults


def _lines(groups: Groups, runs: dict[str, Shown]) -> list[Shown]:
    """Returns the lines that a chart may have: each group's runs in each stratum, and each other folder by itself.

    An evaluation is in the strata that have its settings, or else its environment, or else in one of its own.
    """
    labels = _short_labels(groups)
    strata = _short_labels(stratum for own in groups.values() for stratum in own)
    names = short_names(labels.values())
    environments = ", ".join(dict.fromkeys(run["env"] for run in runs.values() if run["command"] == "train"))
    lines: list[Shown] = [
        {"name": names[labels[label]], "settings": labels[label], "stratum": strata[stratum] or environments}
        | {"runs": list(map(_key, members))}
        for label, own in groups.items()
        for stratum, members in own.items()
    ]
    placed = [(line["stratum"], runs[key]) for line in lines for key in line["runs"]]
    for run in runs.values():
        if run["command"] != "train":
            alike = ([at for at, other in placed if other[kind] == run[kind]] for kind in ("data_settings", "env"))
            line = {"name": run["name"], "settings": run["player"] or run["command"], "runs": [run["key"]]}
            lines += [line | {"stratum": at} for at in dict.fromkeys(next(filter(None, alike), [run["env"]]))]
    return lines


def _short_labels(labels: Iterable[str]) -> dict[str, str]:
    """Returns the labels of groups or strata with their paths cut short, and still distinct."""
    settings = {label: settings_in(label) for label in labels}
    short = short_settings(value for own in settings.values() for value in own.values())
    return {
        label: " ".join(f"{key}={short[value]}" for key, value in own.items()) or label
        for label, own in settings.items()
    }


def _reading(run: RunFolder) -> _Reading:
    marked = stamp(run)  # Taken first, so that a step that arrives during the reading is read next time.
    settings = read_settings(run.path)
    lines = read_lines(run.path)
    points = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                points[name].append((line["step"], value))
    about = {
        "command": run.command(),
        "player": short_setting(str(run.header().get("player", ""))),
        "seed": str(settings["seed"]),
        "step": lines[-1]["step"] if lines else 0,
        "steps": settings.get("steps", 0),
        "live": ControlFiles(run.path).is_held(),
        "env": short_setting(str(settings.get("env.name", ""))),
        "data_settings": _digest(data_settings(settings)),
        "data": held_out_digest(run.path),
        "evaluations": evaluations(run, lines),
    }
    return _Reading(marked, about, {name: np.array(curve, float) for name, curve in points.items()})


@functools.lru_cache(maxsize=1)
def _grouped(recipes: tuple[tuple[Path, int], ...]) -> Groups:
    """Groups runs, which are given with the times of their recipes so that a new step does not group them anew."""
    return group_runs([folder for folder, _ in recipes])


def _key(folder: Path) -> str:
    return _digest(str(folder.resolve()))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]

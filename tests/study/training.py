"""Tunes each arm's learning rate on the tuning seeds, and trains it on the others."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from study.settings import ARMS, BASELINE, SEEDS, TASKS, TUNING_SEEDS
from support.commands import here, metrics


@dataclass(frozen=True)
class Trained:
    """An arm's reported runs, and what its tuning found."""

    runs: list[Path]
    areas: dict[float, float]
    """The mean success of the tuning runs, by learning rate."""
    seconds: float
    """The processor time of a run at the best rate, without evaluations."""

    @property
    def rate(self):
        """Returns the best learning rate."""
        return max(self.areas, key=self.areas.get)


def train(recipe, keys, out):
    """Trains a run unless it is finished, and returns its processor time. One that was stopped begins again."""
    if not (spent := out / "processor_seconds").exists():
        shutil.rmtree(out, ignore_errors=True)
        began = time.process_time()
        here("train", recipe, *keys, "--out", out, "--debug", "--json").json()
        spent.write_text(str(time.process_time() - began))
    return float(spent.read_text())


def train_arm(folder, name, arm):
    """Tunes an arm's learning rate, and trains it at the best one on the reported seeds."""
    task = TASKS[name]
    keys = [*task.common(folder), *ARMS[arm]]
    areas, seconds = {}, {}
    seeds = TUNING_SEEDS + task.baseline_seeds * (arm == BASELINE)
    for rate in sorted(task.rates + task.baseline_rates * (arm == BASELINE)):
        # No run sees a task twice, so the training episodes measure success as an evaluation would.
        runs = {seed: folder / "tuning" / name / arm / f"lr={rate},seed={seed}" for seed in seeds}
        tuning = [*keys, f"learner.lr={rate}", "eval.every=0"]
        spent = {seed: train(task.recipe, [*tuning, f"seed={seed}"], out) for seed, out in runs.items()}
        seconds[rate] = fmean(spent[seed] for seed in TUNING_SEEDS)
        areas[rate] = fmean(line["success"] for out in runs.values() for line in metrics(out))
    best = max(areas, key=areas.get)
    runs = {seed: folder / name / arm / f"lr={best},seed={seed}" for seed in SEEDS}
    for seed, out in runs.items():
        train(task.recipe, [*keys, f"learner.lr={best}", f"seed={seed}"], out)
    return Trained(list(runs.values()), areas, seconds[best])

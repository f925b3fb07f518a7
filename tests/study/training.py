"""Tunes each arm's learning rate on one seed, and trains it on the others."""

from pathlib import Path
from statistics import fmean

from study.settings import ARMS, SEEDS, SETTINGS, TUNING_SEED
from support.commands import here, metrics


def sweep(recipe, keys, over, out):
    """Runs a sweep and returns its run folders, in order."""
    result = here("sweep", recipe, *keys, "--over", over, "--out", out, "--debug", "--json").json()
    return [Path(run["folder"]) for run in result["runs"]]


def over_seeds(recipe, keys, out):
    """Trains a recipe with each of the reported seeds, and returns the run folders."""
    return sweep(recipe, keys, f"seed={','.join(map(str, SEEDS))}", out)


def _late_success(run):
    """Returns the mean held-out success over the run's second half, which is steadier than the last value."""
    curve = [line["eval_success"] for line in metrics(run) if "eval_success" in line]
    return fmean(curve[-(len(curve) // 2) :])


def tuned_rate(folder, name, arm):
    """Trains an arm at each learning rate on the tuning seed, and returns the best rate."""
    setting = SETTINGS[name]
    keys = [*setting.common(folder / "starts"), *ARMS[arm], f"seed={TUNING_SEED}"]
    over = f"learner.lr={','.join(map(str, setting.rates))}"
    runs = sweep(setting.recipe, keys, over, folder / "tuning" / name / arm)
    return max(zip(map(_late_success, runs), setting.rates, strict=True))[1]


def train_arm(folder, name, arm):
    """Tunes an arm's learning rate, trains it on the reported seeds, and returns the rate and the runs."""
    setting, rate = SETTINGS[name], tuned_rate(folder, name, arm)
    keys = [*setting.common(folder / "starts"), *ARMS[arm], f"learner.lr={rate}"]
    return {"rate": rate, "runs": over_seeds(setting.recipe, keys, folder / name / arm)}

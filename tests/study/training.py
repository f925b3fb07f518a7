"""Tunes each arm's learning rate on one seed, and trains it on the others."""

from pathlib import Path
from statistics import fmean

from study.settings import ARMS, SEEDS, SETTINGS, TUNING_SEED
from support.commands import here, metrics


def sweep(recipe, keys, over, out):
    """The folders of its runs, in order."""
    result = here("sweep", recipe, *keys, "--over", over, "--out", out, "--debug", "--json").json()
    return [Path(run["folder"]) for run in result["runs"]]


def over_seeds(recipe, keys, out):
    return sweep(recipe, keys, f"seed={','.join(map(str, SEEDS))}", out)


def _late_success(run):
    """Over the second half of the run, which is steadier than its end alone."""
    curve = [line["eval_success"] for line in metrics(run) if "eval_success" in line]
    return fmean(curve[-(len(curve) // 2) :])


def tuned_rate(folder, name, arm):
    setting = SETTINGS[name]
    keys = [*setting.common(folder / "starts"), *ARMS[arm], f"seed={TUNING_SEED}"]
    over = f"learner.lr={','.join(map(str, setting.rates))}"
    runs = sweep(setting.recipe, keys, over, folder / "tuning" / name / arm)
    return max(zip(map(_late_success, runs), setting.rates, strict=True))[1]


def train_arm(folder, name, arm):
    setting, rate = SETTINGS[name], tuned_rate(folder, name, arm)
    keys = [*setting.common(folder / "starts"), *ARMS[arm], f"learner.lr={rate}"]
    return {"rate": rate, "runs": over_seeds(setting.recipe, keys, folder / name / arm)}

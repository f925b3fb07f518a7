"""Tries the recommended credit on two short tasks that it was not tuned on, at their recipes' own learning rates."""

from study.settings import ARMS, BASELINE, RECOMMENDED
from study.training import train
from support.commands import here


def _runs(recipe, keys, arms, seeds, folder):
    runs = {arm: [folder / arm / f"seed={seed}" for seed in seeds] for arm in arms}
    for arm, folders in runs.items():
        for seed, out in zip(seeds, folders, strict=True):
            train(recipe, [*keys, *arms[arm], f"seed={seed}"], out)
    return runs


def pretrained(folder, table):
    """Returns each arm's runs with the model of `make pretrained`, from one warm start. `table` is UCI Adult."""
    data, start = f"env.data={table}", folder / "sft" / "model"
    if not start.exists():
        here("sft", "interview-sft", data, "--out", start.parent, "--json").json()
    arms = {arm: ARMS[arm] for arm in (BASELINE, RECOMMENDED)}
    return _runs("interview", [data, f"model.path={start}"], arms, (0, 1), folder)


def demo(folder):
    """Returns the demo's runs with InfoPO, and with the recommended credit."""
    arms = {"infopo": ["credit.method=infopo"], RECOMMENDED: ARMS[RECOMMENDED]}
    return _runs("demo", ["eval.every=24", "checkpoint.every=0"], arms, (0, 1, 2), folder)

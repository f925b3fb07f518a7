"""Implements `counterturn status` and `counterturn scale`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import InputError, require, suggest

POOLS = ("replicas", "workers", "sandboxes")
LARGEST_POOL = 4096
RECENT_STEPS = 5
IDLE_SHARE = 0.1
"""In asynchronous training, rollouts are the bottleneck once the learner waits for this share of its time."""


def step_timing(lines: Sequence[Mapping[str, Any]], overlapping: bool) -> dict[str, Any]:
    """Returns the staleness (`lag`), the mean seconds of each stage in the last steps, and the bottleneck.

    `overlapping` says whether rollouts run while the learner trains.
    """
    recent = [line for line in lines if "wait_seconds" in line][-RECENT_STEPS:]
    if not recent:
        return {"lag": None, "bottleneck": None, "seconds": {}}

    def mean(*keys: str) -> float:
        return fmean(sum(line.get(f"{key}_seconds") or 0 for key in keys) for line in recent)

    seconds = {"wait": mean("wait"), "learner": mean("learner"), "sync": mean("sync", "check")}
    slowest = max(seconds, key=seconds.__getitem__)
    if slowest == "wait" or (overlapping and seconds["wait"] > IDLE_SHARE * sum(seconds.values())):
        slowest = max(POOLS, key=lambda pool: mean(f"turn_{pool}"))
        if slowest == "sandboxes" and mean("turn_llm") > mean("turn_sandboxes") / 2:
            slowest = "llm"
    return {"lag": recent[-1]["lag"], "bottleneck": slowest, "seconds": seconds}


def status(path: Path) -> dict[str, Any]:
    """Returns a run's status: from its trainer if it is running, and otherwise from its files."""
    if live := ControlFiles(path).read("status"):
        return live
    run = RunFolder(path)
    require(run.command() != "eval", f"{path} holds a finished evaluation, and no run. `counterturn view` opens it.")
    recipe = run.recipe()
    lines = run.lines()
    last = run.checkpoints.last()
    try:
        state, damage = run.checkpoints.state(last) if last else {}, None
    except InputError as error:
        state, damage = {}, str(error)
    step = lines[-1]["step"] if lines else 0
    finished = step == recipe["steps"] and run.model.exists()
    return {
        "name": path.name,
        "folder": str(path),
        "state": "finished" if finished else "stopped",
        "step": step,
        "steps": recipe["steps"],
        **step_timing(lines, recipe["rollout"]["max_lag"] > 0),
        "pools": {},
        "checkpoint": last or None,
        "best_checkpoint": run.best(),
        "damage": damage,
        "set_aside": state.get("poison", {}).get("set_aside", {}),
    }


def parse_sizes(arguments: Sequence[str]) -> dict[str, int]:
    """Parses the `POOL=N` arguments of `scale` into sizes by pool. A pool may be named by its recipe key."""
    sizes = {}
    for argument in arguments:
        key, _, size = argument.partition("=")
        pool = key.strip().removeprefix("rollout.").removesuffix(".replicas").removesuffix("_replicas")
        require(
            pool not in ("ranks", "learner", "learner.ranks"),
            "The learner is not resized while it runs. Stop the run with SIGTERM, and resume it with learner.ranks=N.",
        )
        require(
            pool in (*POOLS, "frozen", "scorers") or pool.startswith(("llm.", "eval.llm.")),
            f"There is no pool {pool!r}. {suggest(pool, POOLS)}",
        )
        require(
            size.strip().isdecimal() and len(size) < 9 and 1 <= int(size) <= LARGEST_POOL,
            f"{argument!r} is not of the form {pool}=N, with N from 1 to {LARGEST_POOL}.",
        )
        sizes[pool] = int(size)
    return sizes


def scale(path: Path, arguments: Sequence[str]) -> dict[str, Any]:
    """Asks a running trainer to resize its pools, and returns the new size of every pool."""
    return ControlFiles(path).ask({"scale": list(arguments)})

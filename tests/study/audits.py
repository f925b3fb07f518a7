"""Audits each task's warm start with its arms."""

import json

from study.settings import ARMS, NOT_AUDITED, TASKS, TUNING_SEEDS
from support.commands import here

GROUPS, FORKS = 64, 1
"""The true gradient is a mean over groups, so many groups serve it better than many forks."""


def _name(arm):
    return ARMS[arm][0].partition("=")[2]


def audit(folder, name):
    """Returns the audit's row for each of a task's arms and controls, and caches the result in `folder`."""
    task, out = TASKS[name], folder / "audits" / name
    if (kept := out.with_suffix(".json")).exists():
        return json.loads(kept.read_text())
    waiting = [arm for arm in task.arms + task.screened if arm not in NOT_AUDITED]
    rows = dict.fromkeys(waiting)
    while waiting:
        arms = {_name(arm): arm for arm in reversed(waiting)}  # One command has one set of keys for each method.
        keys = [key for arm in arms.values() for key in ARMS[arm][1:] if key.startswith("credit.")]
        flags = ["--methods", ",".join(arms), "--groups", GROUPS, "--forks", FORKS, "--out", out, "--debug", "--json"]
        result = here("audit", task.recipe, *task.common(folder), *keys, f"seed={TUNING_SEEDS[0]}", *flags).json()
        rows |= {arms.get(method, method): row for method, row in result["methods"].items()}
        waiting = [arm for arm in waiting if arm not in arms.values()]
    rows["true worth"] = {"gradient": result["gradient_ceiling"]}
    kept.write_text(json.dumps(rows))
    return rows

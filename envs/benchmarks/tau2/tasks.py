"""Reads a domain's tasks and their splits from the upstream data folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import require
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.files import read_json


@dataclass(frozen=True)
class Tasks:
    """Holds a domain's tasks, and the task numbers of each split."""

    records: list[str]
    """Each task is kept as JSON text, which is small and which no episode can change."""
    splits: dict[str, list[int]]
    judged: bool
    """It is true if any task's reward needs the judge."""


def assertions(task: dict[str, Any]) -> list[str]:
    """Returns the natural-language assertions that count towards the reward. Many tasks list some that do not."""
    criteria = task.get("evaluation_criteria") or {}
    return list(criteria.get("nl_assertions") or []) if "NL_ASSERTION" in (criteria.get("reward_basis") or []) else []


@shared
def read_tasks(path: Path) -> Tasks:
    """Reads a task file with its official splits, or holds out a fifth of the tasks if it has none.

    If the split file has a `base` set, only tasks in `base`, `train` or `test` are kept: telecom's file also holds
    thousands that are in no split.
    """
    tasks = read_json(path)
    require(
        isinstance(tasks, list) and tasks and all(isinstance(task, dict) and "id" in task for task in tasks),
        f'{path} must hold a JSON list of tasks, each with an "id".',
    )
    split_file = path.with_name(f"split_{path.name}")
    named = read_json(split_file) if split_file.exists() else {}
    require(
        isinstance(named, dict) and all(isinstance(ids, list) for ids in named.values()),
        f"{split_file} must hold a JSON object of lists of task ids.",
    )
    if "base" in named:
        kept = [task_id for split in ("base", "train", "test") for task_id in named.get(split, [])]
        tasks = [task for task in tasks if task["id"] in kept]
    ids = [task["id"] for task in tasks]
    if "train" not in named and "test" not in named:
        # By rank and not by share, since ten tasks could otherwise leave the test split empty.
        ranked = sorted(ids, key=lambda task_id: derive_seed("holdout", task_id))
        held = -(-len(ids) // 5)
        named = {"test": ranked[:held], "train": ranked[held:]}
    splits = {
        split: [i for i, task_id in enumerate(ids) if task_id in named.get(split, [])] for split in ("train", "test")
    }
    return Tasks([json.dumps(task) for task in tasks], splits, judged=any(map(assertions, tasks)))

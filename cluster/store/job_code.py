"""Finds the files of a Ray job, and rewrites the paths to them in a recipe.

Ray unpacks a job's files in a new place each time, so a run keeps a copy for its stored recipe to point to.
"""

import json
import os
from pathlib import Path
from typing import Any

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""The environment variable that Ray sets for the entry point of a job."""


def job_folder() -> Path | None:
    """Returns the working directory that was uploaded with this process's Ray job, or None if there is none."""
    job = json.loads(os.environ.get(JOB_VARIABLE, "{}"))
    return Path.cwd() if job.get("runtime_env", {}).get("working_dir") else None


def rebase_paths(value: Any, old: Path, new: Path) -> Any:
    """Returns a recipe's table, or any value in it, with the paths under `old` moved under `new`."""
    if isinstance(value, dict):
        return {key: rebase_paths(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [rebase_paths(item, old, new) for item in value]
    return value.replace(str(old), str(new)) if isinstance(value, str) else value

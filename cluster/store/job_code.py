"""Ray unpacks a job's files in a new place each time. A run keeps a copy, so that its recipe's paths last."""

import json
import os
from pathlib import Path
from typing import Any

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets it for the entry point of a job."""


def job_folder() -> Path | None:
    """The working directory that was shipped with the job that this process is."""
    job = json.loads(os.environ.get(JOB_VARIABLE, "{}"))
    return Path.cwd() if job.get("runtime_env", {}).get("working_dir") else None


def moved(value: Any, old: Path, new: Path) -> Any:
    """A recipe's table, with the paths below `old` now below `new`."""
    if isinstance(value, dict):
        return {key: moved(own, old, new) for key, own in value.items()}
    if isinstance(value, list):
        return [moved(own, old, new) for own in value]
    return value.replace(str(old), str(new)) if isinstance(value, str) else value

"""Copies a run's metrics to Weights & Biases."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from counterturn.cluster.store.observer import RunObserver
from counterturn.envs.core.errors import InputError, require


class _WandbLog(RunObserver):
    """Logs each row as it is recorded. W&B's own client sends it in the background, and cannot take a row back."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def recorded(self, row: dict[str, Any]) -> None:
        self._run.log({key: value for key, value in row.items() if value is not None})


@contextmanager
def wandb_log(project: str, folder: Path, config: dict[str, Any]) -> Iterator[RunObserver]:
    """Yields an observer that logs the rows of `metrics.jsonl` to W&B. `project` may be `entity/project`."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    entity, _, name = project.rpartition("/")
    try:
        settings = wandb.Settings(
            silent=True,
            console="off",
            finish_timeout=60,  # Seconds. A server that is down must not hold up a run that was told to stop.
            # The driver's machine says little about a run, and describing it may call a cloud metadata address.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            disable_git=True,
            save_code=False,
        )
        require(
            wandb.setup(settings).settings.mode in ("offline", "dryrun", "disabled")
            or wandb.login(prompt=False, verify=False),
            "metrics.wandb needs a key: set WANDB_API_KEY, or WANDB_MODE=offline to upload later.",
        )
        run = wandb.init(
            entity=entity or None,
            project=name,
            name=folder.resolve().name,
            id=_run_id(folder),
            resume="allow",
            dir=folder,
            config=config,
            settings=settings,
        )
    except wandb.Error as error:
        raise InputError(f"Cannot log to metrics.wandb={project}: {error}") from error

    # W&B drops a line whose own step goes back, as ours does after a restart. So ours is a metric, and the x axis.
    run.define_metric("*", step_metric="step")
    exit_code = 1
    try:
        yield _WandbLog(run)
        exit_code = 0
    finally:
        run.finish(exit_code)


def _run_id(folder: Path) -> str:
    """Returns the W&B run id that is stored in the folder, and creates it the first time.

    It is random, so that a new run in the place of a deleted one does not continue its curves.
    """
    path = folder / "wandb" / "id"
    if not (path.exists() and path.read_text().strip()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(secrets.token_hex(8))
    return path.read_text().strip()

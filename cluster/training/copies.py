"""Connects a run to the places outside its folder that it is copied to: its mirror and its experiment trackers."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from counterturn.cluster.config.parse import recipe_table
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.monitoring.mlflow_log import MlflowLog
from counterturn.cluster.monitoring.parameters import without_secrets
from counterturn.cluster.monitoring.tracking import feeding
from counterturn.cluster.monitoring.wandb_log import wandb_log
from counterturn.cluster.signals import Stopped, stoppable
from counterturn.cluster.store.job_code import job_folder
from counterturn.cluster.store.mirror.bucket import Bucket
from counterturn.cluster.store.mirror.mirror import mirroring
from counterturn.cluster.store.mirror.restore import restore
from counterturn.cluster.store.opening import Command, require_fit, require_same_run
from counterturn.cluster.store.run_folder import DOWNLOAD, RunFolder, is_run
from counterturn.cluster.training.resuming import handling_stops, with_run_settings
from counterturn.envs.core.errors import require


def has_copies(recipe: Recipe) -> bool:
    """Returns whether the recipe names a place that can catch up with a run after it has ended."""
    return bool(recipe.checkpoint.mirror or recipe.metrics.tensorboard or recipe.metrics.mlflow)


def require_packages(recipe: Recipe) -> None:
    """Raises `InputError` if the recipe's mirror or one of its trackers needs a package that is not installed."""
    for key, is_set, package, extra in (
        ("checkpoint.mirror", recipe.checkpoint.mirror, "boto3", "s3"),
        ("metrics.tensorboard", recipe.metrics.tensorboard, "tensorboard", "tensorboard"),
        ("metrics.mlflow", recipe.metrics.mlflow, "mlflow", "mlflow"),
        ("metrics.wandb", recipe.metrics.wandb, "wandb", "wandb"),
    ):
        require(
            not is_set or importlib.util.find_spec(package),
            f"{key} needs the {package} package: pip install '.[{extra}]'",
        )


def require_destinations(recipe: Recipe) -> None:
    """Raises unless MLflow's server is named and the mirror's bucket can be listed. It writes nothing."""
    _require_tracking_server(recipe)
    if recipe.checkpoint.mirror:
        Bucket(recipe.checkpoint.mirror).sizes(most=1)


def _require_tracking_server(recipe: Recipe) -> None:
    require(
        not recipe.metrics.mlflow or os.environ.get("MLFLOW_TRACKING_URI"),
        "metrics.mlflow needs the server's address in the variable MLFLOW_TRACKING_URI, where the trainer runs.",
    )


def prepare_copies(recipe: Recipe, run: RunFolder, command: Command) -> bool:
    """Checks what the copies need, and downloads the run if its mirror is ahead. Returns whether it downloaded."""
    require_packages(recipe)
    _require_tracking_server(recipe)
    if not recipe.checkpoint.mirror:
        return False
    shipped = job_folder() if command == "train" else None
    if not (is_run(run.path) or (run.path / DOWNLOAD).exists()):
        require_fit(run, recipe, command, shipped)  # Nothing is downloaded among other files.

    def require_described(mirrored: RunFolder) -> None:
        require_same_run(mirrored, with_run_settings(recipe, mirrored, command == "sft"), command, shipped)

    return restore(recipe.checkpoint.mirror, run, require_described)


@contextmanager
def copying(recipe: Recipe, run: RunFolder) -> Iterator[Callable[[], None]]:
    """Copies an open run to its mirror and its trackers during the block, and then waits for them.

    It yields a function to call after each step, which raises if another job has taken over the run.
    """
    options = recipe.checkpoint
    # The mirror ends first, since a scheduler's grace period may be short.
    with stoppable() as request, ExitStack() as trackers, ExitStack() as stack:
        mirror = None
        if options.mirror:  # It begins first too, so that a job which it refuses touches no tracker.
            mirror = stack.enter_context(mirroring(options.mirror, run, options.mirror_wait, recipe.deadline))
        _start_trackers(recipe, run, trackers)
        yield mirror.require_own if mirror else lambda: None
    if has_copies(recipe) and request.asked.done():  # The signal came during the wait, and must still end a sweep.
        raise Stopped


def complete_copies(recipe: Recipe, run: RunFolder) -> None:
    """Brings the mirror and the trackers up to date with a run that has already finished."""
    with handling_stops(run), run.reopened(), copying(recipe, run):
        pass


def _start_trackers(recipe: Recipe, run: RunFolder, stack: ExitStack) -> None:
    """Makes the recipe's trackers observe the run until the stack is closed."""
    options = recipe.metrics
    shown = without_secrets(recipe_table(recipe))
    if options.wandb:
        run.observers.append(observer := stack.enter_context(wandb_log(options.wandb, run.path, shown)))
        stack.callback(run.observers.remove, observer)
    if options.tensorboard:
        from counterturn.cluster.monitoring.tensorboard_log import TensorBoardLog

        stack.enter_context(feeding(TensorBoardLog(run.path / "tensorboard", shown), run, recipe.deadline))
    if options.mlflow:
        tracker = MlflowLog(options.mlflow, run.path.resolve().name, run.identity(), shown)
        stack.enter_context(feeding(tracker, run, recipe.deadline))

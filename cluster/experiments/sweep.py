"""Trains a sweep's runs one after another. The run folders are its only state, so a sweep can be restarted."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import filelock

from counterturn.actors.rpc.process import release_memory
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.experiments.grid import naming
from counterturn.cluster.planning.capacity import Capacity
from counterturn.cluster.planning.plan import Plan, make_plan
from counterturn.cluster.runtime.gpu_sizes import require_gpu_memory
from counterturn.cluster.runtime.ray_host import connected
from counterturn.cluster.signals import stoppable
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.opening import require_fit
from counterturn.cluster.store.run_folder import RunFolder, is_run
from counterturn.cluster.training.copies import (
    complete_copies,
    has_copies,
    prepare_copies,
    require_packages,
)
from counterturn.cluster.training.resuming import with_run_settings
from counterturn.cluster.training.run import require_debuggable, run_training
from counterturn.envs.core.errors import InputError, RunError, require

logger = logging.getLogger(__name__)

CLAIMS = ".claims"
"""The folder of lock files by which several sweeps share one output folder."""


def is_finished(run: RunFolder, recipe: Recipe) -> bool:
    """Returns whether the run has reached the recipe's last step and exported its model.

    A model that is older than the last checkpoint was exported before `steps` was raised, and does not count.
    """
    if run.checkpoints.last() != recipe.steps or not run.model.is_dir():
        return False
    return run.model.stat().st_mtime >= run.checkpoints.folder(recipe.steps).stat().st_mtime


def sweep(
    recipes: Mapping[str, Recipe], out: Path, address: str | None = None, debug: bool = False
) -> Iterator[dict[str, str]]:
    """Trains each recipe in its own folder under `out`, and yields the run's `name`, `folder` and `state`.

    The state is `trained`, `finished` (before this sweep), `held` (by another process) or `failed` (with an `error`). A
    failed run does not stop the later ones.
    """
    asked = {name: _with_own_mirror(recipe, name) for name, recipe in recipes.items()}
    recipes = {name: with_run_settings(recipe, RunFolder(out / name)) for name, recipe in asked.items()}
    _check(recipes, out, address, debug)
    try:
        (out / CLAIMS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
    for number, (name, recipe) in enumerate(recipes.items(), 1):
        run = RunFolder(out / name)
        try:
            with stoppable() as request:
                title = f"Run {number} of {len(recipes)}"
                outcome = {"state": _train_unless_claimed(run, asked[name], recipe, title, address, debug)}
        except Exception as error:
            known = isinstance(error, InputError | RunError)
            outcome = {"state": "failed", "error": str(error) if known else f"{type(error).__name__}: {error}"}
            logger.error(str(error) if known else traceback.format_exc())
            if request.asked.done():  # The run received a stop signal, and failed while saving.
                raise request.exit() from None
        yield {"name": name, "folder": str(run.path)} | outcome


def _with_own_mirror(recipe: Recipe, name: str) -> Recipe:
    """Returns the recipe with its mirror, if it has one, under the run's name, as its folder is under the sweep's."""
    if not (mirror := recipe.checkpoint.mirror):
        return recipe
    return replace(recipe, checkpoint=replace(recipe.checkpoint, mirror=f"{mirror.removesuffix('/')}/{name}"))


def _check(recipes: Mapping[str, Recipe], out: Path, address: str | None, debug: bool) -> None:
    """Checks every run before the first one starts. Recipes that differ only in their seed are planned once."""
    require(not is_run(out), f"{out} is a run's folder, and a sweep needs one of its own. Choose another --out.")
    waiting: dict[str, Recipe] = {}
    for name, recipe in recipes.items():
        run = RunFolder(out / name)
        with naming(name):
            require_debuggable(recipe, debug)
            require_packages(recipe)
            if not (is_run(run.path) and ControlFiles(run.path).is_held()):
                require_fit(run, recipe, "train")
        unseeded = replace(recipe, seed=0)
        if not is_finished(run, recipe) and unseeded not in waiting.values():
            waiting[name] = unseeded
    if waiting:
        with connected(address, debug) as cluster:
            for name in waiting:
                with naming(name):
                    require_gpu_memory(_plan(RunFolder(out / name), recipes[name], cluster))


def _plan(run: RunFolder, recipe: Recipe, cluster: Capacity | None) -> Plan:
    return replace(make_plan(recipe, training=True, cluster=cluster), resumed=bool(run.checkpoints.last()))


def _train_unless_claimed(
    run: RunFolder, asked: Recipe, recipe: Recipe, title: str, address: str | None, debug: bool
) -> str:
    """Trains one run, unless it is finished or another process has it, and returns its state.

    `recipe` is `asked` with the settings that the run's folder gave it when the sweep began.
    """
    # A run locks its folder only after planning. Without an earlier lock, two sweeps would both plan the same run.
    claim = filelock.FileLock(run.path.parent / CLAIMS / run.path.name, blocking=False)
    try:
        claim.acquire()
    except filelock.Timeout:
        return "held"
    try:
        if ControlFiles(run.path).is_held():
            return "held"
        if prepare_copies(asked, run, "train"):
            recipe = with_run_settings(asked, run)
        if is_finished(run, recipe):
            require_fit(run, recipe, "train")
            if has_copies(recipe):
                complete_copies(recipe, run)
            return "finished"
        logger.info(f"{title}: {run.path.name}")
        if debug:
            release_memory()  # The last run's models lived in this process.
        with connected(address, debug) as cluster:
            plan = _plan(run, recipe, cluster)
            for warning in plan.warnings + require_gpu_memory(plan):
                logger.warning(warning)
            run_training(plan, run.path, debug)
        return "trained"
    finally:
        claim.release()

"""Opens a run's folder, its outputs and Ray, runs a training session in them, and sums up the result."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterturn.cluster.config.parse import parse_recipe
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.console import displaying, log_to_file
from counterturn.cluster.intervals import success_of
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.monitoring.plots import draw_curves
from counterturn.cluster.monitoring.prometheus import Exporter
from counterturn.cluster.planning.data_record import FILE
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.planning.task_splits import has_trained_other_tasks
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.signals import run_interruptibly
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.job_code import job_folder
from counterturn.cluster.store.opening import opened, require_fit
from counterturn.cluster.store.run_folder import RunFolder, is_run
from counterturn.cluster.training.copies import copying
from counterturn.cluster.training.resuming import handling_stops
from counterturn.cluster.training.schedule import with_stored_schedule
from counterturn.cluster.training.session import run_session
from counterturn.envs.core.errors import require

logger = logging.getLogger(__name__)

COUNTS = ("episodes", "failed_episodes", "forfeited_episodes")
OTHER_TASKS = (
    "The run in {run} was trained on other tasks than its environment gives now. Either its data has changed, or the "
    "release that began it pooled the data's train and test splits, and so trained on test rows. Choose another --out. "
    "The same command with steps={done} exports its model."
)


def require_debuggable(recipe: Recipe, debug: bool) -> None:
    """Refuses `--debug` for a recipe whose learner needs several processes."""
    require(
        not (debug and recipe.learner.sharded),
        "--debug runs in one process, so it needs learner.ranks=1 and learner.cpu_offload=false.",
    )


def run_training(plan: Plan, out: Path, debug: bool = False) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and returns its summary."""
    began = time.perf_counter()
    run = RunFolder(out)
    control = ControlFiles(run.path)
    shipped = job_folder()
    _require_startable(plan, run, shipped, debug)
    if resumed := run.checkpoints.last() > 0:
        plan.data.require_as_stored(run.path, shipped)
    export_only = resumed and _trained_other_tasks(plan, run)
    if export_only:
        plan = replace(plan, eval_episodes=0)  # It may have trained on today's held-out tasks.
    recipe = with_stored_schedule(plan.recipe, run)
    plan = replace(plan, recipe=recipe)

    exporter = Exporter(run.path.name)
    with handling_stops(run), ExitStack() as stack:
        stack.enter_context(exporter.serving(recipe.metrics))
        stack.enter_context(opened(run, recipe, "train", shipped))
        stack.enter_context(log_to_file(run.log))
        if not export_only:
            plan.data.store(run.path, shipped, resumed)
        stack.enter_context(control.held())
        if shipped:
            plan = replace(plan, recipe=parse_recipe(run.recipe()))
        require_mirror = stack.enter_context(copying(plan.recipe, run))
        done = run.checkpoints.last()
        logger.info(f"{f'Resuming after step {done}' if done else 'Training'} in {out}. Metrics: {exporter.address}")

        stack.callback(_draw, run)
        display = stack.enter_context(displaying(recipe.steps, done, live=not debug))
        monitor = Monitor(plan, run, display, exporter, [lambda _: require_mirror()])
        runtime = stack.enter_context(start_runtime(plan, debug, control.path))
        stack.callback(plan.data.release_written)  # An environment may write its cache only as it closes.
        restarts = run_interruptibly(run_session(plan, run, runtime, monitor))

    summary = {"steps": recipe.steps, "seconds": time.perf_counter() - began} | _results(run)
    return summary | {"restarts": restarts, "set_aside": monitor.quarantine.set_aside}


def _require_startable(plan: Plan, run: RunFolder, shipped: Path | None, debug: bool) -> None:
    """Refuses a run that cannot train in this folder or this process, before anything is written."""
    require_debuggable(plan.recipe, debug)
    require(  # Nothing gives an actor a GPU of its own there, and NCCL refuses two members on one.
        not (debug and plan.placement.device == "cuda") or plan.placement.colocated,
        "--debug computes on the first GPU alone, so it needs rollout.share_gpu=true or device=cpu.",
    )
    require(
        not (shipped and run.path.resolve().is_relative_to(shipped)),
        f"--out {run.path} is in the job's own folder, which Ray removes. Give an absolute path that every node sees.",
    )
    is_live = is_run(run.path) and ControlFiles(run.path).is_held()
    require(not is_live, f"Another process is training in {run.path}.")
    require_fit(run, plan.recipe, "train", shipped)


def _trained_other_tasks(plan: Plan, run: RunFolder) -> bool:
    """Returns whether a run with no record of its data was trained on other tasks, and refuses to train it further."""
    if (run.path / FILE).exists() or not has_trained_other_tasks(plan.recipe, plan.train_tasks, run):
        return False
    done = run.checkpoints.last()
    require(plan.recipe.steps == done, OTHER_TASKS.format(run=run.path, done=done))
    return True


def _results(run: RunFolder) -> dict[str, Any]:
    """Returns the counts of episodes, the first and last held-out success, and where the outputs are."""
    rows = run.lines()
    results: dict[str, Any] = {name: sum(row.get(name, 0) for row in rows) for name in COUNTS}
    if evaluations := [row for row in rows if "eval_success" in row]:
        results["eval_success_before"] = success_of(evaluations[0], "eval_")
        results["eval_success"] = success_of(evaluations[-1], "eval_")
    return results | {"model": str(run.model), "curve": str(run.curve), "best_checkpoint": run.best()}


def _draw(run: RunFolder) -> None:
    if lines := run.lines():
        draw_curves(lines, ("success", "reward", "turns", "entropy"), run.curve)

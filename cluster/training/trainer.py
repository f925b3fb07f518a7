"""What surrounds the training loop: the run's folder, its outputs, Ray, and the summary."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterturn.cluster.config.parse import parse_recipe, recipe_table
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.console import displaying
from counterturn.cluster.intervals import success_of
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.monitoring.plots import draw_curves
from counterturn.cluster.monitoring.prometheus import Exporter
from counterturn.cluster.monitoring.wandb_log import wandb_log
from counterturn.cluster.planning.data_record import FILE
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.planning.task_splits import has_trained_other_tasks
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.signals import run_interruptibly
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.job_code import job_folder
from counterturn.cluster.store.run_folder import RunFolder, is_run
from counterturn.cluster.training.recovery import run_steps
from counterturn.cluster.training.resuming import explaining_ends
from counterturn.cluster.training.schedule import with_stored_schedule
from counterturn.envs.core.errors import require

logger = logging.getLogger(__name__)

COUNTS = ("episodes", "failed_episodes", "forfeited_episodes")
OTHER_TASKS = (
    "The run in {run} was trained on other tasks than its environment gives now. Either its data has changed, or the "
    "release that began it pooled the data's train and test splits, and so trained on test rows. Choose another --out. "
    "The same command with steps={done} exports its model."
)


def require_debuggable(recipe: Recipe, debug: bool) -> None:
    require(
        not (debug and recipe.learner.sharded),
        "--debug runs in one process, so it needs learner.ranks=1 and learner.cpu_offload=false.",
    )


def train(plan: Plan, out: Path, debug: bool = False) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and gives its summary."""
    recipe, run, began, shipped = plan.recipe, RunFolder(out), time.perf_counter(), job_folder()
    require_debuggable(recipe, debug)
    require(  # Nothing gives an actor a GPU of its own there, and NCCL refuses two members on one.
        not (debug and plan.placement.device == "cuda") or plan.placement.shared,
        "--debug computes on the first GPU alone, so it needs rollout.share_gpu=true or device=cpu.",
    )
    require(
        not (shipped and run.path.resolve().is_relative_to(shipped)),
        f"--out {out} is in the job's own folder, which Ray removes. Give an absolute path that every node sees.",
    )
    exporter, live = Exporter(run.path.name), ControlFiles(run.path)
    require(not (is_run(run.path) and live.is_held()), f"Another process is training in {run.path}.")
    run.require_fit(recipe, "train", shipped)
    if resumed := run.checkpoints.last() > 0:
        plan.data.require_as_stored(run.path, shipped)
    strayed = resumed and not (run.path / FILE).exists() and has_trained_other_tasks(recipe, plan.train_tasks, run)
    if strayed:
        require(recipe.steps == (done := run.checkpoints.last()), OTHER_TASKS.format(run=run.path, done=done))
        plan = replace(plan, eval_episodes=0)  # It may have trained on today's held-out tasks.
    recipe = with_stored_schedule(recipe, run)
    plan = replace(plan, recipe=recipe)
    with explaining_ends(run), ExitStack() as stack:
        stack.enter_context(exporter.serving(recipe.metrics))
        stack.enter_context(run.opened(recipe, "train", shipped))
        if not strayed:
            plan.data.store(run.path, shipped, resumed)
        stack.enter_context(live.held())
        if shipped:
            plan = replace(plan, recipe=parse_recipe(run.recipe()))
        outputs = []
        if recipe.metrics.wandb:
            outputs.append(stack.enter_context(wandb_log(recipe.metrics.wandb, run.path, recipe_table(recipe))))
        done = run.checkpoints.last()
        logger.info(f"{f'Resuming after step {done}' if done else 'Training'} in {out}. Metrics: {exporter.address}")

        stack.callback(_draw, run)
        monitor = Monitor(
            plan, run, stack.enter_context(displaying(recipe.steps, done, live=not debug)), exporter, outputs
        )
        runtime = stack.enter_context(start_runtime(plan, debug, live.path))
        stack.callback(plan.data.release_written)  # An environment may write its cache only as it closes.
        restarts = run_interruptibly(run_steps(plan, run, runtime, monitor))

    lines = run.lines()
    evaluations = [line for line in lines if "eval_success" in line]
    summary = {"steps": recipe.steps, "seconds": time.perf_counter() - began}
    summary |= {name: sum(line.get(name, 0) for line in lines) for name in COUNTS}
    if evaluations:
        summary |= {
            "eval_success_before": success_of(evaluations[0], "eval_"),
            "eval_success": success_of(evaluations[-1], "eval_"),
        }
    kept = {"model": str(run.model), "curve": str(run.curve), "best_checkpoint": run.best()}
    return summary | kept | {"restarts": restarts, "set_aside": monitor.quarantine.set_aside}


def _draw(run: RunFolder) -> None:
    if lines := run.lines():
        draw_curves(lines, ("success", "reward", "turns", "entropy"), run.curve)

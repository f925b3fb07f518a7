"""Runs training or evaluation from a recipe's table, for both the commands and the Python functions."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from counterturn.cluster.config.loader import Table
from counterturn.cluster.config.parse import names_url, parse_recipe
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.evaluation import held_out
from counterturn.cluster.evaluation.endpoint import evaluate_url
from counterturn.cluster.evaluation.keeping import Keep, kept_in
from counterturn.cluster.planning.capacity import Capacity
from counterturn.cluster.planning.plan import Plan, make_plan
from counterturn.cluster.runtime.gpu_sizes import require_gpu_memory
from counterturn.cluster.runtime.ray_session import cluster_in_use
from counterturn.cluster.signals import stop_if_interrupted
from counterturn.cluster.store.export import as_model
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.copies import prepare_copies
from counterturn.cluster.training.resuming import with_pinned_model, with_run_settings
from counterturn.cluster.training.run import run_training
from counterturn.envs.core.errors import require

logger = logging.getLogger(__name__)


def train(table: Table, out: Path, address: str | None, debug: bool) -> dict[str, Any]:
    """Plans the run, trains or resumes it in `out`, and returns its summary."""
    recipe = parse_recipe(table)
    prepare_copies(recipe, RunFolder(out), "train")
    recipe = with_run_settings(recipe, RunFolder(out))
    with cluster_in_use(address, debug) as cluster:
        resumed = bool(RunFolder(out).checkpoints.last())
        return run_training(_planned(recipe, True, cluster, resumed), out, debug)


def evaluate(
    table: Table, checkpoint: str | None, demonstrator: bool, address: str | None, debug: bool, out: Path | None = None
) -> dict[str, Any]:
    """Evaluates on the held-out tasks and returns the summary. With `out`, it keeps the episodes in that folder.

    The policy is the endpoint at `model.url`, the environment's demonstrator, or the recipe's model. Only the last
    needs the actor pools. `table` already names the weights of `checkpoint`.
    """
    if names_url(table):
        require(
            not (address or checkpoint or demonstrator),
            "model.url names the player, and is called from this process. "
            "It takes no --address, --checkpoint or --demonstrator.",
        )
        return kept_in(out, table, partial(evaluate_url, table, debug))
    recipe = parse_recipe(table)
    if demonstrator:
        return kept_in(out, table, partial(held_out.evaluate_demonstrator, recipe), demonstrator=True)

    def evaluate_model(keep: Keep | None) -> dict[str, Any]:
        with cluster_in_use(address, debug) as cluster, as_model(recipe, shared=cluster is not None) as loadable:
            return held_out.evaluate(_planned(with_pinned_model(loadable), False, cluster), debug, keep)

    return kept_in(out, table, evaluate_model)


def _planned(recipe: Recipe, training: bool, cluster: Capacity | None, resumed: bool = False) -> Plan:
    """Returns the recipe's plan if it fits the GPUs, after logging its warnings and checking for an interrupt."""
    plan = replace(make_plan(recipe, training=training, cluster=cluster), resumed=resumed)
    for warning in plan.warnings + require_gpu_memory(plan):
        logger.warning(warning)
    stop_if_interrupted()
    return plan

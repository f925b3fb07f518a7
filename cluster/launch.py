"""From a recipe's table to a result: what `train` and `eval` do, as commands and from Python."""

from pathlib import Path
from typing import Any

from counterturn.cluster import evaluation, trainer
from counterturn.cluster.capacity import Capacity
from counterturn.cluster.display import warn
from counterturn.cluster.options import Recipe
from counterturn.cluster.plan import Plan, make_plan
from counterturn.cluster.ray_session import cluster_in_use
from counterturn.cluster.recipe import names_url, parse_recipe
from counterturn.cluster.recipe_files import Table
from counterturn.cluster.resuming import as_begun, with_pinned_model
from counterturn.cluster.run_folder import RunFolder
from counterturn.cluster.saved_model import as_model
from counterturn.cluster.stopping import stop_if_interrupted
from counterturn.cluster.url_evaluation import evaluate_url
from counterturn.envs.errors import require


def train(table: Table, out: Path, address: str | None, debug: bool) -> dict[str, Any]:
    recipe = as_begun(parse_recipe(table), RunFolder(out))
    with cluster_in_use(address, debug) as cluster:
        return trainer.train(_planned(recipe, True, cluster), out, debug)


def evaluate(
    table: Table, checkpoint: str | None, demonstrator: bool, address: str | None, debug: bool
) -> dict[str, Any]:
    if names_url(table):
        require(
            not (address or checkpoint or demonstrator),
            "model.url names the player, and is called from this process. "
            "It takes no --address, --checkpoint or --demonstrator.",
        )
        return evaluate_url(table, debug)
    recipe = parse_recipe(table)
    if demonstrator:
        return evaluation.evaluate_demonstrator(recipe)
    with cluster_in_use(address, debug) as cluster, as_model(recipe, shared=cluster is not None) as recipe:
        return evaluation.evaluate(_planned(with_pinned_model(recipe), False, cluster), debug)


def _planned(recipe: Recipe, training: bool, cluster: Capacity | None) -> Plan:
    plan = make_plan(recipe, training=training, cluster=cluster)
    for warning in plan.warnings:
        warn(warning)
    stop_if_interrupted()
    return plan

"""Implements `counterturn check`, which validates a recipe without training."""

import importlib.util
from dataclasses import replace
from typing import Any

from counterturn.cluster.checks.conformance import conform
from counterturn.cluster.checks.cost_estimate import estimate_cost
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.capacity import UNLIMITED, this_machine
from counterturn.cluster.planning.memory_fit import RESERVE, PlanMemory
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.runtime.gpu_sizes import gpu_sizes
from counterturn.cluster.runtime.ray_host import connected
from counterturn.cluster.training.copies import require_destinations, require_packages
from counterturn.cluster.training.new_run import require_comparison, with_fitted_rate


def check_recipe(recipe: Recipe, address: str | None, *, live: bool, conformance: bool) -> dict[str, Any]:
    """Plans a training run, and returns the plan's summary with its memory estimate and warnings.

    `conformance` adds the tests of the environment protocol, and `live` adds a cost estimate from one real group.
    On a machine that lacks a GPU, or the vLLM that it needs, a recipe for GPUs is only sized: `can_run` is false.
    """
    require_comparison(recipe)
    require_packages(recipe)
    with connected(address) as cluster:
        equipped = this_machine().gpus and (recipe.rollout.engine != "vllm" or importlib.util.find_spec("vllm"))
        can_run = bool(recipe.device != "cuda" or cluster or equipped or live or conformance)
        if can_run:
            require_destinations(recipe)
        plan = make_plan(
            with_fitted_rate(recipe), training=True, cluster=cluster if can_run else UNLIMITED, to_run=can_run
        )
        plan = replace(plan, on_cluster=cluster is not None)
        memory = PlanMemory(plan)
        sizes = gpu_sizes(plan) if can_run else []
        warnings = plan.warnings + memory.require_fit(sizes)
        result = plan.describe() | {"memory_gib": memory.describe(), "can_run": can_run}
        if sizes:
            result["token_budget"] = memory.use_of(min(sizes) - RESERVE).token_budget
        if conformance:
            result["conformance"] = conform(plan)
        if live:
            result["live"], projected = estimate_cost(plan)
            warnings += projected
    return result | {"warnings": warnings}

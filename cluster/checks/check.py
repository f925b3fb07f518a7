"""Implements `counterturn check`, which validates a recipe without training."""

from typing import Any

from counterturn.cluster.checks.conformance import conform
from counterturn.cluster.checks.cost_estimate import estimate_cost
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.memory import estimate_memory, require_memory
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.runtime.ray_host import connected
from counterturn.cluster.training.new_run import require_comparison, with_fitted_rate


def check_recipe(recipe: Recipe, address: str | None, *, live: bool, conformance: bool) -> dict[str, Any]:
    """Plans a training run, and returns the plan's summary with its memory estimate and warnings.

    `conformance` adds the tests of the environment protocol, and `live` adds a cost estimate from one real group.
    """
    require_comparison(recipe)
    with connected(address) as cluster:
        plan = make_plan(with_fitted_rate(recipe), training=True, cluster=cluster)
        memory = estimate_memory(plan)
        warnings = plan.warnings + require_memory(plan, memory)
        result = plan.describe() | {"memory_gib": memory}
        if conformance:
            result["conformance"] = conform(plan)
        if live:
            result["live"], projected = estimate_cost(plan)
            warnings += projected
    return result | {"warnings": warnings}

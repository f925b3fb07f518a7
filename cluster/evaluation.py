"""Plays held-out tasks, and reports means with 95% intervals."""

import asyncio
import math
import statistics
from typing import Any

from counterturn.actors.tally import Tally
from counterturn.cluster.options import Recipe
from counterturn.cluster.orders import evaluation_orders
from counterturn.cluster.plan import EVAL_EPISODES, Plan
from counterturn.cluster.play import demonstrate
from counterturn.cluster.pools import Pools
from counterturn.cluster.runtime import start_runtime
from counterturn.envs.errors import RunError, require
from counterturn.envs.plugins import build_environment

Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(share: float, count: int) -> list[float]:
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def summarize(tally: Tally) -> dict[str, Any]:
    means = tally.means()
    intervals: dict[str, list[float] | None] = dict.fromkeys(("success", "reward", "turns"))
    if means:
        intervals["success"] = wilson_interval(means["success"], len(tally.values["success"]))
    for name in ("reward", "turns"):
        if len(values := tally.values.get(name, [])) > 1:
            half = Z * statistics.stdev(values) / math.sqrt(len(values))
            intervals[name] = [means[name] - half, means[name] + half]
    counts = {name: tally.counts[name] for name in ("episodes", "failed", "truncated")}
    return counts | dict.fromkeys(intervals) | means | {"intervals": intervals}


def require_few_failures(tally: Tally, recipe: Recipe) -> None:
    failed, played = tally.counts["failed"], tally.counts["episodes"]
    if failed > recipe.rollout.max_failed_share * played:
        raise RunError(
            f"{failed} of {played} episodes failed, more than rollout.max_failed_share="
            f"{recipe.rollout.max_failed_share}. The commonest cause:\n{tally.causes.most_common(1)[0][0]}"
        )


async def play_held_out(plan: Plan, pools: Pools) -> Tally:
    """A training batch's worth of episodes at a time, which the pools were sized for."""
    orders = evaluation_orders(plan.recipe, plan.eval_tasks, plan.eval_episodes)
    size = max(plan.recipe.rollout.groups * plan.recipe.rollout.group_size, 32)
    total = Tally()
    for start in range(0, len(orders), size):
        total += (await pools.play(orders[start : start + size], plan.limits(evaluating=True))).total
    require_few_failures(total, plan.recipe)
    return total


def evaluate(plan: Plan, debug: bool = False) -> dict[str, Any]:
    with start_runtime(plan.recipe.deadline, debug) as runtime:

        async def run() -> Tally:
            pools = Pools(plan, runtime)
            async with pools.running():
                return await play_held_out(plan, pools)

        return summarize(asyncio.run(run()))


def evaluate_demonstrator(recipe: Recipe) -> dict[str, Any]:
    """The environment's scripted player, on the games that a policy is evaluated on."""
    environment = build_environment(recipe.env)
    tasks = environment.tasks(recipe.eval.split)
    require(tasks, f"The environment has no task in eval.split={recipe.eval.split}.")

    async def run() -> Tally:
        total = Tally()
        for order in evaluation_orders(recipe, tasks, recipe.eval.episodes or EVAL_EPISODES):
            total += Tally.of(await demonstrate(environment, order, recipe.rollout.max_turns))
        return total

    try:
        return summarize(asyncio.run(run()))
    finally:
        environment.close()

"""Implements `check --live`, which rolls out one group and estimates the run's tokens and hours from it."""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import Any

from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.planning.task_sampler import training_requests
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.failure_policy import report_failures
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime, start_runtime
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.envs.core.errors import RunError


def estimate_cost(plan: Plan) -> tuple[dict[str, Any], list[str]]:
    """Returns the cost estimate, and a warning for each LLM budget that the run would exhaust.

    No learner is started, and each pool has one actor. `rollout_hours` is a range: from all of a step's groups running
    at once, to one group at a time.
    """
    recipe, rollout = plan.recipe, plan.recipe.rollout
    sizes = dict.fromkeys(plan.placement.sizes, 1) | {"learner": 0}
    minimal = replace(plan, placement=replace(plan.placement, sizes=sizes, colocated=False))
    with start_runtime(minimal) as runtime:
        mean = asyncio.run(_mean_episode(minimal, runtime))

    evaluations = plan.eval_episodes and plan.eval_episodes * (1 + -(-recipe.steps // recipe.eval.every))
    training = recipe.steps * rollout.groups * rollout.group_size
    tokens = {"policy": round(mean["policy"] * (training + evaluations))}
    for name in recipe.roles:
        evaluates = name.startswith("eval.") or f"eval.{name}" not in recipe.roles
        episodes = training * name.startswith("llm.") + evaluations * evaluates
        tokens[name] = round(mean.get(name.removeprefix("eval."), 0) * episodes)
    serial_hours = mean["seconds"] * (training + evaluations) / rollout.group_size / 3600
    warnings = [
        f"{name}.budget={role.budget} would stop the run after about {role.budget / tokens[name]:.0%} of it."
        for name, role in recipe.roles.items()
        if role.budget and role.budget < tokens[name]
    ]
    group = {key: mean[key] for key in ("seconds", "turns", "reward")}
    return {"group": group, "tokens": tokens, "rollout_hours": [serial_hours / rollout.groups, serial_hours]}, warnings


async def _mean_episode(plan: Plan, runtime: Runtime) -> dict[str, float]:
    """Returns the tokens, turns and reward of a mean episode, and the seconds that its group took.

    A mixture rolls out one group of each part, and weights the results by the parts' weights.
    """
    pools = ActorPools(plan, runtime)
    total_weight = sum(component.weight for component in plan.train_tasks)
    dispatcher = Dispatcher(plan, runtime, pools, TaskQuarantine())
    budget = LLMBudget(plan.recipe.roles, pools)
    mean: dict[str, float] = {}
    async with pools.running():
        await pools.wait_ready()
        for component in plan.train_tasks:
            before = budget.tokens()
            batch = await dispatcher.play_batch(
                training_requests(plan.recipe, [component], 1)[:1], plan.rollout_params(evaluating=False)
            )
            await budget.count()
            report_failures(batch.total, plan)
            if not (scored := len(batch.total.tasks)):
                raise RunError("No episode of the group was scored, so nothing can be projected.")
            counts = batch.total.counts
            tokens = budget.tokens() - before + Counter(policy=counts["sampled_tokens"] + counts["branch_tokens"])
            measured = (
                batch.total.means()
                | {"seconds": batch.seconds}
                | {name: count / scored for name, count in tokens.items()}
            )
            for name, value in measured.items():
                mean[name] = mean.get(name, 0) + value * component.weight / total_weight
    return mean

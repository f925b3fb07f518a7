"""`check --live`: plays one group, and projects the run's tokens and hours from it."""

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


def project(plan: Plan) -> tuple[dict[str, Any], list[str]]:
    """The projection, and warnings. No learner is started, and each pool has one actor."""
    recipe, rollout = plan.recipe, plan.recipe.rollout
    sizes = dict.fromkeys(plan.placement.sizes, 1) | {"learner": 0}
    alone = replace(plan, placement=replace(plan.placement, sizes=sizes, shared=False))
    with start_runtime(alone) as runtime:
        mean = asyncio.run(_mean_episode(alone, runtime))

    evaluations = plan.eval_episodes and plan.eval_episodes * (1 + -(-recipe.steps // recipe.eval.every))
    training = recipe.steps * rollout.groups * rollout.group_size
    tokens = {"policy": round(mean["policy"] * (training + evaluations))}
    for name in recipe.roles:
        evaluates = name.startswith("eval.") or f"eval.{name}" not in recipe.roles
        episodes = training * name.startswith("llm.") + evaluations * evaluates
        tokens[name] = round(mean.get(name.removeprefix("eval."), 0) * episodes)
    in_turn = mean["seconds"] * (training + evaluations) / rollout.group_size / 3600
    warnings = [
        f"{name}.budget={role.budget} would stop the run after about {role.budget / tokens[name]:.0%} of it."
        for name, role in recipe.roles.items()
        if role.budget and role.budget < tokens[name]
    ]
    group = {key: mean[key] for key in ("seconds", "turns", "reward")}
    return {"group": group, "tokens": tokens, "rollout_hours": [in_turn / rollout.groups, in_turn]}, warnings


async def _mean_episode(plan: Plan, runtime: Runtime) -> dict[str, float]:
    """Its tokens, turns, reward and its group's seconds. A mixture plays a group of each part, and weighs them."""
    pools, weights = ActorPools(plan, runtime), sum(share.weight for share in plan.train_tasks)
    batches, budget = Dispatcher(plan, runtime, pools, TaskQuarantine()), LLMBudget(plan.recipe.roles, pools)
    mean: dict[str, float] = {}
    async with pools.running():
        await pools.whole()
        for share in plan.train_tasks:
            before = budget.tokens()
            batch = await batches.play(
                training_requests(plan.recipe, [share], 1)[:1], plan.rollout_params(evaluating=False)
            )
            await budget.count()
            report_failures(batch.total, plan)
            if not (scored := len(batch.total.tasks)):
                raise RunError("No episode of the group was scored, so nothing can be projected.")
            counts = batch.total.counts
            tokens = budget.tokens() - before + Counter(policy=counts["sampled_tokens"] + counts["branch_tokens"])
            own = (
                batch.total.means()
                | {"seconds": batch.seconds}
                | {name: count / scored for name, count in tokens.items()}
            )
            for name, value in own.items():
                mean[name] = mean.get(name, 0) + value * share.weight / weights
    return mean

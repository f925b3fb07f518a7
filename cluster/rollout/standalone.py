"""Runs rollouts with the actor pools and no learner, as `eval` and `audit` do."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.signals import run_interruptibly
from counterturn.cluster.store.quarantine import TaskQuarantine

T = TypeVar("T")


def with_pools(
    plan: Plan, what: str, work: Callable[[Dispatcher], Coroutine[Any, Any, T]], debug: bool
) -> tuple[T, dict[str, int]]:
    """Starts the pools, and returns the result of `work` with the helper LLMs' token counts.

    Reaching a budget ends the work with an error that calls it `what`.
    """

    async def run() -> tuple[T, dict[str, int]]:
        pools = ActorPools(plan, runtime)
        budget = LLMBudget(plan.recipe.roles, pools)
        async with pools.running():
            await pools.wait_ready()
            working = asyncio.create_task(work(Dispatcher(plan, runtime, pools, TaskQuarantine())))
            with budget.watching(working.cancel):
                await asyncio.wait([working])
            await budget.count()
            if working.cancelled():
                budget.require_budget(f"{what} is not complete.")
            return working.result(), budget.line()

    with start_runtime(plan, debug) as runtime:
        return run_interruptibly(run())

"""Plays with the pools and no learner, as `eval` and `audit` do."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.dispatcher import Batches
from counterturn.cluster.rollout.llm_budget import Spending
from counterturn.cluster.runtime.pools import Pools
from counterturn.cluster.runtime.runtime import start_runtime
from counterturn.cluster.signals import run_interruptibly
from counterturn.cluster.store.quarantine import Poison

T = TypeVar("T")


def with_pools(
    plan: Plan, what: str, work: Callable[[Batches], Coroutine[Any, Any, T]], debug: bool
) -> tuple[T, dict[str, int]]:
    """The result, and the helper LLMs' tokens. A budget ends the work, which the message then calls `what`."""

    async def run() -> tuple[T, dict[str, int]]:
        pools = Pools(plan, runtime)
        spending = Spending(plan.recipe.roles, pools)
        async with pools.running():
            await pools.whole()
            working = asyncio.create_task(work(Batches(plan, runtime, pools, Poison())))
            with spending.watching(working.cancel):
                await asyncio.wait([working])
            await spending.count()
            if working.cancelled():
                spending.require_budget(f"{what} is not complete.")
            return working.result(), spending.line()

    with start_runtime(plan, debug) as runtime:
        return run_interruptibly(run())

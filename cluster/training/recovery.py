"""Keeps the pools up, and gives the learner a new life whenever it dies."""

import logging

from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.learner_group import LearnerGroup, LearnerHung, LearnerLost
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.signals import Stopped
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.life import Life
from counterturn.cluster.training.loop import train
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)

MORE_BUDGET = "With a larger budget, the same command goes on."


async def run_steps(plan: Plan, run: RunFolder, runtime: Runtime, monitor: Monitor) -> dict[str, int]:
    """Trains to the last step, from the last checkpoint whenever the learner dies. Gives each pool's restarts."""
    ranks, pools, deaths, reached = LearnerGroup(plan, runtime), ActorPools(plan, runtime), 0, 0
    budget = LLMBudget(plan.recipe.roles, pools, run.spent)
    budget.require_budget(MORE_BUDGET)
    async with monitor.watching(pools, ranks, budget), pools.running():
        while True:
            life = Life(plan, run, runtime, monitor, ranks, pools)
            life.lost_after = reached
            try:
                await train(life, budget)
                restarts = {name: pool.work["restarts"] for name, pool in pools.by_name.items()}
                return {"learner": ranks.work["restarts"], **restarts}
            except Stopped:
                budget.require_budget(f"The run has stopped after step {run.checkpoints.last()}. {MORE_BUDGET}")
                raise
            except LearnerLost as loss:
                cause = str(loss).strip().partition("\n")[0]
                deaths, reached = 1 if life.step > reached else deaths + 1, max(reached, life.step)
                if isinstance(loss, LearnerHung) and deaths > min(1, plan.recipe.cluster.max_restarts):
                    raise RunError(str(loss)) from None  # The same step hangs each time, or needs a longer deadline.
                if deaths > (most := plan.recipe.cluster.max_restarts):
                    raise RunError(
                        f"The learner died {deaths} times in a row, more than cluster.max_restarts={most}. "
                        f"The last cause: {loss}"
                    ) from None
            finally:
                ranks.stop()
                budget.write()
            ranks.work["restarts"] += 1
            done = run.rewind()
            logger.warning(
                f"The learner is lost, and starts again after step {done}. Later tasks are played anew. {cause}"
            )

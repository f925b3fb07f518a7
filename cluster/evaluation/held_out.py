"""Evaluates a policy, or an environment's demonstrator, on held-out tasks."""

import logging
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import ActorDied, ObjectLost, remote_result
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.evaluation.keeping import Keep
from counterturn.cluster.evaluation.play import demonstrate
from counterturn.cluster.intervals import mean_interval, share_interval
from counterturn.cluster.planning.hub_data import with_local_files, with_pinned_data
from counterturn.cluster.planning.local_envs import open_envs
from counterturn.cluster.planning.plan import EVAL_EPISODES, Plan
from counterturn.cluster.planning.task_sampler import evaluation_requests
from counterturn.cluster.planning.task_splits import choose_tasks
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.failure_policy import report_failures
from counterturn.cluster.rollout.standalone import with_pools
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.signals import stop_if_interrupted
from counterturn.cluster.store.run_folder import MetricsRow
from counterturn.envs.core.errors import require

logger = logging.getLogger(__name__)


def reliability(stats: RolloutStats, attempts: int) -> dict[str, float]:
    """Returns pass^k (all of k attempts succeed) and pass@k (at least one does), for k up to `attempts`.

    Both are means over every choice of k of a group's episodes, and then over the groups. A failed episode counts as
    unsuccessful. A task that comes again has another seed, which may make it another problem, so its groups are not
    pooled. With one attempt the result is empty.
    """
    outcomes: defaultdict[int, list[float]] = defaultdict(list)
    for group, success in zip(stats.groups, stats.values.get("success", ()), strict=True):
        outcomes[group].append(success)

    def all_are(outcome: float, k: int) -> float:
        groups = (successes for successes in outcomes.values() if len(successes) >= k)
        return fmean(math.comb(successes.count(outcome), k) / math.comb(len(successes), k) for successes in groups)

    most = max(map(len, outcomes.values()), default=0) if attempts > 1 else 0
    sizes = range(1, min(attempts, most) + 1)
    return {f"pass^{k}": all_are(1, k) for k in sizes} | {f"pass@{k}": 1 - all_are(0, k) for k in sizes}


def evaluation_line(stats: RolloutStats, attempts: int) -> MetricsRow:
    """Returns the `eval_*` keys of a line in `metrics.jsonl`."""
    counts = {"episodes": stats.counts["episodes"]}
    counts |= {f"{end}_episodes": stats.counts[end] for end in ("failed", "forfeited")}
    line = stats.with_forfeits_lowered().means() | reliability(stats, attempts) | counts
    return {f"eval_{name}": value for name, value in line.items()}


def summarize(stats: RolloutStats, attempts: int) -> dict[str, Any]:
    """Returns the result of `counterturn eval`.

    Success is a mean over all episodes, and the other means are over the scored ones.
    """
    stats = stats.with_forfeits_lowered()
    tasks = [outcome.task for outcome in stats.outcomes]
    intervals = {"success": share_interval(stats.values["success"], tasks) if tasks else None}
    intervals |= {name: mean_interval(stats.values.get(name, []), stats.tasks) for name in ("reward", "turns")}
    counts = {name: stats.counts[name] for name in ("episodes", "failed", "forfeited", "truncated")}
    means = dict.fromkeys(intervals) | stats.means() | reliability(stats, attempts)
    return counts | {"tasks": len(set(tasks))} | means | {"intervals": intervals}


async def play_held_out(plan: Plan, dispatcher: Dispatcher, keep: Keep | None = None) -> RolloutStats:
    """Rolls out the held-out episodes, gives each group to `keep`, and returns their statistics.

    It runs a training batch's worth of episodes at a time (at least 32), because the pools were sized for that.
    """
    requests = evaluation_requests(plan.recipe, plan.eval_tasks, plan.eval_episodes)
    size = max(plan.recipe.rollout.groups * plan.recipe.rollout.group_size, 32)
    size = max(1, size // plan.recipe.eval.attempts)
    total = RolloutStats()
    for start in range(0, len(requests), size):
        batch = await dispatcher.play_batch(requests[start : start + size], plan.rollout_params(evaluating=True))
        total += batch.total
        if keep:
            await _fetch(batch, keep)
    report_failures(total, plan)
    return total


async def _fetch(batch: Batch, keep: Keep) -> None:
    """Gives a batch's groups to `keep`, taking one at a time out of the object store."""
    lost = 0
    for group in batch.groups:
        try:
            keep(group.payload if isinstance(group.payload, bytes) else await remote_result(group.payload))
        except (ActorDied, ObjectLost):
            lost += group.request.size
    if lost:
        logger.warning(f"{lost} held-out episodes were lost with their node. They are scored, but not kept.")


def evaluate(plan: Plan, debug: bool = False, keep: Keep | None = None) -> dict[str, Any]:
    """Starts the pools, evaluates the plan's model, and returns the result of `counterturn eval`."""
    stats, tokens = with_pools(plan, "The evaluation", partial(play_held_out, plan, keep=keep), debug)
    return summarize(stats, plan.recipe.eval.attempts) | tokens


def evaluate_demonstrator(recipe: Recipe, keep: Keep | None = None) -> dict[str, Any]:
    """Evaluates the environment's scripted demonstrator, on the tasks and seeds that a policy is evaluated on."""
    recipe = with_local_files(with_pinned_data(recipe))
    with open_envs(recipe) as envs:
        _, components = choose_tasks(recipe, envs, training=False)
        total = RolloutStats()
        require(components, f"The environment has no task in eval.split={recipe.eval.split}.")
        for request in evaluation_requests(recipe, components, recipe.eval.episodes or EVAL_EPISODES):
            stop_if_interrupted()
            group = demonstrate(envs, request, recipe.rollout.max_turns, evaluating=True)
            total += RolloutStats.of(group).of_part(request.part)
            if keep:
                keep(replace(group, part=request.part).pack())
    return summarize(total, recipe.eval.attempts)

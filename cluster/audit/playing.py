"""Rolls out the groups that an audit's folder lacks, as a run's first steps would, with forks from every turn."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from counterturn.cluster.audit.entries import Entry
from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.planning.capacity import Capacity
from counterturn.cluster.planning.env_info import inspect_envs
from counterturn.cluster.planning.plan import Plan, make_plan
from counterturn.cluster.planning.task_sampler import training_requests
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.failure_policy import report_failures
from counterturn.cluster.rollout.standalone import with_pools
from counterturn.cluster.runtime.ray_host import connected
from counterturn.credit.audit.worth import REFERENCE_FORKS, SETS, ReferenceForks
from counterturn.envs.core.episode import Group
from counterturn.envs.hosting.plugins import Plugin

logger = logging.getLogger(__name__)


def play_missing(entries: Mapping[str, Entry], folder: AuditFolder, address: str | None, debug: bool) -> None:
    """Rolls out the groups that the entries need and the folder lacks, and stores them there."""
    lacking = [entry for entry in entries.values() if folder.missing(entry.play)]
    if not lacking:
        return
    with connected(address, debug) as cluster:
        plays = {entry.play: entry for entry in lacking}
        plans = {play: _plan(entry, folder.forks, cluster) for play, entry in plays.items()}
        for entry in lacking:
            if entry.asked and any(method.requires() for method in entry.recipe.credit_pipeline.methods.values()):
                inspect_envs(entry.recipe, training=True, evaluating=False)  # Raises before any rollout.
        for warning in dict.fromkeys(text for plan in plans.values() for text in plan.warnings):
            logger.warning(warning)
        with folder.held():
            for play, plan in plans.items():
                plan.data.require_as_stored(folder.path, None)
                with_pools(plan, "The audit", partial(_play, plan, folder, play), debug)


def _plan(entry: Entry, forks: int, cluster: Capacity | None) -> Plan:
    """Plans rollouts with the entry's methods and the audit's reference forks, with no learner or evaluation."""
    recipe = entry.rollout_recipe()
    yardstick = Plugin(f"{ReferenceForks.__module__}:{ReferenceForks.__name__}", {"forks": forks})
    recipe = replace(
        recipe,
        methods=recipe.methods | {REFERENCE_FORKS: yardstick},  # Last, so that no other method sees its forks.
        eval=replace(recipe.eval, every=0),
        roles={name: role for name, role in recipe.roles.items() if not name.startswith("eval.")},
    )
    return make_plan(recipe, training=True, with_learner=False, cluster=cluster)


async def _play(plan: Plan, folder: AuditFolder, play: str, dispatcher: Dispatcher) -> None:
    """Rolls out the missing groups of one episode set, and stores each step's batch as it finishes."""
    size = plan.recipe.rollout.groups
    missing = set(folder.missing(play))
    params = replace(plan.rollout_params(evaluating=False), gold_answer=True, top_logprobs=0)
    logger.info(
        f"Playing {len(missing)} groups ({play}), with {len(SETS)} sets of {folder.forks} forks from each turn."
    )
    for step in sorted({number // size + 1 for number in missing}):
        requests = [
            request for request in training_requests(plan.recipe, plan.train_tasks, step) if request.id in missing
        ]
        batch = await dispatcher.play_batch(requests, params)
        report_failures(batch.total, plan)
        payloads = [
            group.payload if isinstance(group.payload, bytes) else await group.payload for group in batch.groups
        ]
        await asyncio.to_thread(folder.keep, play, list(map(Group.unpack, payloads)))
        plan.data.store(folder.path, None, resumed=True)
        done = folder.groups - len(folder.missing(play))
        logger.info(f"groups {done}/{folder.groups}  {batch.seconds:.0f} s")

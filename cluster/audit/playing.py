"""Plays the groups that an audit's folder lacks, as the first steps of a run would, with forks from every turn."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from counterturn.cluster.audit.entries import Entry
from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.batches import Batches
from counterturn.cluster.capacity import Capacity
from counterturn.cluster.display import console, warn
from counterturn.cluster.failures import report_failures
from counterturn.cluster.orders import training_orders
from counterturn.cluster.plan import Plan, make_plan
from counterturn.cluster.poison import Poison
from counterturn.cluster.pools import Pools
from counterturn.cluster.ray_host import joined
from counterturn.cluster.runtime import Runtime, start_runtime
from counterturn.cluster.spending import Spending
from counterturn.cluster.survey import survey
from counterturn.credit.audit.worth import SETS, YARDSTICK, Yardstick
from counterturn.envs.episode import Group
from counterturn.envs.plugins import Plugin


def play_missing(entries: Mapping[str, Entry], folder: AuditFolder, address: str | None, debug: bool) -> None:
    lacking = [entry for entry in entries.values() if folder.missing(entry.play)]
    if not lacking:
        return
    with joined(address, debug) as cluster:
        plays = {entry.play: entry for entry in lacking}
        plans = {play: _plan(entry, folder.forks, cluster) for play, entry in plays.items()}
        for entry in lacking:
            if entry.asked and any(own.requires() for own in entry.recipe.combination.methods.values()):
                survey(entry.recipe, training=True, evaluating=False)  # Refuses it before anything is played.
        for warning in dict.fromkeys(own for plan in plans.values() for own in plan.warnings):
            warn(warning)
        with folder.held():
            for play, plan in plans.items():
                with start_runtime(plan, debug) as runtime:
                    asyncio.run(_with_pools(plan, runtime, folder, play))


def _plan(entry: Entry, forks: int, cluster: Capacity | None) -> Plan:
    recipe, yardstick = entry.for_playing(), Plugin(f"{Yardstick.__module__}:{Yardstick.__name__}", {"forks": forks})
    recipe = replace(
        recipe,
        methods=recipe.methods | {YARDSTICK: yardstick},  # Last, so that no other examination sees its forks.
        eval=replace(recipe.eval, every=0),
        roles={name: role for name, role in recipe.roles.items() if not name.startswith("eval.")},
    )
    return make_plan(recipe, training=True, with_learner=False, cluster=cluster)


async def _with_pools(plan: Plan, runtime: Runtime, folder: AuditFolder, play: str) -> None:
    pools = Pools(plan, runtime)
    spending = Spending(plan.recipe.roles, pools)
    async with pools.running():
        await pools.whole()
        playing = asyncio.create_task(_play(plan, Batches(plan, runtime, pools, Poison()), folder, play))
        with spending.watching(playing.cancel):
            await asyncio.wait([playing])
        if playing.cancelled():
            spending.require_budget("The audit is not complete.")
        playing.result()


async def _play(plan: Plan, batches: Batches, folder: AuditFolder, play: str) -> None:
    size, missing = plan.recipe.rollout.groups, set(folder.missing(play))
    limits = replace(plan.limits(evaluating=False), gold_answer=True, likeliest=0)
    console.print(
        f"Playing {len(missing)} groups ({play}), with {len(SETS)} sets of {folder.forks} forks from each turn."
    )
    for step in sorted({number // size + 1 for number in missing}):
        orders = [order for order in training_orders(plan.recipe, plan.train_tasks, step) if order.id in missing]
        batch = await batches.play(orders, limits)
        report_failures(batch.total, plan)
        payloads = [own.payload if isinstance(own.payload, bytes) else await own.payload for own in batch.groups]
        await asyncio.to_thread(partial(folder.keep, play, list(map(Group.unpack, payloads))))
        done = folder.groups - len(folder.missing(play))
        console.print(f"groups {done}/{folder.groups}  {batch.seconds:.0f} s")

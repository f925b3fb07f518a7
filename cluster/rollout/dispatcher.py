"""Has the workers play batches of groups, and plays again what a death took."""

import asyncio
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.group import Order
from counterturn.actors.rollout.policy_agent import Limits
from counterturn.actors.rollout.stats import Tally
from counterturn.actors.rpc.actor import Lost, LostObject, answer
from counterturn.cluster.console import warn
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.batch import Batch, Played
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.pools import Pools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.store.quarantine import SET_ASIDE, Poison
from counterturn.envs.core.episode import Episode, Group


def unplayed(order: Order, cause: str) -> Played:
    """Keeps an order's place in the run's record."""
    episodes = [Episode(prompt=[], end="failed", cause=cause)] * order.size
    group = Group(episodes=episodes, id=order.id, task=order.task, seed=order.seed, part=order.part)
    return Played(order, group.pack(), Tally.of(group))


class Batches:
    def __init__(self, plan: Plan, runtime: Runtime, pools: Pools, poison: Poison) -> None:
        self._plan, self._runtime, self._pools, self._poison = plan, runtime, pools, poison
        self._door = asyncio.Lock()
        """Held while suspects play, so that nothing else can be the cause of a death."""

    async def play(self, orders: Sequence[Order], limits: Limits) -> Batch:
        began, poison, culprits = time.perf_counter(), self._poison, []
        groups = {order.id: unplayed(order, SET_ASIDE) for order in orders if order.task in poison.set_aside}

        async def attempt(own: Sequence[Order]) -> list[Order]:
            """Gives those that were lost."""
            played = await self._attempt(own, limits) if own else []
            groups.update((group.order.id, group) for group in played)
            return [group.order for group in played if group.lost]

        async def attempt_with_others(own: Sequence[Order]) -> list[Order]:
            async with self._door:
                pass
            return await attempt(own)

        suspects: list[list[Order]] = []
        playable = [order for order in orders if order.id not in groups]
        if self._plan.replay_safe:
            if lost := await attempt_with_others(await attempt_with_others(playable)):
                suspects.append(lost)
        else:  # Nothing is played again, so a suspect is tried when its task next comes up.
            suspects = [[order] for order in playable if poison.suspects(order.task)]
            await attempt_with_others([order for order in playable if [order] not in suspects])

        while suspects:  # What is lost is halved, until a group is lost by itself.
            async with self._door:
                await self._pools.quiet()
                lost = await attempt(part := suspects.pop())
                if lost and len(part) == 1 and (isolated := await self._isolated(part[0], limits)):
                    groups[part[0].id], lost = isolated, []
            if lost and len(part) == 1:
                culprits.append(part[0].task)
            else:
                suspects += filter(None, (lost[: len(lost) // 2], lost[len(lost) // 2 :]))
        if not self._plan.replay_safe:
            poison.note_deaths({order.task: groups[order.id].lost for order in playable})
        if len(playable) == 1 or not all(groups[order.id].lost for order in playable):  # Or the fault is no task's.
            for task in culprits:
                poison.put_aside(task, "an actor died each time that it was played, the last time by itself")
        return Batch([groups[order.id] for order in orders], time.perf_counter() - began)

    async def mend(self, batch: Batch, gone: Collection[int], limits: Limits) -> Batch:
        """The batch with new groups in place of those that a dead node held."""
        orders = [group.order for group in batch.groups if group.order.id in gone]
        warn(f"{len(orders)} groups that waited for the learner were lost with their node.")
        safe = self._plan.replay_safe
        new = iter((await self.play(orders, limits)).groups if safe else [unplayed(order, LOST) for order in orders])
        groups = [next(new) if group.order.id in gone else group for group in batch.groups]
        return Batch(groups, batch.seconds, batch.dropped - set(gone))

    async def _isolated(self, order: Order, limits: Limits) -> Played | None:
        """Plays a group that killed its sandbox with a process for each episode, which forfeits only the culprits.

        Returns None if it may not be played again, or if no episode survives and so the task is to blame.
        """
        if not self._plan.replay_safe:
            return None
        (played,) = await self._attempt([replace(order, isolated=True)], limits)
        survived = played.tally.counts["finished"] + played.tally.counts["truncated"]
        return replace(played, order=order) if survived and not played.lost else None

    async def _attempt(self, orders: Sequence[Order], limits: Limits) -> list[Played]:
        pools, name = self._pools, uuid.uuid4().hex

        async def play(worker: Actor, share: list[Order]) -> list[Played]:
            tallies, *payloads = worker.handle.play.options(num_returns=1 + len(share)).remote(share, limits, name)
            try:
                return list(map(Played, share, payloads, await answer(tallies)))
            except (Lost, LostObject):
                return [unplayed(order, LOST) for order in share]

        def abandon() -> list[Any]:
            return [actor.handle.abandon.remote(name) for actor in pools.sandboxes.actors if actor.started]

        def staffed() -> bool:
            return bool(pools.workers.serving() and pools.sandboxes.serving())

        while not staffed():  # Before the use begins, which a leaving sandbox waits for while it holds its place.
            await self._runtime.wait("Waiting for a worker and a sandbox", [pools.until(staffed)])
        with pools.in_use():
            workers = pools.workers.serving()
            shares = [[own for own in orders if own.id % len(workers) == index] for index in range(len(workers))]
            plays = (play(worker, share) for worker, share in zip(workers, shares, strict=True) if share)
            try:
                played = [
                    own for part in await self._runtime.wait("Playing a batch of episodes", plays) for own in part
                ]
            except asyncio.CancelledError:
                abandon()  # The workers' episodes then end at their next step.
                raise
        if any(group.lost for group in played):
            await pools.tell("Reaching the sandboxes", abandon())
            await pools.roll_call()
        await asyncio.to_thread(self._plan.data.require_unchanged)
        return played

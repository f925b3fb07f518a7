"""Has the workers play batches of groups, and plays again what a death took."""

import asyncio
import logging
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.group import GroupRequest
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import ActorDied, ObjectLost, remote_result
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.store.quarantine import SET_ASIDE, TaskQuarantine
from counterturn.envs.core.episode import Episode, Group

logger = logging.getLogger(__name__)


def unplayed(request: GroupRequest, cause: str) -> PlayedGroup:
    """Keeps an order's place in the run's record."""
    episodes = [Episode(prompt=[], end="failed", cause=cause)] * request.size
    group = Group(episodes=episodes, id=request.id, task=request.task, seed=request.seed, part=request.part)
    return PlayedGroup(request, group.pack(), RolloutStats.of(group))


class Dispatcher:
    def __init__(self, plan: Plan, runtime: Runtime, pools: ActorPools, quarantine: TaskQuarantine) -> None:
        self._plan, self._runtime, self._pools, self._quarantine = plan, runtime, pools, quarantine
        self._door = asyncio.Lock()
        """Held while suspects play, so that nothing else can be the cause of a death."""

    async def play(self, requests: Sequence[GroupRequest], params: RolloutParams) -> Batch:
        began, quarantine, culprits = time.perf_counter(), self._quarantine, []
        groups = {
            request.id: unplayed(request, SET_ASIDE) for request in requests if request.task in quarantine.set_aside
        }

        async def attempt(own: Sequence[GroupRequest]) -> list[GroupRequest]:
            """Gives those that were lost."""
            played = await self._attempt(own, params) if own else []
            groups.update((group.request.id, group) for group in played)
            return [group.request for group in played if group.lost]

        async def attempt_with_others(own: Sequence[GroupRequest]) -> list[GroupRequest]:
            async with self._door:
                pass
            return await attempt(own)

        suspects: list[list[GroupRequest]] = []
        playable = [request for request in requests if request.id not in groups]
        if self._plan.replay_safe:
            if lost := await attempt_with_others(await attempt_with_others(playable)):
                suspects.append(lost)
        else:  # Nothing is played again, so a suspect is tried when its task next comes up.
            suspects = [[request] for request in playable if quarantine.suspects(request.task)]
            await attempt_with_others([request for request in playable if [request] not in suspects])

        while suspects:  # What is lost is halved, until a group is lost by itself.
            async with self._door:
                await self._pools.quiet()
                lost = await attempt(part := suspects.pop())
                if lost and len(part) == 1 and (isolated := await self._isolated(part[0], params)):
                    groups[part[0].id], lost = isolated, []
            if lost and len(part) == 1:
                culprits.append(part[0].task)
            else:
                suspects += filter(None, (lost[: len(lost) // 2], lost[len(lost) // 2 :]))
        if not self._plan.replay_safe:
            quarantine.note_deaths({request.task: groups[request.id].lost for request in playable})
        if len(playable) == 1 or not all(groups[request.id].lost for request in playable):  # Or the fault is no task's.
            for task in culprits:
                quarantine.put_aside(task, "an actor died each time that it was played, the last time by itself")
        return Batch([groups[request.id] for request in requests], time.perf_counter() - began)

    async def mend(self, batch: Batch, gone: Collection[int], params: RolloutParams) -> Batch:
        """The batch with new groups in place of those that a dead node held."""
        requests = [group.request for group in batch.groups if group.request.id in gone]
        logger.warning(f"{len(requests)} groups that waited for the learner were lost with their node.")
        safe = self._plan.replay_safe
        new = iter(
            (await self.play(requests, params)).groups if safe else [unplayed(request, LOST) for request in requests]
        )
        groups = [next(new) if group.request.id in gone else group for group in batch.groups]
        return Batch(groups, batch.seconds, batch.dropped - set(gone))

    async def _isolated(self, request: GroupRequest, params: RolloutParams) -> PlayedGroup | None:
        """Plays a group that killed its sandbox with a process for each episode, which forfeits only the culprits.

        Returns None if it may not be played again, or if no episode survives and so the task is to blame.
        """
        if not self._plan.replay_safe:
            return None
        (played,) = await self._attempt([replace(request, isolated=True)], params)
        survived = played.stats.counts["finished"] + played.stats.counts["truncated"]
        return replace(played, request=request) if survived and not played.lost else None

    async def _attempt(self, requests: Sequence[GroupRequest], params: RolloutParams) -> list[PlayedGroup]:
        pools, name = self._pools, uuid.uuid4().hex

        async def play(worker: Actor, share: list[GroupRequest]) -> list[PlayedGroup]:
            group_stats, *payloads = worker.handle.play.options(num_returns=1 + len(share)).remote(share, params, name)
            try:
                return list(map(PlayedGroup, share, payloads, await remote_result(group_stats)))
            except (ActorDied, ObjectLost):
                return [unplayed(request, LOST) for request in share]

        def abandon() -> list[Any]:
            return [actor.handle.abandon.remote(name) for actor in pools.sandboxes.actors if actor.started]

        def staffed() -> bool:
            return bool(pools.workers.serving() and pools.sandboxes.serving())

        while not staffed():  # Before the use begins, which a leaving sandbox waits for while it holds its place.
            await self._runtime.wait("Waiting for a worker and a sandbox", [pools.until(staffed)])
        with pools.in_use():
            workers = pools.workers.serving()
            shares = [[own for own in requests if own.id % len(workers) == index] for index in range(len(workers))]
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
            await pools.health_check()
        await asyncio.to_thread(self._plan.data.require_unchanged)
        return played

"""Sends groups to the rollout workers, plays again what an actor's death took, and finds the task that caused it."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass, replace

from counterturn.actors.rollout.episode import LOST
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import ActorDied, ObjectLost, remote_result
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.cluster.runtime.clients import RemoteWorker
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.store.quarantine import SET_ASIDE, TaskQuarantine
from counterturn.envs.core.episode import Episode, Group

logger = logging.getLogger(__name__)


def unplayed(request: GroupRequest, cause: str) -> PlayedGroup:
    """Returns a group of failed episodes, which keeps the request's place in the run's record."""
    episodes = [Episode(prompt=[], end="failed", cause=cause)] * request.size
    group = Group(episodes=episodes, id=request.id, task=request.task, seed=request.seed, part=request.part)
    return PlayedGroup(request, group.pack(), RolloutStats.of(group))


@dataclass(eq=False)
class _Suspect:
    """A group that has been lost twice, and waits to be played apart from the others."""

    request: GroupRequest
    params: RolloutParams
    result: PlayedGroup | None = None


class Dispatcher:
    """Turns each request into exactly one played group, whatever dies meanwhile. Any number of calls may overlap.

    A lost group is played again only if the environment is `replay_safe`.
    """

    def __init__(self, plan: Plan, runtime: Runtime, pools: ActorPools, quarantine: TaskQuarantine) -> None:
        self._plan = plan
        self._runtime = runtime
        self._pools = pools
        self._quarantine = quarantine
        self._suspects: list[_Suspect] = []
        self._exclusive = asyncio.Lock()
        """Held while suspects play. No other group starts meanwhile, so none can be the cause of a death."""

    async def play_batch(self, requests: Sequence[GroupRequest], params: RolloutParams) -> Batch:
        """Plays groups, waits for all of them, and quarantines the tasks that killed an actor."""
        batch = Batch(await self.play(requests, params))
        await self.require_same_data()
        self.quarantine_culprits(batch)
        return batch

    async def play(self, requests: Sequence[GroupRequest], params: RolloutParams) -> list[PlayedGroup]:
        """Returns a group for each request, in their order. It quarantines no task."""
        began = time.perf_counter()
        groups = [unplayed(request, SET_ASIDE) for request in requests if request.task in self._quarantine.set_aside]
        playable = [request for request in requests if request.task not in self._quarantine.set_aside]
        groups += await (self._play_with_retries if self._plan.replay_safe else self._play_once)(playable, params)
        latest = {group.request.id: group for group in groups}
        return [replace(latest[request.id], seconds=time.perf_counter() - began) for request in requests]

    async def require_same_data(self) -> None:
        """Stops the run if its data has changed. Call it before played groups are used."""
        await asyncio.to_thread(self._plan.data.require_unchanged)

    def quarantine_culprits(self, batch: Batch) -> None:
        """Quarantines the tasks that killed an actor. The batch must be a fair sample of the run's tasks."""
        played = [group for group in batch.groups if SET_ASIDE not in group.stats.causes]
        if not self._plan.replay_safe:
            self._quarantine.note_deaths({group.request.task: group.lost for group in played})
        if len(played) == 1 or not all(group.lost for group in played):  # If all were lost, no task is to blame.
            for group in played:
                if group.lost_alone:
                    reason = "an actor died each time that it was played, the last time by itself"
                    self._quarantine.add_task(group.request.task, reason)

    async def replace_lost(self, batch: Batch, lost: Collection[int], params: RolloutParams) -> Batch:
        """Returns the batch with new groups in place of those that were in the object store of a node that died."""
        requests = [group.request for group in batch.groups if group.request.id in lost]
        logger.warning(f"{len(requests)} groups that waited for the learner were lost with their node.")
        if self._plan.replay_safe:
            new = iter((await self.play_batch(requests, params)).groups)
        else:
            new = (unplayed(request, LOST) for request in requests)
        groups = [next(new) if group.request.id in lost else group for group in batch.groups]
        return replace(batch, groups=groups, dropped=batch.dropped - set(lost))

    async def _play_once(self, requests: Sequence[GroupRequest], params: RolloutParams) -> list[PlayedGroup]:
        """Plays each group once. A task under which actors have died before is played alone."""
        suspects = [request for request in requests if self._quarantine.suspects(request.task)]
        groups = await self._attempt(
            [request for request in requests if request not in suspects], params, exclusive=False
        )
        for request in suspects:
            async with self._exclusive:
                await self._pools.drain()
                (group,) = await self._attempt([request], params, exclusive=True)
            groups.append(replace(group, lost_alone=group.lost))
        return groups

    async def _play_with_retries(self, requests: Sequence[GroupRequest], params: RolloutParams) -> list[PlayedGroup]:
        """Plays a lost group again, and apart from the others if it is lost twice. Its last result comes last."""
        first = await self._attempt(requests, params, exclusive=False)
        second = await self._attempt([group.request for group in first if group.lost], params, exclusive=False)
        suspects = [_Suspect(group.request, params) for group in second if group.lost]
        if suspects:
            self._suspects += suspects
            try:
                async with self._exclusive:
                    await self._pools.drain()
                    # One death takes the groups of many calls. Searched together, they need few rounds.
                    await self._bisect([one for one in self._suspects if one.params == params and not one.result])
            finally:
                self._suspects = [one for one in self._suspects if one not in suspects]
        return first + second + [suspect.result for suspect in suspects if suspect.result]

    async def _bisect(self, suspects: list[_Suspect]) -> None:
        """Plays suspects together, and then each half of those that are lost, until a group is lost alone."""
        if not suspects:
            return
        groups = await self._attempt([suspect.request for suspect in suspects], suspects[0].params, exclusive=True)
        if len(suspects) == 1 and groups[0].lost:
            suspects[0].result = await self._play_isolated(suspects[0]) or replace(groups[0], lost_alone=True)
            return
        for suspect, group in zip(suspects, groups, strict=True):
            suspect.result = None if group.lost else group
        lost = [suspect for suspect in suspects if not suspect.result]
        await self._bisect(lost[len(lost) // 2 :])
        await self._bisect(lost[: len(lost) // 2])

    async def _play_isolated(self, suspect: _Suspect) -> PlayedGroup | None:
        """Plays a group with a process for each episode, so that only the episodes that kill theirs are forfeited.

        Returns None if no episode survives, in which case the task is to blame and not the policy.
        """
        (group,) = await self._attempt([replace(suspect.request, isolated=True)], suspect.params, exclusive=True)
        survived = group.stats.counts["finished"] + group.stats.counts["truncated"]
        return replace(group, request=suspect.request) if survived and not group.lost else None

    async def _attempt(
        self, requests: Sequence[GroupRequest], params: RolloutParams, *, exclusive: bool
    ) -> list[PlayedGroup]:
        """Makes one call to each worker that has any of the groups, and returns the groups in the requests' order.

        `exclusive` says that the caller holds the lock. Any other call waits until no suspect is being played.
        """
        if not requests:
            return []
        pools = self._pools
        attempt = uuid.uuid4().hex

        async def play(worker: RemoteWorker, shard: list[GroupRequest]) -> list[PlayedGroup]:
            stats, payloads = worker.play(shard, params, attempt)
            try:
                return list(map(PlayedGroup, shard, payloads, await remote_result(stats)))
            except (ActorDied, ObjectLost):
                return [unplayed(request, LOST) for request in shard]

        def abandon() -> list[Awaitable[None]]:
            return [actor.client.abandon(attempt) for actor in pools.sandboxes.actors if actor.started]

        def can_play() -> bool:
            return bool(pools.workers.serving() and pools.sandboxes.serving())

        # It waits outside `in_use`, since a retiring sandbox holds its resources until that ends.
        while not can_play() or (self._exclusive.locked() and not exclusive):
            if can_play():
                async with self._exclusive:
                    pass
            else:
                await self._runtime.wait("Waiting for a worker and a sandbox", [pools.until(can_play)])
        with pools.in_use():  # No wait comes between the check and this, so a suspect's `drain` cannot miss it.
            workers = [actor.client for actor in pools.workers.serving()]
            shards = [[one for one in requests if one.id % len(workers) == index] for index in range(len(workers))]
            calls = (play(worker, shard) for worker, shard in zip(workers, shards, strict=True) if shard)
            try:
                results = await self._runtime.wait("Playing a batch of episodes", calls)
            except asyncio.CancelledError:
                abandon()  # The workers' episodes then end at their next step.
                raise
        groups = {group.request.id: group for shard in results for group in shard}
        if any(group.lost for group in groups.values()):
            await pools.call_all("Reaching the sandboxes", abandon())
            await pools.health_check()
        return [groups[request.id] for request in requests]

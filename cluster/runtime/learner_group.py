"""The driver's side of the learner."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from counterturn.actors.learner.actor import LearnerActor, LearnerActorOptions, StepStats
from counterturn.actors.rpc.actor import ActorDied, ObjectLost, remote_result
from counterturn.actors.weight_sync.broadcast import Manifest, Rendezvous
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.pools import threads_for
from counterturn.cluster.runtime.runtime import DeadlineExceeded, Runtime, Stuck


class LearnerLost(Exception):
    """A rank has died, and with it its shard of the weights."""


class LearnerHung(LearnerLost):
    """Raised when a rank that has started does not finish a call within `deadline`."""


def balance(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Indices for each rank, such that the sums of their sizes are about equal."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += sizes[index]
    return [sorted(share) for share in shares]


def _ids(groups: Iterable[PlayedGroup]) -> list[int]:
    return [group.request.id for group in groups]


class LearnerGroup:
    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._plan, self._runtime, self.size = plan, runtime, plan.recipe.learner.ranks
        self.actors: list[Actor] = []
        self.work: Counter[str] = Counter()
        """As a pool's."""

    async def start(self) -> Manifest:
        recipe, host, placement = self._plan.recipe, self._runtime.host, self._plan.placement
        self.actors = [
            Actor(rank, host.spawn(LearnerActor, placement.needs["learner"], rank=rank)) for rank in range(self.size)
        ]
        places = await self._wait("Placing the learner", (host.locate(actor.handle) for actor in self.actors))
        for actor, place in zip(self.actors, places, strict=True):
            actor.state, (actor.node, actor.pid) = "starting", place
        options = LearnerActorOptions(
            model=recipe.model,
            learner=recipe.learner,
            loss=recipe.loss,
            methods=recipe.methods,
            temperature=recipe.sampling.temperature,
            device=placement.device,
            seed=recipe.seed,
            threads=threads_for(self._plan, self._runtime, self.size, recipe.rollout.replicas),
        )
        peers = self.rendezvous(self.size, recipe.deadline)
        starts = (actor.handle.start.remote(options, actor.number, peers) for actor in self.actors)
        manifest: Manifest = (await self._wait("Starting the learner", starts))[0]
        for actor in self.actors:
            actor.state = "serving"
        return manifest

    def stop(self) -> None:
        """The survivors of a death may wait in a collective for ever, so all ranks go together."""
        for actor in self.actors:
            actor.state = "waiting"
            self._runtime.host.kill(actor.handle)

    def rendezvous(self, size: int, meeting: float) -> Rendezvous:
        return Rendezvous(str(self._runtime.scratch / uuid.uuid4().hex), size, self._plan.recipe.deadline, meeting)

    async def deliver(self, batch: Batch) -> set[int]:
        """Hands each rank its groups. Gives the ids of those that were in the object store of a node that died."""

        async def gone(actor: Actor, group: PlayedGroup) -> int | None:
            try:
                await remote_result(actor.handle.take.remote(group.payload))
            except ObjectLost:
                return group.request.id
            return None

        calls = (gone(actor, group) for actor, share in self._shares(batch) for group in share)
        return set(await self._wait("Handing a batch to the learner", calls)) - {None}

    async def zero_advantage_groups(self, step: int, batch: Batch) -> set[int]:
        """Of a batch that has been delivered, the ids of the groups that would teach nothing."""
        calls = (
            actor.handle.zero_advantage_groups.remote(step, self._plan.recipe.schedule_length(step), _ids(share))
            for actor, share in self._shares(batch)
        )
        return set().union(*await self._wait(f"Scoring the groups of step {step}", calls))

    async def step(self, step: int, batch: Batch, episodes: Callable[[int, int], Path]) -> list[StepStats]:
        """Trains on a batch that has been delivered. `episodes` names the file of a step and a rank."""
        steps, shares = self._plan.recipe.schedule_length(step), self._shares(batch)
        calls = (
            actor.handle.step.remote(step, steps, episodes(step, actor.number), _ids(share), batch.dropped)
            for actor, share in shares
        )
        reports = await self._wait(f"Training step {step}", calls)
        for actor, share in shares:
            for counts in (group.stats.counts for group in share):
                for total in (actor.work, self.work):
                    total.update(tokens=counts["sampled_tokens"], turns=counts["turns"], episodes=counts["episodes"])
        return reports

    async def call(self, method: str, *arguments: Any) -> Any:
        """Calls every rank alike, and gives rank 0's answer."""
        calls = (getattr(actor.handle, method).remote(*arguments) for actor in self.actors)
        return (await self._wait(f"The learner's {method}", calls))[0]

    async def hold(self, step: int) -> bool:
        """Returns whether every rank is idle and has the weights of exactly this step, so that they can be saved."""
        calls = (remote_result(actor.handle.whole_step.remote()) for actor in self.actors)
        try:  # A rank that does not answer is waiting in a collective for one that has failed.
            return set(await asyncio.wait_for(asyncio.gather(*calls), self._runtime.patience)) == {step}
        except TimeoutError:
            return False

    def _shares(self, batch: Batch) -> list[tuple[Actor, list[PlayedGroup]]]:
        sizes = [own.stats.counts["sampled_tokens"] + own.stats.counts["context_tokens"] for own in batch.groups]
        trained = [size * (own.request.id not in batch.dropped) for size, own in zip(sizes, batch.groups, strict=True)]
        shares = balance(trained, self.size)
        return [(actor, [batch.groups[i] for i in share]) for actor, share in zip(self.actors, shares, strict=True)]

    async def _wait(self, what: str, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        try:
            results = await self._runtime.settle(what, calls, past_deaths=False)
        except DeadlineExceeded as error:
            if self.actors[0].state != "serving":
                raise
            raise LearnerHung(str(error)) from None
        for result in results:
            if isinstance(result, ActorDied):
                raise LearnerLost(str(result))
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, Stuck):
                raise result
        return results

"""Calls all the ranks of the learner together."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from counterturn.actors.learner.actor import LearnerActor, LearnerActorOptions, StepStats
from counterturn.actors.rpc.actor import ActorDied, ObjectLost, remote_result
from counterturn.actors.weight_sync.broadcast import Manifest, Rendezvous
from counterturn.cluster.planning.memory_fit import PlanMemory
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.batch import Batch, PlayedGroup
from counterturn.cluster.runtime.clients import RemoteRank
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.runtime import DeadlineExceeded, Runtime, Stuck
from counterturn.cluster.runtime.startup import threads_for
from counterturn.learner.tree.prefix_tree import TokenSequence

logger = logging.getLogger(__name__)

T = TypeVar("T")


class LearnerLost(Exception):
    """A rank has died, and with it its shard of the weights."""


class LearnerHung(LearnerLost):
    """A rank that has started did not finish a call within `deadline`."""


def balance(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Returns the indices for each rank, such that the sums of their sizes are about equal."""
    shards: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shards[lightest].append(index)
        loads[lightest] += sizes[index]
    return [sorted(shard) for shard in shards]


def _ids(groups: Iterable[PlayedGroup]) -> list[int]:
    return [group.request.id for group in groups]


class LearnerGroup:
    """Owns the learner's ranks, and splits each batch among them. A call raises `LearnerLost` if any rank dies."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._plan = plan
        self._runtime = runtime
        self.size = plan.recipe.learner.ranks
        self.actors: list[Actor[RemoteRank]] = []
        self.work: Counter[str] = Counter()
        """The tokens, turns and episodes that have been trained on, and the `restarts`."""
        self.settings: dict[str, int] = {}
        """What was chosen for the ranks when they started."""
        self._free = 0

    async def start(self) -> Manifest:
        """Starts new ranks with the recipe's model, and returns the names and shapes of the trained weights."""
        recipe, host, placement = self._plan.recipe, self._runtime.host, self._plan.placement
        self.work["restarts"] += bool(self.actors)
        handles = (host.spawn(LearnerActor, placement.needs["learner"], rank=rank) for rank in range(self.size))
        self.actors = [Actor(rank, RemoteRank(handle)) for rank, handle in enumerate(handles)]
        places = await self._wait("Placing the learner", (host.locate(actor.handle) for actor in self.actors))
        for actor, place in zip(self.actors, places, strict=True):
            actor.node, actor.pid = place
            actor.state = "starting"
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
        starts = (actor.client.start(options, actor.number, peers) for actor in self.actors)
        manifests = await self._wait("Starting the learner", starts)
        await self._fit_memory()
        for actor in self.actors:
            actor.state = "serving"
        return manifests[0]

    async def _fit_memory(self) -> None:
        """Gives all ranks the settings that fit the fullest device among them."""
        rooms = await self._wait("Measuring the learner's memory", (actor.client.room() for actor in self.actors))
        # At a restart, a colocated replica may be awake and the old ranks not yet gone.
        self._free = self._free or min(room.free for room in rooms)
        if obstacle := rooms[0].fusion_obstacle:
            logger.warning(f"The learner's layers run unfused, which is slower, because {obstacle}.")
        use = PlanMemory(self._plan).use_of(self._free, rooms[0].fused)
        await self._wait("Starting the learner", (actor.client.use_memory(use) for actor in self.actors))
        logger.info(use.describe())
        self.settings = {"token_budget": use.token_budget, "fused": rooms[0].fused}

    def stop(self) -> None:
        """Kills every rank, since the survivors of a death may wait in a collective for ever."""
        for actor in self.actors:
            actor.state = "waiting"
            self._runtime.host.kill(actor.handle)

    def rendezvous(self, size: int, join_timeout: float) -> Rendezvous:
        """Returns a new place for `size` processes to form a process group."""
        return Rendezvous(str(self._runtime.scratch / uuid.uuid4().hex), size, self._plan.recipe.deadline, join_timeout)

    async def deliver(self, batch: Batch) -> set[int]:
        """Sends each rank its groups. Returns the ids of those that were in the object store of a node that died."""

        async def lost_ids(rank: RemoteRank, group: PlayedGroup) -> set[int]:
            try:
                await remote_result(rank.take(group.payload))
            except ObjectLost:
                return {group.request.id}
            return set()

        calls = (lost_ids(actor.client, group) for actor, shard in self._shards(batch) for group in shard)
        return set().union(*await self._wait("Handing a batch to the learner", calls))

    async def zero_advantage_groups(self, step: int, batch: Batch) -> set[int]:
        """Returns the ids of the groups of a delivered batch whose advantages are all zero."""
        steps = self._plan.recipe.schedule_length(step)
        calls = (actor.client.zero_advantage_groups(step, steps, _ids(shard)) for actor, shard in self._shards(batch))
        return set().union(*await self._wait(f"Scoring the groups of step {step}", calls))

    async def step(self, step: int, batch: Batch, episode_file: Callable[[int, int], Path]) -> list[StepStats]:
        """Trains on a delivered batch. Each rank writes its episodes to `episode_file(step, rank)`."""
        steps = self._plan.recipe.schedule_length(step)
        shards = self._shards(batch)
        calls = (
            actor.client.step(step, steps, episode_file(step, actor.number), _ids(shard), batch.dropped)
            for actor, shard in shards
        )
        stats = await self._wait(f"Training step {step}", calls)
        for actor, shard in shards:
            for counts in (group.stats.counts for group in shard):
                for total in (actor.work, self.work):
                    total.update(tokens=counts["sampled_tokens"], turns=counts["turns"], episodes=counts["episodes"])
        return stats

    async def holds(self, step: int) -> bool:
        """Returns whether every rank is idle and has the weights of exactly this step, so that they can be saved."""
        calls = (remote_result(actor.client.completed_step()) for actor in self.actors)
        try:  # A rank that does not answer is waiting in a collective for one that has failed.
            return set(await asyncio.wait_for(asyncio.gather(*calls), self._runtime.patience)) == {step}
        except TimeoutError:
            return False

    async def score(self, sequences: Sequence[TokenSequence]) -> list[list[float]]:
        """Returns the log-probabilities of each sequence's scored tokens under the current weights."""
        return await self._on_all("Scoring the self-check", lambda rank: rank.score(sequences))

    async def freeze(self) -> None:
        """Keeps a copy of the current weights as the frozen policy."""
        await self._on_all("Freezing the policy", lambda rank: rank.freeze())

    async def free_memory(self) -> None:
        """Gives the GPU memory that torch has cached back to a colocated replica."""
        await self._on_all("Freeing the learner's memory", lambda rank: rank.free_memory())

    async def save(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        """Starts to write the weights and the optimizer's state. Returns each credit method's state, and the files."""
        return await self._on_all("Saving a checkpoint", lambda rank: rank.save(folder))

    async def finish_save(self) -> None:
        """Waits until every rank has written what `save` began, and raises `RunError` if one could not."""
        await self._on_all("Saving a checkpoint", lambda rank: rank.finish_save())

    async def load(self, folder: Path, method_states: Mapping[str, Any]) -> None:
        """Restores what `save` wrote and returned."""
        await self._on_all("Loading a checkpoint", lambda rank: rank.load(folder, method_states))

    async def export(self, folder: Path) -> None:
        """Writes the policy as a Hugging Face model, with any adapter merged in."""
        await self._on_all("Exporting the model", lambda rank: rank.export(folder))

    async def export_adapter(self, folder: Path) -> None:
        """Writes the LoRA adapter alone."""
        await self._on_all("Exporting the adapter", lambda rank: rank.export_adapter(folder))

    async def _on_all(self, what: str, call: Callable[[RemoteRank], Awaitable[T]]) -> T:
        """Makes the same call on every rank, and returns rank 0's result."""
        return (await self._wait(what, (call(actor.client) for actor in self.actors)))[0]

    def _shards(self, batch: Batch) -> list[tuple[Actor[RemoteRank], list[PlayedGroup]]]:
        """Splits a batch among the ranks by the tokens that they will train on.

        Of the ranks that share their passes by context parallelism, only the first gets groups.
        """

        def trained_tokens(group: PlayedGroup) -> int:
            counts = group.stats.counts
            return 0 if group.request.id in batch.dropped else counts["sampled_tokens"] + counts["context_tokens"]

        shared_by = self._plan.recipe.learner.context_parallel
        shards: list[list[int]] = [[] for _ in self.actors]
        shards[::shared_by] = balance(list(map(trained_tokens, batch.groups)), self.size // shared_by)
        return [(actor, [batch.groups[i] for i in shard]) for actor, shard in zip(self.actors, shards, strict=True)]

    async def _wait(self, what: str, calls: Iterable[Awaitable[T]]) -> list[T]:
        try:
            results = await self._runtime.wait_collective(what, calls, past_deaths=False)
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

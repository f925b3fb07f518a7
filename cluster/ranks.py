"""The driver's side of the learner."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from counterturn.actors.broadcast import Manifest, Rendezvous
from counterturn.actors.rank import Rank, RankOptions, Report
from counterturn.cluster.plan import Plan
from counterturn.cluster.pools import Batch, threads_for
from counterturn.cluster.runtime import Runtime


def balance(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Indices for each rank, such that the sums of their sizes are about equal."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += sizes[index]
    return [sorted(share) for share in shares]


class Ranks:
    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._plan, self._runtime = plan, runtime
        gpus = plan.placement.rank_gpus
        self.actors = [runtime.host.spawn(Rank, gpus=gpus, concurrent=False) for _ in range(plan.recipe.learner.ranks)]

    async def start(self) -> Manifest:
        recipe = self._plan.recipe
        options = RankOptions(
            model=recipe.model,
            learner=recipe.learner,
            loss=recipe.loss,
            methods=recipe.methods,
            temperature=recipe.sampling.temperature,
            device=self._plan.placement.device,
            seed=recipe.seed,
            threads=threads_for(self._plan, self._runtime, len(self.actors), recipe.rollout.replicas),
        )
        peers = self.rendezvous(len(self.actors))
        starts = (actor.start.remote(options, rank, peers) for rank, actor in enumerate(self.actors))
        manifest: Manifest = (await self._runtime.wait("Starting the learner", starts))[0]
        return manifest

    def rendezvous(self, size: int) -> Rendezvous:
        return Rendezvous(str(self._runtime.scratch / uuid.uuid4().hex), size, self._plan.recipe.deadline)

    async def step(self, step: int, batch: Batch, episodes: Callable[[int, int], Path]) -> list[Report]:
        """`episodes` names the file of a step and a rank."""
        sizes = [tally.counts["sampled_tokens"] + tally.counts["context_tokens"] for _, tally in batch.groups]
        calls = (
            actor.step.remote(step, self._plan.recipe.steps, episodes(step, rank), *(batch.groups[i][0] for i in share))
            for rank, (actor, share) in enumerate(zip(self.actors, balance(sizes, len(self.actors)), strict=True))
        )
        return await self._runtime.wait(f"Training step {step}", calls)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Calls every rank alike, and gives rank 0's answer."""
        calls = (getattr(actor, method).remote(*arguments) for actor in self.actors)
        return (await self._runtime.wait(f"The learner's {method}", calls))[0]

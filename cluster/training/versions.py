"""Which version of the policy each pool of replicas serves."""

from counterturn.actors.weight_sync.broadcast import Manifest
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.learner_group import LearnerGroup
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.training.publisher import Publisher, SyncCheck


class Versions:
    """`replicas` follow every step, and `frozen` every `rollout.frozen_every` steps."""

    def __init__(
        self, plan: Plan, runtime: Runtime, ranks: LearnerGroup, pools: ActorPools, manifest: Manifest
    ) -> None:
        self._ranks, self._every = ranks, plan.recipe.rollout.frozen_every
        self._publishers = {name: Publisher(plan, runtime, ranks, pools, manifest, name) for name in pools.policies}

    async def begin(self, step: int) -> SyncCheck:
        """Between two freezes, the frozen weights are those that the checkpoint held."""
        if (frozen := self._publishers.get("frozen")) and step % self._every:
            frozen.comparable = False
            await frozen.publish(version=step - step % self._every)
        return await self.advance(step)

    async def advance(self, step: int, publishing: bool = True) -> SyncCheck:
        if frozen := self._publishers.get("frozen"):
            frozen.comparable = step % self._every == 0
            if frozen.comparable:
                await self._ranks.call("freeze")
                if publishing:
                    await frozen.publish(version=step)
        return await self._publishers["replicas"].publish(version=step) if publishing else SyncCheck(None)

    async def welcome(self) -> bool:
        """Gives new replicas their weights, and says whether there were any."""
        waited_for = [publisher for publisher in self._publishers.values() if publisher.newcomers()]
        for publisher in waited_for:
            await publisher.welcome()
        return bool(waited_for)

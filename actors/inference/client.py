"""The typed client through which a rollout worker calls policy replicas."""

from collections.abc import Sequence
from dataclasses import dataclass

from counterturn.actors.inference.actor import Replica
from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rpc.registry import ActorRegistry


@dataclass(frozen=True)
class ReplicaClient:
    """Calls the replica `name` of a pool while it serves, and another of the pool otherwise."""

    registry: ActorRegistry
    pool: str
    name: str

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        """Returns an output for each request. If the replica has gone, a group's calls all move to the same other."""
        return await self.registry.call(
            self.pool, Replica, lambda replica: replica.generate(requests), key=requests[0].group, name=self.name
        )

"""The typed client through which a rollout worker calls scorers."""

from collections.abc import Sequence
from dataclasses import dataclass

from counterturn.actors.rpc.registry import ActorRegistry
from counterturn.actors.scorer.actor import Query, ScorerHost


@dataclass(frozen=True)
class ScorerClient:
    """Calls the actors of one pool of scorers."""

    registry: ActorRegistry
    pool: str

    async def score(self, queries: Sequence[Query]) -> list[list[float]]:
        """Returns a score for each pair of each query. The first pair chooses the actor, whose cache may hold it."""
        _, pairs = queries[0]
        return await self.registry.call(self.pool, ScorerHost, lambda host: host.score(queries), key=ascii(pairs[0]))

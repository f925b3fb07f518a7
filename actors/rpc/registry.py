"""An actor's view of those that serve in the other pools."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.rpc.client import BatchedRpcClient
from counterturn.envs.core.seeds import derive_seed

FATAL_LOSSES = 3
"""A request under which so many actors have died is taken for the cause."""
NEWS_SECONDS = 2
"""How long a request whose actor has died waits to hear which others went with it."""


@dataclass(frozen=True)
class Endpoints:
    """Each pool's handles, by a name that changes with each restart."""

    revision: int = 0
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)


class ActorRegistry:
    def __init__(self) -> None:
        self._revision, self._news = 0, asyncio.Event()
        self._pools: dict[str, dict[str, BatchedRpcClient]] = {}

    def update(self, listing: Endpoints) -> None:
        if listing.revision > self._revision:
            self._pools = {
                pool: {
                    name: self._pools.get(pool, {}).get(name) or BatchedRpcClient(own) for name, own in handles.items()
                }
                for pool, handles in listing.pools.items()
            }
            self._news.set()
            self._revision, self._news = listing.revision, asyncio.Event()

    def names(self, pool: str) -> list[str]:
        return list(self._pools.get(pool, ()))

    async def serving(self, pool: str) -> dict[str, BatchedRpcClient]:
        """Waits until there is one."""
        while not self._pools.get(pool):
            await self._news.wait()
        return self._pools[pool]

    async def call(self, pool: str, method: str, argument: Any, key: str, name: str = "") -> Any:
        """For a call that any actor can take. Where the named one has gone, calls with one `key` go to the same."""
        lost: set[str] = set()
        while True:
            clients, news = await self.serving(pool), self._news
            if name not in clients:
                name = list(clients)[derive_seed(key) % len(clients)]
            try:
                return await clients[name].call(method, argument)
            except ActorDied:
                lost.add(name)
                if len(lost) == FATAL_LOSSES:
                    raise
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), NEWS_SECONDS)

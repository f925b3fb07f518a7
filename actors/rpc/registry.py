"""An actor's view of those that serve in the other pools."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.rpc.client import Actor, BatchedRpcClient, stub
from counterturn.envs.core.seeds import derive_seed

T = TypeVar("T")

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

    async def call(
        self, pool: str, kind: type[Actor], send: Callable[[Actor], Awaitable[T]], *, key: str, name: str = ""
    ) -> T:
        """Runs `send` on a stub of one actor of the pool, whose class is `kind`, and on another if that one dies.

        It takes the actor `name` while that one serves. Otherwise calls with the same `key` go to the same actor.
        """
        lost: set[str] = set()
        while True:
            clients, news = await self.serving(pool), self._news
            if name not in clients:
                name = list(clients)[derive_seed(key) % len(clients)]
            try:
                return await send(stub(clients[name], kind))
            except ActorDied:
                lost.add(name)
                if len(lost) == FATAL_LOSSES:
                    raise
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), NEWS_SECONDS)

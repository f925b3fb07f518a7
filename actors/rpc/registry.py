"""Tracks, inside an actor, which actors serve in the pools that it calls."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.rpc.client import Actor, BatchedRpcClient, stub
from counterturn.actors.rpc.socket_client import SocketRpcClient
from counterturn.envs.core.seeds import derive_seed

T = TypeVar("T")

FATAL_LOSSES = 3
"""A call is not tried again once so many actors have died under it, since it is probably the cause."""
UPDATE_SECONDS = 2
"""How long a call whose actor has died waits for new `Endpoints`, which say what other actors died with it."""


@dataclass(frozen=True)
class Endpoints:
    """The driver's list of the actors that serve. A list with a higher `revision` replaces one with a lower."""

    revision: int = 0
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each pool's Ray handles, under names that change with each restart."""
    sockets: bool = False
    """Whether each actor is offered a socket. Actors that share the caller's process need none."""


class ActorRegistry:
    """Holds one `BatchedRpcClient` for each actor in the latest `Endpoints`."""

    def __init__(self) -> None:
        self._revision = 0
        self._updated = asyncio.Event()
        self._pools: dict[str, dict[str, BatchedRpcClient]] = {}

    def update(self, endpoints: Endpoints) -> None:
        """Takes a newer list and ignores an older one. An actor that is still listed keeps its client."""
        if endpoints.revision > self._revision:
            connect = SocketRpcClient if endpoints.sockets else BatchedRpcClient
            self._pools = {
                pool: {name: self._pools.get(pool, {}).get(name) or connect(handle) for name, handle in handles.items()}
                for pool, handles in endpoints.pools.items()
            }
            self._updated.set()
            self._revision = endpoints.revision
            self._updated = asyncio.Event()

    def names(self, pool: str) -> list[str]:
        """Returns the names of the pool's actors that serve now, which may be none."""
        return list(self._pools.get(pool, ()))

    async def serving(self, pool: str) -> dict[str, BatchedRpcClient]:
        """Returns the clients of a pool's actors by name, and waits until there is at least one."""
        while not self._pools.get(pool):
            await self._updated.wait()
        return self._pools[pool]

    async def call(
        self, pool: str, kind: type[Actor], send: Callable[[Actor], Awaitable[T]], *, key: str, name: str = ""
    ) -> T:
        """Runs `send` on a stub of one actor of the pool, whose class is `kind`, and on another if that one dies.

        It takes the actor `name` while that one serves. Otherwise calls with the same `key` go to the same actor.
        """
        lost: set[str] = set()
        while True:
            clients = await self.serving(pool)
            updated = self._updated
            if name not in clients:
                name = list(clients)[derive_seed(key) % len(clients)]
            try:
                return await send(stub(clients[name], kind))
            except ActorDied:
                lost.add(name)
                if len(lost) == FATAL_LOSSES:
                    raise
            with suppress(TimeoutError):
                await asyncio.wait_for(updated.wait(), UPDATE_SECONDS)

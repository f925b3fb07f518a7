"""Packs many calls to an actor into few Ray calls, since one Ray call costs more than the rest of a turn's work.

Calls that are made close together are sent together. Each result comes back as soon as it is ready, so a slow call
holds up no other.
"""

import asyncio
import itertools
import uuid
from functools import partial
from typing import Any, TypeVar, cast

from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.actors.rpc.server import CANCEL, RpcCall, Throttle

Actor = TypeVar("Actor")


class BatchedRpcClient:
    """The caller's end of the batched calls to one `PoolActor`. It owns the futures of the calls in flight.

    While any call is in flight, one `exchange` with the actor is pending or planned, which brings results back.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._name = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._unsent: list[RpcCall] = []
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._exchanges: set[asyncio.Task[None]] = set()
        self._throttle = Throttle(self._send)

    async def call(self, method: str, argument: Any) -> Any:
        """Returns the result of the actor's method, and cancels it there if cancelled here. Use it through `stub`."""
        result = self._awaited[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._unsent.append((number, method, argument))
        self._throttle.soon()
        try:
            return await result
        except asyncio.CancelledError:
            self._awaited.pop(number, None)
            self._unsent.append((number, CANCEL, None))
            self._throttle.soon()
            raise

    def _send(self) -> None:
        calls, self._unsent = self._unsent, []
        if self._awaited or calls:
            self._latest = asyncio.create_task(self._exchange(calls))
            self._exchanges.add(self._latest)

    async def _exchange(self, calls: list[RpcCall]) -> None:
        try:
            results = await remote_result(self._handle.exchange.remote(self._name, calls))
            if not (calls or results) and asyncio.current_task() is self._latest:
                raise ActorDied("It knows nothing of the calls that it was sent.")
        except Exception as error:
            self._fail_all(error)
        else:
            self._settle(results)
        finally:
            self._exchanges.discard(asyncio.current_task())
        if self._awaited and not self._exchanges:
            self._throttle.soon()

    def _settle(self, results: list[tuple[int, Any]]) -> None:
        for number, value in results:
            if (result := self._awaited.pop(number, None)) and not result.done():
                (result.set_exception if isinstance(value, Exception) else result.set_result)(value)

    def _fail_all(self, error: Exception) -> None:
        self._unsent = []
        self._settle([(number, error) for number in self._awaited])


class _Stub:
    """Turns each attribute into a function that calls the actor's method of that name."""

    def __init__(self, client: BatchedRpcClient) -> None:
        self._client = client

    def __getattr__(self, method: str) -> Any:
        return partial(self._client.call, method)


def stub(client: BatchedRpcClient, kind: type[Actor]) -> Actor:
    """Returns a stand-in for a remote actor of class `kind`, so that mypy checks calls against the class's own methods.

    It serves the methods that are `async` and take one argument, as in `await stub(client, Sandbox).run(calls)`.
    """
    return cast(Actor, _Stub(client))

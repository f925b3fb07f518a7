"""The base class of the actors in pools, and the errors by which their callers learn of a death."""

import asyncio
import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from counterturn.actors.rpc.frames import Frames
from counterturn.actors.rpc.process import collect_by_the_clock
from counterturn.actors.rpc.server import CANCEL, BatchedRpcServer, RpcCall, SocketRpcServer
from counterturn.envs.core.errors import InputError, RunError

T = TypeVar("T")


class ActorDied(Exception):
    """The actor died, or has been restarted and has lost the state that the call needs."""


class ObjectLost(Exception):
    """An argument of the call was in the object store of a node that died."""


class PoolActor:
    """An actor in a pool. It counts its work, and serves the batched calls of other actors.

    Ray restarts a dead actor as a new instance, which raises `ActorDied` for all work until it is started again.
    """

    _work: Counter[str] | None = None

    @property
    def work(self) -> Counter[str]:
        """Returns the counters of the actor's work, or raises `ActorDied` if it has not been started."""
        if self._work is None:
            raise ActorDied("It has been restarted.")
        return self._work

    def begin(self) -> None:
        """Marks the actor as ready for work. A subclass calls it at the end of its `start`."""
        if self._work is None:
            self._work = Counter()
            self._servers: dict[str, BatchedRpcServer] = defaultdict(BatchedRpcServer)

    def check(self) -> None:
        """Raises `ActorDied` unless the actor can work."""
        _ = self.work

    async def report(self, after: float) -> Counter[str]:
        """Waits `after` seconds, and returns the counts of tokens, turns and episodes since `start`.

        The driver keeps one such call pending, so that it learns of a death at once.
        """
        await asyncio.sleep(after)
        if after:
            collect_by_the_clock()
        self.check()
        return self.work.copy()

    async def exchange(self, caller: str, calls: Sequence[RpcCall]) -> list[tuple[int, Any]]:
        """Starts a `BatchedRpcClient`'s calls, and returns its results that are ready, each with its call's number."""
        self.check()
        server = self._servers[caller]
        self._start_calls(server, calls)
        return await server.results()

    async def attach(self, path: str) -> None:
        """Serves a `SocketRpcClient`'s calls until it closes its socket. It returns at once if that is not here."""
        self.check()
        try:
            # On another node any user could make this path, and what the socket sends is unpickled.
            if Path(path).parent.lstat().st_uid != os.geteuid():
                return
            frames = Frames(*await asyncio.open_unix_connection(path))
        except OSError:
            return
        with closing(frames):
            server = SocketRpcServer(frames)
            async for calls in frames.received():
                self.check()
                self._start_calls(server, calls)

    def _start_calls(self, server: BatchedRpcServer, calls: Sequence[RpcCall]) -> None:
        for number, method, argument in calls:
            if method == CANCEL:
                server.cancel(number)
            else:
                server.start(number, self._result(method, argument))

    async def _result(self, method: str, argument: Any) -> Any:
        """Runs one call, and returns an error in place of raising it. An unexpected one is sent as its traceback."""
        try:
            return await getattr(self, method)(argument)
        except (InputError, RunError, ActorDied) as error:
            return error
        except Exception:
            return RuntimeError(traceback.format_exc())


async def remote_result(call: Awaitable[T]) -> T:
    """Returns the result of a Ray call. It unwraps our errors, and maps Ray's to `ActorDied` or `ObjectLost`."""
    try:
        return await call
    except Exception as error:
        from ray import exceptions

        cause: Any = error
        while isinstance(cause, exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, InputError | RunError | ActorDied):
            raise cause from None
        if isinstance(cause, exceptions.RayActorError | exceptions.OutOfMemoryError | exceptions.NodeDiedError):
            raise ActorDied(str(cause)) from None
        if isinstance(cause, exceptions.ObjectLostError):
            raise ObjectLost from None
        raise

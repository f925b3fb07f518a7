"""What the actors of every pool have in common: they count their work, and they may die."""

import asyncio
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from counterturn.actors.rpc.server import CANCEL, BatchedRpcServer, RpcCall
from counterturn.envs.core.errors import InputError, RunError

T = TypeVar("T")


class ActorDied(Exception):
    """The actor died, or has been restarted and knows nothing of what it was asked."""


class ObjectLost(Exception):
    """An argument of the call was in the object store of a node that died."""


class PoolActor:
    """Ray restarts a dead actor as a new instance, which refuses all work until it is started again."""

    _work: Counter[str] | None = None

    @property
    def work(self) -> Counter[str]:
        if self._work is None:
            raise ActorDied("It has been restarted.")
        return self._work

    def begin(self) -> None:
        if self._work is None:
            self._work = Counter()
            self._mailboxes: dict[str, BatchedRpcServer] = defaultdict(BatchedRpcServer)

    def check(self) -> None:
        """Raises `ActorDied` unless the actor can work."""
        _ = self.work

    async def report(self, after: float) -> Counter[str]:
        """The tokens, turns and episodes since `start`. One such call always waits, so that a death shows at once."""
        await asyncio.sleep(after)
        self.check()
        return self.work.copy()

    async def exchange(self, caller: str, letters: Sequence[RpcCall]) -> list[tuple[int, Any]]:
        """Begins a `Courier`'s calls, and gives the results that are ready."""
        self.check()
        mailbox = self._mailboxes[caller]
        for number, method, argument in letters:
            if method == CANCEL:
                mailbox.cancel(number)
            else:
                mailbox.start(number, self._result(method, argument))
        return await mailbox.results()

    async def _result(self, method: str, argument: Any) -> Any:
        try:
            return await getattr(self, method)(argument)
        except (InputError, RunError, ActorDied) as error:
            return error
        except Exception:
            return RuntimeError(traceback.format_exc())


async def remote_result(call: Awaitable[T]) -> T:
    """The result of an actor's call, with our own errors taken out of Ray's, whose text is a traceback."""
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

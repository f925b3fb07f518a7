"""The actor that hosts a policy engine."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from counterturn.actors.inference.engine import SELF_CHECK, Engine, EngineOptions, GenerationOutput, GenerationRequest
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.rpc.actor import ActorDied, PoolActor
from counterturn.actors.weight_sync.broadcast import Manifest, Rendezvous

T = TypeVar("T")
DEAD = "Its engine has died."


def new_engine(kind: str, options: EngineOptions) -> Engine:
    if kind == "vllm":
        from counterturn.actors.inference.vllm.engine import VllmEngine

        return VllmEngine(options)
    return EmbeddedEngine(options)


class Replica(PoolActor):
    _engine: Engine
    _has_weights = False

    async def start(self, kind: str, options: EngineOptions, trained: bool) -> None:
        """A replica of a policy that is being `trained` serves nothing until it has been sent weights."""
        self._has_weights = not trained
        if self._work is not None:
            if not self._engine.dead:  # It was only out of reach.
                return
            await self._engine.close()
        self._engine = new_engine(kind, options)
        self.begin()

    def check(self) -> None:
        super().check()
        if self._engine.dead:
            raise ActorDied(DEAD)

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        if not self._has_weights:
            raise ActorDied("It has no weights yet.")
        replies = await self._ask(lambda engine: engine.generate(requests))
        if requests[0].episode != SELF_CHECK:
            self.work.update(turns=len(replies), tokens=sum(len(reply.ids) for reply in replies))
        return replies

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        await self._ask(lambda engine: engine.join(rendezvous, rank))

    async def receive(self, manifest: Manifest, version: int) -> int:
        held = await self._ask(lambda engine: engine.receive(manifest, version))
        self._has_weights = True
        return held

    async def sleep(self) -> None:
        await self._ask(lambda engine: engine.sleep())

    async def wake(self) -> None:
        await self._ask(lambda engine: engine.wake())

    async def close(self) -> None:
        await self._engine.close()

    async def _ask(self, call: Callable[[Engine], Awaitable[T]]) -> T:
        """When vLLM's process dies, some of its calls raise and some never end. Either is a loss like the actor's."""
        self.check()
        task = asyncio.ensure_future(call(engine := self._engine))
        try:
            while not (task.done() or engine.dead):
                await asyncio.wait([task], timeout=1)
            if engine.dead:
                raise ActorDied(DEAD)
            return task.result()
        finally:
            task.cancel()

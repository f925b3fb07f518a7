"""The actor that hosts a policy engine."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from counterturn.actors.inference.engine import SELF_CHECK, Engine, EngineOptions, GenerationOutput, GenerationRequest
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.rpc.actor import ActorDied, PoolActor
from counterturn.actors.weight_sync.broadcast import Manifest, Rendezvous

T = TypeVar("T")
DEAD = "Its engine has died."
BUSY = "busy_nanoseconds"
IDLE = "idle_nanoseconds"
"""The keys of a replica's work that count its time with a call to its engine under way, and its time with none."""


def new_engine(kind: str, options: EngineOptions) -> Engine:
    """Builds a vLLM engine if `kind` is `vllm`, and an embedded one otherwise."""
    if kind == "vllm":
        from counterturn.actors.inference.vllm.engine import VllmEngine

        return VllmEngine(options)
    return EmbeddedEngine(options)


class Replica(PoolActor):
    """A copy of the policy that generates. It owns one `Engine`, and reports that engine's death as its own."""

    _engine: Engine
    _has_weights = False
    _calls = 0
    """How many calls to the engine are under way."""
    _counted_until: int | None = None

    async def start(self, kind: str, options: EngineOptions, trained: bool) -> None:
        """Builds the engine, or keeps a live one. If the policy is `trained`, it serves only after a weight sync."""
        self._has_weights = not trained
        if self._work is not None:
            if not self._engine.dead:  # It was only out of reach.
                return
            await self._engine.close()
        self._engine = new_engine(kind, options)
        self.begin()

    def check(self) -> None:
        """Raises `ActorDied` unless the replica has been started and its engine is alive."""
        super().check()
        if self._engine.dead:
            raise ActorDied(DEAD)

    async def report(self, after: float) -> Counter[str]:
        """Waits `after` seconds, and returns the counts of the replica's work, with its time up to now."""
        await super().report(after)
        self._count_time()
        return self.work.copy()

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        """Returns an output for each request, and counts them as work unless they are the self-check's."""
        if not self._has_weights:
            raise ActorDied("It has no weights yet.")
        outputs = await self._call_engine(lambda engine: engine.generate(requests))
        if requests[0].episode != SELF_CHECK:
            self.work.update(turns=len(outputs), tokens=sum(len(output.ids) for output in outputs))
        return outputs

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        """Joins the process group of a weight sync, in place of any earlier one."""
        await self._call_engine(lambda engine: engine.join(rendezvous, rank))

    async def receive(self, manifest: Manifest, version: int) -> int:
        """Loads the weights that the learner is broadcasting, and returns the checksum of those that it now holds."""
        held = await self._call_engine(lambda engine: engine.receive(manifest, version))
        self._has_weights = True
        return held

    async def sleep(self) -> None:
        """Frees GPU memory for a colocated learner. No request may be in flight, or come before `wake`."""
        await self._call_engine(lambda engine: engine.sleep())

    async def wake(self) -> None:
        """Takes back the memory that `sleep` freed."""
        await self._call_engine(lambda engine: engine.wake())

    async def close(self) -> None:
        """Shuts the engine down."""
        await self._engine.close()

    async def _call_engine(self, call: Callable[[Engine], Awaitable[T]]) -> T:
        """Runs a call on the engine, and raises `ActorDied` if the engine dies meanwhile.

        It polls, because when vLLM's process dies some of its calls raise and others never end.
        """
        self.check()
        task = asyncio.ensure_future(call(engine := self._engine))
        self._count_time()
        self._calls += 1
        try:
            while not (task.done() or engine.dead):
                await asyncio.wait([task], timeout=1)
            if engine.dead:
                raise ActorDied(DEAD)
            return task.result()
        finally:
            task.cancel()
            self._count_time()
            self._calls -= 1

    def _count_time(self) -> None:
        now = time.monotonic_ns()
        self.work[BUSY if self._calls else IDLE] += now - (self._counted_until or now)
        self._counted_until = now

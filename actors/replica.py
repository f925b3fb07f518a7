"""The actor that hosts a policy engine."""

from collections.abc import Sequence

from counterturn.actors.broadcast import Manifest, Rendezvous
from counterturn.actors.embedded_engine import EmbeddedEngine
from counterturn.actors.engine import Engine, EngineOptions, Reply, Request


class Replica:
    _engine: Engine | None = None

    async def start(self, kind: str, options: EngineOptions) -> None:
        if kind == "vllm":
            from counterturn.actors.vllm_engine import VllmEngine

            self._engine = VllmEngine(options)
        else:
            self._engine = EmbeddedEngine(options)

    async def generate(self, requests: Sequence[Request]) -> list[Reply]:
        assert self._engine
        return await self._engine.generate(requests)

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        assert self._engine
        await self._engine.join(rendezvous, rank)

    async def receive(self, manifest: Manifest, version: int) -> int:
        assert self._engine
        return await self._engine.receive(manifest, version)

    async def sleep(self) -> None:
        assert self._engine
        await self._engine.sleep()

    async def wake(self) -> None:
        assert self._engine
        await self._engine.wake()

    async def close(self) -> None:
        if self._engine:
            await self._engine.close()

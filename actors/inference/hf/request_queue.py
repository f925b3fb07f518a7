"""Merges the requests of independent callers into batches, since the embedded engine has no continuous batching."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest


class _Pending(NamedTuple):
    """A request, and the future that its caller awaits."""

    request: GenerationRequest
    output: asyncio.Future[GenerationOutput]


class RequestQueue:
    """Gathers the requests that arrive while the engine is busy, and computes them together when it is free.

    It hands the engine one batch at a time, so other work, such as a weight update, waits for one batch at most. A
    caller that is cancelled, or whose request raises, affects no other caller.
    """

    def __init__(
        self,
        split: Callable[[list[GenerationRequest]], Iterable[list[GenerationRequest]]],
        compute: Callable[[list[GenerationRequest]], Awaitable[list[GenerationOutput]]],
    ) -> None:
        """`split` cuts a list of requests into batches without reordering it, and `compute` runs one batch."""
        self._split = split
        self._compute = compute
        self._waiting: list[_Pending] = []
        self._runner: asyncio.Task[None] | None = None

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        """Queues the requests, and returns their outputs in the same order."""
        entries = [_Pending(request, asyncio.get_running_loop().create_future()) for request in requests]
        self._waiting += entries
        if not self._runner or self._runner.done():
            self._runner = asyncio.create_task(self._drain())
        try:
            return await asyncio.gather(*(entry.output for entry in entries))
        finally:
            for entry in entries:
                entry.output.cancel()

    async def _drain(self) -> None:
        """Computes all that is waiting, then all that has arrived meanwhile, until the queue is empty."""
        taken: list[_Pending] = []
        try:
            while self._waiting:
                # A batch has one set of sampling settings, and an evaluation's requests arrive among training's.
                taken = sorted(self._waiting, key=lambda entry: entry.request.sampling_settings)
                self._waiting = []
                entries = iter(taken)
                for batch in self._split([entry.request for entry in taken]):
                    await self._answer(list(islice(entries, len(batch))))
        finally:  # If the engine is closed under a batch, its callers must not wait for ever.
            for entry in (*taken, *self._waiting):
                entry.output.cancel()

    async def _answer(self, entries: list[_Pending]) -> None:
        """Computes the requests that are still wanted. If they raise, it runs each alone to find the culprit."""
        wanted = [entry for entry in entries if not entry.output.done()]
        if not wanted:
            return
        try:
            outputs = await self._compute([entry.request for entry in wanted])
        except Exception as error:
            if len(wanted) == 1 and not wanted[0].output.done():
                wanted[0].output.set_exception(error)
        else:
            for entry, output in zip(wanted, outputs, strict=True):
                if not entry.output.done():
                    entry.output.set_result(output)
            return
        # This is outside the handler, whose traceback would keep the failed batch's tensors in memory.
        for entry in wanted:
            await self._answer([entry])

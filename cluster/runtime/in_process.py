"""Stands in for Ray under `--debug`: every actor lives in this process, where `breakpoint()` works."""

import asyncio
import inspect
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from counterturn.cluster.planning.capacity import Need
from counterturn.cluster.planning.placement import Placement
from counterturn.cluster.runtime.local_ray import LOOPBACK


class InProcessHost:
    """Hosts actors as plain objects. Their synchronous methods run on a thread each, and nothing is ever restarted."""

    cores = torch.get_num_threads()
    """It is read at import, while it still follows the machine and OMP_NUM_THREADS."""

    async def reserve(self, placement: Placement, wait: float) -> None:
        pass

    def spawn(self, kind: type, need: Need, *, rank: int | None = None, beside_learner: bool = False) -> Any:
        return in_process_handle(kind())

    async def locate(self, handle: Any) -> tuple[str, int]:
        return LOOPBACK, os.getpid()

    def kill(self, handle: Any, *, restart: bool = False) -> None:
        pass


def in_process_handle(actor: object) -> Any:
    """Returns a handle on an object of this process, whose methods are called as Ray's are."""
    return _Handle(actor, ThreadPoolExecutor(1))


@dataclass(frozen=True)
class _Handle:
    """Imitates Ray's actor handle."""

    actor: object
    thread: ThreadPoolExecutor

    def __getattr__(self, name: str) -> "_Method":
        return _Method(getattr(self.actor, name), self.thread)


@dataclass(frozen=True)
class _Method:
    """Imitates Ray's actor method. As on Ray, an argument that is a pending result is awaited first."""

    function: Callable[..., Any]
    thread: ThreadPoolExecutor
    num_returns: int = 1

    def options(self, num_returns: int) -> "_Method":
        return replace(self, num_returns=num_returns)

    def remote(self, *arguments: Any) -> Any:
        call = asyncio.create_task(self._call(arguments))
        if self.num_returns == 1:
            return call
        results = [asyncio.get_running_loop().create_future() for _ in range(self.num_returns)]

        def share(_: object) -> None:
            if call.cancelled() or results[0].done():
                return
            if error := call.exception():
                results[0].set_exception(error)
                return
            for result, value in zip(results, call.result(), strict=True):
                result.set_result(value)

        call.add_done_callback(share)
        return results

    async def _call(self, arguments: tuple[Any, ...]) -> Any:
        values = [await argument if isinstance(argument, asyncio.Future) else argument for argument in arguments]
        if inspect.iscoroutinefunction(self.function):
            return await self.function(*values)
        return await asyncio.get_running_loop().run_in_executor(self.thread, self.function, *values)

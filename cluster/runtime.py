"""Where actors live: in Ray, or with `--debug` in this process, where `breakpoint()` works."""

import asyncio
import inspect
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from counterturn.cluster.local_ray import environment, local_ray, loopback_only
from counterturn.envs.errors import InputError, RunError


class Host(Protocol):
    cores: int

    def spawn(self, kind: type, *, gpus: float = 0, concurrent: bool = True) -> Any:
        """A handle whose methods are called as Ray's are: `handle.method.remote(...)`."""


@dataclass(frozen=True)
class Runtime:
    host: Host
    deadline: float | None
    """Seconds that any wait may take. None under a debugger."""
    scratch: Path
    """A folder that every actor sees, and that ends with the run."""

    async def wait(self, what: str, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        try:
            async with asyncio.timeout(self.deadline) as deadline:
                return await asyncio.gather(*calls)
        except Exception as error:
            if deadline.expired():
                raise RunError(f"{what} took more than deadline={self.deadline} seconds.") from None
            # Ray wraps an actor's error in one whose text is the traceback.
            cause: Any = error
            while getattr(cause, "cause", None):
                cause = cause.cause
            if isinstance(cause, InputError | RunError):
                raise cause from None
            raise


@contextmanager
def start_runtime(deadline: float, debug: bool) -> Iterator[Runtime]:
    with (
        tempfile.TemporaryDirectory(prefix="counterturn-") as scratch,
        environment(loopback_only()) if debug else local_ray(Path(scratch)) as ray,
    ):
        yield Runtime(ray or _Foreground(), None if debug else deadline, Path(scratch))


class _Foreground:
    cores = os.cpu_count() or 1

    def spawn(self, kind: type, *, gpus: float = 0, concurrent: bool = True) -> Any:
        return _Handle(kind(), ThreadPoolExecutor(1))


@dataclass(frozen=True)
class _Handle:
    actor: object
    thread: ThreadPoolExecutor

    def __getattr__(self, name: str) -> "_Method":
        return _Method(getattr(self.actor, name), self.thread)


@dataclass(frozen=True)
class _Method:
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

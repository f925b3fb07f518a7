"""Chooses where actors run, and bounds every wait for them by a deadline."""

import asyncio
import inspect
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.cluster.planning.capacity import Capacity, Need, this_machine
from counterturn.cluster.planning.placement import Placement
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.in_process import InProcessHost
from counterturn.cluster.runtime.local_ray import environment, local_ray, loopback_only
from counterturn.cluster.runtime.ray_host import RayHost, cluster_capacity
from counterturn.cluster.runtime.ray_session import SessionHost
from counterturn.envs.core.errors import InputError, RunError

T = TypeVar("T")


class Host(Protocol):
    """Creates and kills actors: on a local Ray, on a cluster, or in this process."""

    cores: int

    async def reserve(self, placement: Placement, wait: float) -> None:
        """Makes sure that the whole plan fits, and reserves the learner's resources."""

    def spawn(self, kind: type, need: Need, *, rank: int | None = None, beside_learner: bool = False) -> Any:
        """Creates an actor, and returns a handle with Ray's interface for a client in `clients.py` to wrap.

        A `rank` takes one call at a time, and stays dead. Any other actor is restarted.
        """

    async def locate(self, handle: Any) -> tuple[str, int]:
        """Waits until the actor has a process, and returns its node and process id."""

    def kill(self, handle: Any, *, restart: bool = False) -> None:
        """Ends the actor's process, and with `restart` lets Ray start a new one."""


class Stuck(Exception):
    """Stands for the result of a call that did not end after another in the same collective had failed."""


class DeadlineExceeded(RunError):
    """Raised when a wait takes longer than the recipe's `deadline`."""


@dataclass(frozen=True)
class Runtime:
    """The host of a run's actors, with the time limits for calls to them."""

    host: Host
    deadline: float | None
    """Seconds that any wait may take. None under a debugger."""
    scratch: Path
    """A folder that every actor sees, and that ends with the run."""
    patience: float = 60
    """Seconds that a healthy actor may take to answer."""
    on_cluster: bool = False

    def capacity(self) -> Capacity:
        """Returns the cores and GPUs that the cluster, or this machine, has now."""
        return cluster_capacity() if self.on_cluster else this_machine()

    async def wait(self, what: str, calls: Iterable[Awaitable[T]]) -> list[T]:
        """Returns the calls' results, or raises `DeadlineExceeded` with a message that begins with `what`."""
        calls = list(calls)
        try:
            async with asyncio.timeout(self.deadline) as deadline:
                return await asyncio.gather(*map(remote_result, calls))
        except TimeoutError:
            if deadline.expired():
                raise DeadlineExceeded(f"{what} took more than deadline={self.deadline} seconds.") from None
            raise
        except asyncio.CancelledError:
            for call in calls:
                if inspect.iscoroutine(call) and inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                    call.close()  # Python would warn that it was never awaited.
            raise

    async def wait_collective(
        self,
        what: str,
        calls: Iterable[Awaitable[Any]],
        *,
        past_deaths: bool,
        abort: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Returns each call's result or exception, for calls that wait for each other.

        When one dies the others fail too, and may be heard from first. So after a failure the rest get `patience`
        seconds, which a death cuts short unless the survivors matter: `past_deaths`. `abort` is called as soon as a
        call fails or the wait is given up, to free those that would wait for ever.
        """
        tasks = [asyncio.ensure_future(remote_result(call)) for call in calls]
        decisive = (InputError, RunError) if past_deaths else (InputError, RunError, ActorDied)
        loop = asyncio.get_running_loop()
        try:
            try:
                await self.wait(what, [asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)])
            finally:
                if not all(task.done() and not task.cancelled() and not task.exception() for task in tasks):
                    abort()
            until = loop.time() + self.patience
            while (pending := [task for task in tasks if not task.done()]) and loop.time() < until:
                if any(task.done() and isinstance(task.exception(), decisive) for task in tasks):
                    break
                await asyncio.wait(pending, timeout=until - loop.time(), return_when=asyncio.FIRST_COMPLETED)
            results = [(task.exception() or task.result()) if task.done() else Stuck() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
        for result in results:
            if isinstance(result, InputError | RunError):
                raise result
        return results


@contextmanager
def start_runtime(plan: Plan, debug: bool = False, shared: Path | None = None) -> Iterator[Runtime]:
    """Joins the cluster, starts a local Ray, or with `debug` uses this process.

    Training on a cluster needs `shared`, a folder that all its nodes see.
    """
    recipe = plan.recipe
    patience = recipe.cluster.patience
    parent = shared if plan.on_cluster else None
    with tempfile.TemporaryDirectory(prefix="counterturn-", dir=parent, ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        if plan.on_cluster:
            with closing(SessionHost()) as host:
                yield Runtime(host, recipe.deadline, scratch, patience, on_cluster=True)
        elif debug:
            with environment(loopback_only()):
                yield Runtime(InProcessHost(), None, scratch, patience)
        else:
            with local_ray(scratch):
                yield Runtime(RayHost(), recipe.deadline, scratch, patience)

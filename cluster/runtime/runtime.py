"""Where actors live, and how the driver waits for them."""

import asyncio
import tempfile
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.cluster.planning.capacity import Capacity, Need, this_machine
from counterturn.cluster.planning.placement import Placement
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.in_process import InProcessHost
from counterturn.cluster.runtime.local_ray import environment, local_ray, loopback_only
from counterturn.cluster.runtime.ray_host import RayHost, cluster_capacity
from counterturn.cluster.runtime.ray_session import SessionHost
from counterturn.envs.core.errors import InputError, RunError


class Host(Protocol):
    cores: int

    async def reserve(self, placement: Placement, wait: float) -> None:
        """Makes sure that the whole plan fits, and holds the learner's share."""

    def spawn(self, kind: type, need: Need, *, rank: int | None = None, beside_learner: bool = False) -> Any:
        """A handle whose methods are called as Ray's are: `handle.method.remote(...)`.

        A `rank` takes one call at a time, and stays dead. Any other actor is restarted.
        """

    async def locate(self, handle: Any) -> tuple[str, int]:
        """Waits until the actor has a process, and gives its node and id."""

    def kill(self, handle: Any, *, restart: bool = False) -> None: ...


class Stuck(Exception):
    """In place of the result of a call that did not end after one beside it had failed."""


class DeadlineExceeded(RunError):
    """Raised when a wait takes longer than the recipe's `deadline`."""


@dataclass(frozen=True)
class Runtime:
    host: Host
    deadline: float | None
    """Seconds that any wait may take. None under a debugger."""
    scratch: Path
    """A folder that every actor sees, and that ends with the run."""
    patience: float = 60
    on_cluster: bool = False

    def capacity(self) -> Capacity:
        return cluster_capacity() if self.on_cluster else this_machine()

    async def wait(self, what: str, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        try:
            async with asyncio.timeout(self.deadline) as deadline:
                return await asyncio.gather(*map(remote_result, calls))
        except TimeoutError:
            if deadline.expired():
                raise DeadlineExceeded(f"{what} took more than deadline={self.deadline} seconds.") from None
            raise

    async def settle(self, what: str, calls: Iterable[Awaitable[Any]], *, past_deaths: bool) -> list[Any]:
        """Each call's result or exception, for calls that wait for each other.

        When one dies the others fail too, and may be heard from first. So after a failure the rest get `patience`
        seconds, which a death cuts short unless the survivors matter: `past_deaths`.
        """
        tasks = [asyncio.ensure_future(remote_result(call)) for call in calls]
        decisive = (InputError, RunError) if past_deaths else (InputError, RunError, ActorDied)
        loop = asyncio.get_running_loop()
        try:
            await self.wait(what, [asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)])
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
    """Training on a cluster needs `shared`, a folder that all its nodes see."""
    recipe, patience, parent = plan.recipe, plan.recipe.cluster.patience, shared if plan.on_cluster else None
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

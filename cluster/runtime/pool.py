"""Keeps one pool of identical actors running. Ray restarts a dead process, and the pool starts the actor in it."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.cluster.config.schema import ClusterOptions
from counterturn.cluster.runtime.clients import RemoteActor, RemotePoolActor
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
CLOSING_SECONDS = 10
RETRY_SECONDS = 3
LATE_SECONDS = 120
KILL_SECONDS = 30
"""Ray asks a process to exit, and sends SIGKILL a few seconds later."""

AnyClient_co = TypeVar("AnyClient_co", bound=RemoteActor, covariant=True)
Client = TypeVar("Client", bound=RemotePoolActor)
State = Literal["waiting", "starting", "serving", "draining"]
"""An actor is `waiting` for a node and a process. A replica is `starting` until it has passed its self-check."""


@dataclass(eq=False)
class Actor(Generic[AnyClient_co]):
    """The driver's record of one actor. Only its pool, or the learner group, changes it."""

    number: int
    client: AnyClient_co
    state: State = "waiting"
    started: bool = False
    deaths: int = 0
    failed_starts: int = 0
    """How often it has died since it last served."""
    node: str | None = None
    pid: int | None = None
    work: Counter[str] = field(default_factory=Counter)
    reported: Counter[str] = field(default_factory=Counter)
    """The part of `work` that it has done since its last restart."""

    @property
    def name(self) -> str:
        """A name that changes with each restart."""
        return f"{self.number}.{self.deaths}"

    @property
    def handle(self) -> Any:
        """Ray's handle, which other actors use to call this one."""
        return self.client.handle


@dataclass(kw_only=True)
class Pool(Generic[Client]):
    """Owns the actors of one kind: it starts them, watches them, replaces the dead and retires the surplus."""

    noun: str
    size: int
    runtime: Runtime
    spawn: Callable[[], Client]
    start: Callable[[Client], Awaitable[None]]
    changed: Callable[[], None]
    """Is called whenever an actor's state changes."""
    drained: Callable[[], Awaitable[None]]
    """Returns once no work that began before the call is left."""
    options: ClusterOptions
    serves_at_once: bool = True
    """If False, a started actor serves only once it has been passed to `admit`."""
    is_spent: Callable[[Counter[str]], bool] = lambda _: False
    """Whether an actor that has done this work gives way to a fresh one."""
    longest_silence: float | None = None
    """Seconds after which an actor that does not answer is killed and replaced."""
    actors: list[Actor[Client]] = field(default_factory=list)
    work: Counter[str] = field(default_factory=Counter)
    """Tokens, turns, episodes and `restarts`, of the actors that have left too."""

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        self._supervisors: dict[Actor[Client], asyncio.Task[None]] = {}
        self._tasks: asyncio.TaskGroup | None = None
        self._any_started = False

    def open(self, tasks: asyncio.TaskGroup) -> None:
        """Spawns the actors, and watches each in a task of `tasks`."""
        self._tasks = tasks
        self.resize(self.size)

    def serving(self) -> list[Actor[Client]]:
        """Returns the actors that take work."""
        return [actor for actor in self.actors if actor.state == "serving"]

    def started(self) -> list[Actor[Client]]:
        """Returns the actors that have started and are not leaving, which includes replicas with no weights yet."""
        return [actor for actor in self.actors if actor.started and actor.state != "draining"]

    def resize(self, size: int) -> None:
        """Spawns or retires actors to reach `size`. One that is retired finishes its work first."""
        self.size = size
        if not self._tasks:
            return
        staying = [actor for actor in self.actors if actor.state != "draining"]
        for actor in sorted(staying, key=lambda actor: actor.state != "serving")[size:]:
            self._dismiss(actor)
        for _ in range(size - len(staying)):
            self.actors.append(actor := Actor(next(self._numbers), self.spawn()))
            self._supervisors[actor] = self._tasks.create_task(self._keep(actor))
        self.changed()

    def admit(self, actor: Actor[Client]) -> None:
        """Lets a started actor take work."""
        if actor.started and actor.state == "starting":
            actor.state, actor.failed_starts = "serving", 0
            self.changed()

    def replace(self, actor: Actor[Client]) -> None:
        """Kills an actor that is alive but of no use, so that Ray restarts it."""
        self.runtime.host.kill(actor.handle, restart=actor.state != "draining")
        self._withdraw(actor)

    async def count(self) -> None:
        """Brings `work` up to date, without waiting for the actors' next reports."""

        async def ask(actor: Actor[Client]) -> None:
            self._note_work(actor, await remote_result(actor.client.report(0)))

        await asyncio.gather(*(ask(actor) for actor in self.actors if actor.started))

    async def close(self) -> None:
        """Closes and kills every actor."""
        self._tasks = None
        for supervisor in self._supervisors.values():
            supervisor.cancel()
        await asyncio.gather(*map(self._end, self.actors))

    async def _keep(self, actor: Actor[Client]) -> None:
        """Starts an actor again after each death, until it is retired."""
        while actor.state != "draining":
            try:
                await self._supervise(actor)
            except ActorDied as loss:
                self._withdraw(actor)
                if actor.state == "waiting":
                    self._note_death(actor, str(loss))

    def _note_death(self, actor: Actor[Client], cause: str) -> None:
        actor.deaths += 1
        actor.failed_starts += 1
        name = f"{self.noun} {actor.number}"
        if actor.failed_starts <= self.options.max_restarts:
            self.work["restarts"] += 1
            logger.warning(f"{name} died on {actor.node}, and is being replaced.")
            return
        most = f"cluster.max_restarts={self.options.max_restarts}"
        message = f"{name} died {actor.failed_starts} times in a row, more than {most}."
        if not self.serving():
            raise RunError(f"{message} The last cause: {cause}")
        logger.warning(f"{message} The pool goes on without it.")
        self.size -= 1
        self._dismiss(actor)

    async def _supervise(self, actor: Actor[Client]) -> None:
        """Starts an actor and polls its counts, until it dies and this raises `ActorDied`."""
        late = max(self.options.wait, LATE_SECONDS)
        complaint = f"{self.noun} {actor.number} has found no free node in {late:g} s, and goes on waiting."

        def overdue() -> None:
            logger.warning(complaint)
            if actor.deaths:  # Ray also reports a frozen process as lost, and restarts it only once it is killed.
                self.replace(actor)

        timer = asyncio.get_running_loop().call_later(late, overdue)
        try:
            actor.node, actor.pid = await remote_result(self.runtime.host.locate(actor.handle))
        finally:
            timer.cancel()
        if actor.state == "draining":
            return
        actor.state = "starting"
        await self._start(actor)
        actor.reported = await self._report(actor, 0)
        actor.started = self._any_started = True
        if self.serves_at_once:
            self.admit(actor)
        self.changed()
        while True:
            self._note_work(actor, await self._report(actor, REPORT_SECONDS))
            if self.is_spent(actor.reported) and actor in self.serving():
                self._dismiss(actor)
                self.resize(self.size)

    async def _report(self, actor: Actor[Client], after: float) -> Counter[str]:
        """Asks an actor for its counts. If it stays silent for too long, kills it and raises `ActorDied`."""
        call: asyncio.Task[Counter[str]] = asyncio.create_task(remote_result(actor.client.report(after)))
        try:
            # Silence is counted in ticks, so that time in which the driver itself was suspended counts as one.
            for seconds in itertools.count():
                if self.longest_silence and seconds >= after + self.longest_silence:
                    break
                if (await asyncio.wait([call], timeout=1))[0]:
                    return call.result()
            logger.warning(f"{self.noun} {actor.number} has not answered in {self.longest_silence:g} s, and is killed.")
            self.replace(actor)
            with suppress(ActorDied, TimeoutError):  # The call fails once the process is gone.
                await asyncio.wait_for(call, KILL_SECONDS)
            raise ActorDied("It did not answer.")
        finally:
            call.cancel()

    def _note_work(self, actor: Actor[Client], work: Counter[str]) -> None:
        for total in (actor.work, self.work):
            total.update(work - actor.reported)
        actor.reported |= work

    async def _start(self, actor: Actor[Client]) -> None:
        """Starts an actor. Once any has started, a failure is blamed on the node and counts as a death."""
        try:
            await self.runtime.wait(f"Starting {self.noun.lower()} {actor.number}", [self.start(actor.client)])
        except Exception as error:
            if isinstance(error, ActorDied) or not (self._any_started and self.runtime.deadline):
                raise
            logger.warning(f"{self.noun} {actor.number} did not start on {actor.node}: {error}")
            self.replace(actor)
            await asyncio.sleep(RETRY_SECONDS)
            raise ActorDied(str(error)) from None

    def _dismiss(self, actor: Actor[Client]) -> None:
        actor.state = "draining"
        if self._tasks:
            self._tasks.create_task(self._retire(actor))

    def _withdraw(self, actor: Actor[Client]) -> None:
        actor.started, actor.state = False, "draining" if actor.state == "draining" else "waiting"
        self.changed()

    async def _retire(self, actor: Actor[Client]) -> None:
        await self.drained()
        self._supervisors.pop(actor).cancel()
        await self._end(actor)
        self.actors.remove(actor)

    async def _end(self, actor: Actor[Client]) -> None:
        if actor.started:
            with suppress(Exception):  # It may have died, and a user's `close` may raise.
                await asyncio.wait_for(remote_result(actor.client.close()), CLOSING_SECONDS)
        self.runtime.host.kill(actor.handle)

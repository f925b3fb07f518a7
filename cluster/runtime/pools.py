"""Keeps the replicas, sandboxes, rollout workers, scorers and helper LLMs running."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from counterturn.actors.inference.actor import Replica
from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.roles import pool_of, role_groups
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.actors.rpc.registry import Endpoints
from counterturn.actors.sandbox.actor import Sandbox
from counterturn.actors.scorer.actor import POOLS, ScorerHost
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.clients import (
    RemoteLLM,
    RemotePoolActor,
    RemoteReplica,
    RemoteSandbox,
    RemoteScorer,
    RemoteWorker,
)
from counterturn.cluster.runtime.gpu_sizes import require_gpu_memory
from counterturn.cluster.runtime.pool import Actor, Client, Pool
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.runtime.startup import ActorStarter
from counterturn.envs.core.errors import require, suggest

LEAST_SILENCE = 5
"""Seconds that even a busy machine's actors get to answer."""
NOUNS = {"replicas": "Replica", "frozen": "Frozen replica", "workers": "Worker", "sandboxes": "Sandbox"}
NOUNS |= {POOLS[False]: "Scorer", POOLS[True]: "Learned scorer"}


class ActorPools:
    """Owns the life cycle of every actor but the learner's, and tells the actors where to reach each other.

    `last_checkpoint` gives the folder from which a learned scorer starts.
    """

    def __init__(self, plan: Plan, runtime: Runtime, last_checkpoint: Callable[[], Path | None] = lambda: None) -> None:
        self._plan = plan
        self._runtime = runtime
        self.change: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done at the next change of an actor's state."""
        self._revisions = itertools.count(1)
        self._uses: set[asyncio.Future[None]] = set()
        self._opened = False
        self._was_ready = False
        self._asleep: list[RemoteReplica] = []
        self._checking = asyncio.Lock()
        self._checks_begun = 0
        self._checks_done = 0

        self.by_name: dict[str, Pool[Any]] = {}
        start = ActorStarter(plan, runtime, self.by_name, last_checkpoint)
        self.policies: dict[str, Pool[RemoteReplica]] = {
            name: self._add(name, Replica, RemoteReplica, partial(start.replica, name))
            for name in ("replicas", "frozen")
            if name in plan.placement.sizes
        }
        self.replicas = self.policies["replicas"]
        self.workers = self._add("workers", Worker, RemoteWorker, start.worker)
        self.sandboxes = self._add("sandboxes", Sandbox, RemoteSandbox, start.sandbox)
        self.scorers = {
            name: self._add(name, ScorerHost, RemoteScorer, partial(start.scorer, learned))
            for learned, name in POOLS.items()
            if name in plan.placement.sizes
        }
        self.llms = {
            name: self._add(name, LLMServer, RemoteLLM, partial(start.llm, name, roles))
            for name, roles in role_groups(plan.recipe.roles).items()
        }

    def _add(
        self, name: str, kind: type, client: Callable[[Any], Client], start: Callable[[Client], Awaitable[None]]
    ) -> Pool[Client]:
        placement = self._plan.placement
        recycle = self._plan.recipe.rollout.recycle
        recycles = kind is Sandbox and self._runtime.deadline is not None
        colocated = placement.colocated and name == "replicas"
        pool = self.by_name[name] = Pool(
            noun=NOUNS.get(name, name),
            size=placement.sizes[name],
            runtime=self._runtime,
            spawn=lambda: client(self._runtime.host.spawn(kind, placement.needs[name], beside_learner=colocated)),
            start=start,
            changed=self._changed,
            drained=self._drained,
            options=self._plan.recipe.cluster,
            serves_at_once=not (kind is Replica and placement.sizes["learner"]),
            is_spent=lambda work: recycles and (work["hung"] > 0 or 0 < recycle <= work["episodes"]),
            longest_silence=self._longest_silence(kind),
        )
        return pool

    def _longest_silence(self, kind: type) -> float | None:
        """Returns the seconds after which a silent actor is killed. Under `--debug` none ever is."""
        deadline, patience = self._runtime.deadline, self._runtime.patience
        step_deadline = self._plan.recipe.rollout.step_deadline
        if not deadline:
            return None
        if kind is Sandbox:  # An async environment that never yields keeps its sandbox from noticing the deadline.
            return step_deadline + patience
        # Workers and scorers run a method's code on their event loop, while engines compute on another thread.
        seconds = patience + (step_deadline if kind in (Worker, ScorerHost) else 0)
        return max(LEAST_SILENCE, min(seconds, deadline / 2))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Reserves the plan's resources, and stops every actor at the end. `open` starts them.

        A pool that cannot be kept up ends the block with its error.
        """
        await self._runtime.host.reserve(self._plan.placement, self._plan.recipe.cluster.wait)
        if self._plan.on_cluster and self._plan.recipe.cluster.wait:  # An autoscaler's GPUs may have come only now.
            await asyncio.to_thread(require_gpu_memory, self._plan)
        try:
            async with asyncio.TaskGroup() as self._tasks:
                announcing = self._tasks.create_task(self._keep_announcing())
                try:
                    yield
                finally:
                    announcing.cancel()
                    await asyncio.gather(*(pool.close() for pool in self.by_name.values()))
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    def open(self) -> None:
        """Begins to start the actors, without waiting for them."""
        if not self._opened:
            self._opened = True
            for pool in self.by_name.values():
                pool.open(self._tasks)

    async def wait_ready(self) -> None:
        """Waits until every actor has started, since what shares a batch depends on their number.

        Only the first call waits. After that, a run goes on with the actors that it has. Every call wakes the replicas
        that a lost learner has left asleep.
        """
        self.open()
        await self._wake()
        if not self._was_ready:
            sizes = {name: pool.size for name, pool in self.by_name.items()}
            ready = self.until(
                lambda: all(len(pool.started()) >= min(sizes[name], pool.size) for name, pool in self.by_name.items())
            )
            await self._runtime.wait("Starting the replicas, sandboxes and workers", [ready])
            self._was_ready = True
            await self.announce()

    @asynccontextmanager
    async def offloaded(self) -> AsyncIterator[None]:
        """Puts the replicas to sleep for the block, so that a colocated learner has the GPU's memory.

        An error leaves them asleep. The learner may still hold the memory, and their failure to wake would hide why.
        """
        self._asleep = [actor.client for actor in self.replicas.started()]
        await self.call_all("The replicas' sleep", [replica.sleep() for replica in self._asleep])
        yield
        await self._wake()

    async def _wake(self) -> None:
        replicas, self._asleep = self._asleep, []
        await self.call_all("The replicas' wake", [replica.wake() for replica in replicas])

    def resize(self, sizes: Mapping[str, int]) -> None:
        """Scales the named pools, or raises `InputError` and changes none."""
        placement, roles = self._plan.placement, self._plan.recipe.roles
        for name in sizes:
            known = [*self.by_name, *roles]
            require(name in known, f"There is no pool {name!r}. {suggest(name, dict.fromkeys(known))}")
            require(not (name in roles and roles[name].url), f"{name} is behind a URL, and has no replicas.")
        require(sizes.get(POOLS[True], 1) == 1, "The learned scorers have one actor, which holds their weights.")
        sizes = {pool_of(roles).get(name, name): size for name, size in sizes.items()}
        wanted = placement.sizes | {name: pool.size for name, pool in self.by_name.items()} | dict(sizes)
        require(
            not placement.colocated or wanted["replicas"] == 1,
            "This run's one replica shares its GPU with the learner. Resume it with rollout.share_gpu=false for more.",
        )
        if any(size > self.by_name[name].size for name, size in sizes.items()):
            waits = self._plan.recipe.cluster.wait > 0
            self._runtime.capacity().require_room(placement.actors(wanted), placement.parts(wanted), waits)
        for name, size in sizes.items():
            self.by_name[name].resize(size)

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits until a condition on the actors' states holds."""
        while not condition():
            await asyncio.wait([self.change])

    async def call_all(self, what: str, calls: Iterable[Awaitable[object]]) -> bool:
        """Waits for calls that an actor's death makes needless, and returns whether all were answered."""

        async def answered(call: Awaitable[object]) -> bool:
            with suppress(ActorDied):
                await remote_result(call)
                return True
            return False

        return all(await self._runtime.wait(what, map(answered, calls)))

    async def announce(self) -> None:
        """Tells the workers which replicas, scorers and sandboxes serve, and the sandboxes which helper LLMs do."""
        revision = next(self._revisions)

        def endpoints(*pools: str) -> Endpoints:
            serving = {name: self.by_name[name].serving() for name in pools}
            handles = {name: {actor.name: actor.handle for actor in serving[name]} for name in pools}
            return Endpoints(revision, handles, sockets=self._runtime.deadline is not None)

        for_workers = endpoints(*self.policies, *self.scorers, "sandboxes")
        calls = [actor.client.use(for_workers) for actor in self.workers.actors if actor.started]
        if self.llms:
            calls += [actor.client.use(endpoints(*self.llms)) for actor in self.sandboxes.actors if actor.started]
        await self.call_all("Reaching the workers", calls)

    async def health_check(self) -> None:
        """Returns once the workers know of no actor that is dead, so that the next loss is a new one.

        One death takes many groups. Their callers share a check, as long as it began after they asked.
        """

        def serving() -> list[Actor[RemotePoolActor]]:
            return [actor for pool in self.by_name.values() for actor in pool.serving()]

        asked_after = self._checks_begun
        async with self._checking:
            if self._checks_done > asked_after:
                return
            self._checks_begun += 1
            while not await self.call_all("Reaching the pools", [actor.client.report(0) for actor in serving()]):
                await asyncio.sleep(0.1)
            await self.announce()
            self._checks_done = self._checks_begun

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps every actor that serves now from being retired before the block ends."""
        self._uses.add(use := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._uses.remove(use)
            use.set_result(None)

    async def drain(self) -> None:
        """Waits for the `in_use` blocks that have begun."""
        if self._uses:
            await asyncio.wait(set(self._uses))

    async def _drained(self) -> None:
        await self.announce()
        await self.drain()

    def _changed(self) -> None:
        self.change.set_result(None)
        self.change = asyncio.get_running_loop().create_future()

    async def _keep_announcing(self) -> None:
        while True:
            change = self.change
            await self.announce()
            await asyncio.wait([change])

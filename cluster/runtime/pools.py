"""The driver's side of the replicas, sandboxes, rollout workers, scorers and helper LLMs."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from counterturn.actors.inference.actor import Replica
from counterturn.actors.inference.engine import EngineOptions
from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.roles import RoleGroup, pool_of, role_groups
from counterturn.actors.rollout.worker import Worker
from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.actors.rpc.registry import Endpoints
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.scorer.actor import POOLS, ScorerHost, ScorerOptions
from counterturn.cluster.config.llm_section import engine_options
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.pool import Pool
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.envs.core.errors import require, suggest

MOST_THREADS = 8
"""Models that are small enough for a CPU get slower with more."""
LEAST_SILENCE = 5
"""Seconds that even a busy machine's actors get to answer."""
NOUNS = {"replicas": "Replica", "frozen": "Frozen replica", "workers": "Worker", "sandboxes": "Sandbox"}
NOUNS |= {POOLS[False]: "Scorer", POOLS[True]: "Learned scorer"}


def threads_for(plan: Plan, runtime: Runtime, own_kind: int, other_kind: int) -> int:
    """CPU threads for one of `own_kind` processes. Replicas and ranks share the cores only where they overlap."""
    busy = own_kind + (other_kind if plan.placement.max_lag else 0)
    return max(1, min(MOST_THREADS, runtime.host.cores // busy))


class ActorPools:
    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._plan, self._runtime, placement = plan, runtime, plan.placement
        self._ranks = placement.sizes["learner"]
        self.change: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done at the next change of an actor's state."""
        self._revisions = itertools.count(1)
        self._uses: set[asyncio.Future[None]] = set()
        self._opened = self._was_whole = False
        self.checkpoint: Path | None = None
        """What learned scorers start from."""
        self._write_log = plan.data.watch(runtime.scratch)

        def pool(name: str, kind: type, start: Callable[[Any], Awaitable[None]]) -> Pool:
            beside = placement.shared and name == "replicas"
            return Pool(
                noun=NOUNS.get(name, name),
                size=placement.sizes[name],
                runtime=runtime,
                spawn=partial(runtime.host.spawn, kind, placement.needs[name], beside_learner=beside),
                start=start,
                changed=self._changed,
                drained=self._drained,
                options=plan.recipe.cluster,
                serves_at_once=not (kind is Replica and self._ranks),
            )

        self.policies: dict[str, Pool] = {
            name: pool(name, Replica, partial(self._start_replica, name))
            for name in ("replicas", "frozen")
            if name in placement.sizes
        }
        self.replicas = self.policies["replicas"]
        self.workers = pool("workers", Worker, self._start_worker)
        self.sandboxes = pool("sandboxes", Sandbox, self._start_sandbox)
        self.helpers = {
            name: pool(name, LLMServer, partial(self._start_helper, name, cast))
            for name, cast in role_groups(plan.recipe.roles).items()
        }
        self.scorers = {
            name: pool(name, ScorerHost, partial(self._start_scorer, learned))
            for learned, name in POOLS.items()
            if name in placement.sizes
        }
        self.by_name = {**self.policies, "workers": self.workers, "sandboxes": self.sandboxes}
        self.by_name |= self.scorers | self.helpers
        if runtime.deadline:
            rollout = plan.recipe.rollout
            for name, own in self.by_name.items():
                # Workers and scorers run a method's code on their event loop, where engines compute beside it.
                seconds = runtime.patience + rollout.step_deadline * (name == "workers" or name in self.scorers)
                own.longest_silence = max(LEAST_SILENCE, min(seconds, runtime.deadline / 2))
            self.sandboxes.is_spent = lambda work: work["hung"] > 0 or 0 < rollout.recycle <= work["episodes"]
            # An async environment that never yields keeps its sandbox from noticing the deadline.
            self.sandboxes.longest_silence = rollout.step_deadline + runtime.patience

    async def _start_replica(self, name: str, handle: Any) -> None:
        recipe, placement = self._plan.recipe, self._plan.placement
        processes = sum(pool.size for pool in self.policies.values()) * recipe.rollout.tensor_parallel
        engine = EngineOptions(
            path=recipe.model.path,
            device=placement.device,
            dtype=recipe.model.compute_dtype(placement.device),
            max_context=self._plan.max_context,
            threads=threads_for(self._plan, self._runtime, processes, self._ranks),
            transport=placement.transport,
            lora=recipe.learner.lora if self._ranks else None,
            max_lag=placement.max_lag,
            tensor_parallel=recipe.rollout.tensor_parallel,
            gpu_memory=placement.gpu_memory,
            sleeps=placement.shared and name == "replicas",
            images=recipe.model.images,
            patience=self.policies[name].longest_silence,
        )
        await handle.start.remote(recipe.rollout.engine, engine, self._ranks > 0)

    async def _start_worker(self, handle: Any) -> None:
        recipe, methods = self._plan.recipe, self._plan.recipe.credit_pipeline
        asking = {name: recipe.methods[name] for name in (*methods.requiring("fork"), *methods.examining)}
        await handle.start.remote(recipe.model, recipe.rollout.engine == "embedded", asking)

    async def _start_scorer(self, learned: bool, handle: Any) -> None:
        recipe, processes = self._plan.recipe, sum(pool.size for pool in self.scorers.values())
        options = ScorerOptions(
            methods={name: recipe.methods[name] for name in recipe.credit_pipeline.examining},
            learned=learned,
            device="cuda" if self._plan.placement.needs[POOLS[learned]].gpus else "cpu",
            threads=threads_for(self._plan, self._runtime, processes, self._ranks + self.replicas.size),
        )
        await handle.start.remote(options, loaded := self.checkpoint)
        while learned and loaded != self.checkpoint:  # A newer one may have taken its place before it was read.
            await handle.restore.remote(loaded := self.checkpoint)

    async def _start_sandbox(self, handle: Any) -> None:
        recipe, apart = self._plan.recipe, self._runtime.deadline is not None
        environments = {name: part.plugin for name, part in recipe.environments.items()}
        deadline = recipe.rollout.step_deadline if apart else None
        options = SandboxOptions(environments, deadline, pool_of(recipe.roles), apart, write_log=self._write_log)
        await handle.start.remote(options)

    async def _start_helper(self, name: str, cast: RoleGroup, handle: Any) -> None:
        device = "cuda" if self._plan.placement.needs[name].gpus else "cpu"
        threads = threads_for(self._plan, self._runtime, self.helpers[name].size, self._ranks + self.replicas.size)
        engine = engine_options(cast, device, threads)
        await handle.start.remote(cast, engine and replace(engine, patience=self.helpers[name].longest_silence))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A pool that cannot be kept up ends the body with its error. The actors come with `open`."""
        await self._runtime.host.reserve(self._plan.placement, self._plan.recipe.cluster.wait)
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
        if not self._opened:
            self._opened = True
            for pool in self.by_name.values():
                pool.open(self._tasks)

    async def whole(self) -> None:
        """A run begins with every actor, since what shares a batch depends on their number. Later it makes do."""
        self.open()
        if not self._was_whole:
            sizes = {name: pool.size for name, pool in self.by_name.items()}
            whole = self.until(
                lambda: all(len(own.started()) >= min(sizes[name], own.size) for name, own in self.by_name.items())
            )
            await self._runtime.wait("Starting the replicas, sandboxes and workers", [whole])
            self._was_whole = True
            await self.announce()

    @asynccontextmanager
    async def offloaded(self) -> AsyncIterator[None]:
        """The replicas leave their GPU's memory to the learner."""
        sleepers = [actor.handle for actor in self.replicas.started()]
        await self.tell("The replicas' sleep", [own.sleep.remote() for own in sleepers])
        try:
            yield
        finally:
            await self.tell("The replicas' wake", [own.wake.remote() for own in sleepers])

    def resize(self, sizes: Mapping[str, int]) -> None:
        placement, roles = self._plan.placement, self._plan.recipe.roles
        for name in sizes:
            known = [*self.by_name, *roles]
            require(name in known, f"There is no pool {name!r}. {suggest(name, dict.fromkeys(known))}")
            require(not (name in roles and roles[name].url), f"{name} is behind a URL, and has no replicas.")
        require(sizes.get(POOLS[True], 1) == 1, "The learned scorers have one actor, which holds their weights.")
        sizes = {pool_of(roles).get(name, name): size for name, size in sizes.items()}
        wanted = placement.sizes | {name: pool.size for name, pool in self.by_name.items()} | dict(sizes)
        require(
            not placement.shared or wanted["replicas"] == 1,
            "This run's one replica shares its GPU with the learner. Resume it with rollout.share_gpu=false for more.",
        )
        if any(size > self.by_name[name].size for name, size in sizes.items()):
            waits = self._plan.recipe.cluster.wait > 0
            self._runtime.capacity().require_room(placement.actors(wanted), placement.parts(wanted), waits)
        for name, size in sizes.items():
            self.by_name[name].resize(size)

    async def until(self, condition: Callable[[], object]) -> None:
        """For a condition on the actors' states."""
        while not condition():
            await asyncio.wait([self.change])

    async def tell(self, what: str, calls: Iterable[Awaitable[object]]) -> bool:
        """Waits for calls that a death makes needless, and says whether all arrived."""

        async def arrived(call: Awaitable[object]) -> bool:
            with suppress(ActorDied):
                await remote_result(call)
                return True
            return False

        return all(await self._runtime.wait(what, map(arrived, calls)))

    async def announce(self) -> None:
        """Tells the workers which replicas, scorers and sandboxes serve, and the sandboxes which helper LLMs do."""
        revision, calls, for_workers = next(self._revisions), [], [*self.policies, *self.scorers, "sandboxes"]
        for callers, called in ((self.workers, for_workers), (self.sandboxes, list(self.helpers))):
            handles = {name: {own.name: own.handle for own in self.by_name[name].serving()} for name in called}
            listing = Endpoints(revision, handles)
            calls += [actor.handle.use.remote(listing) for actor in callers.actors if actor.started and called]
        await self.tell("Reaching the workers", calls)

    async def health_check(self) -> None:
        """Returns once the workers know of no actor that is dead, so that the next loss is a new one."""
        while not await self.tell(
            "Reaching the pools",
            [actor.handle.report.remote(0) for pool in self.by_name.values() for actor in pool.serving()],
        ):
            await asyncio.sleep(0.1)
        await self.announce()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """No actor that serves now is retired before this ends."""
        self._uses.add(use := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._uses.remove(use)
            use.set_result(None)

    async def quiet(self) -> None:
        """Waits for the uses that have begun."""
        if self._uses:
            await asyncio.wait(set(self._uses))

    async def _drained(self) -> None:
        await self.announce()
        await self.quiet()

    def _changed(self) -> None:
        self.change.set_result(None)
        self.change = asyncio.get_running_loop().create_future()

    async def _keep_announcing(self) -> None:
        while True:
            change = self.change
            await self.announce()
            await asyncio.wait([change])

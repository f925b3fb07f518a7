"""Builds the options that each kind of pool actor starts with, from the plan."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterturn.actors.inference.engine import EngineOptions
from counterturn.actors.llm.roles import RoleGroup, pool_of
from counterturn.actors.sandbox.actor import SandboxOptions
from counterturn.actors.scorer.actor import POOLS, ScorerOptions
from counterturn.cluster.config.llm_section import engine_options
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.runtime.clients import RemoteLLM, RemoteReplica, RemoteSandbox, RemoteScorer, RemoteWorker
from counterturn.cluster.runtime.pool import Pool
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.learner.model.lora import Lora

MOST_THREADS = 8
"""Models that are small enough for a CPU get slower with more threads."""


def threads_for(plan: Plan, runtime: Runtime, same_kind: int, other_kind: int) -> int:
    """Returns the CPU threads of one of `same_kind` processes.

    Replicas and learner ranks share the cores only in asynchronous training, where they compute at the same time.
    """
    busy = same_kind + (other_kind if plan.placement.max_lag else 0)
    return max(1, min(MOST_THREADS, runtime.host.cores // busy))


class ActorStarter:
    """Starts an actor, the first time and after each restart, with options for the pools' sizes at that moment."""

    def __init__(
        self, plan: Plan, runtime: Runtime, pools: Mapping[str, Pool[Any]], last_checkpoint: Callable[[], Path | None]
    ) -> None:
        self._plan = plan
        self._runtime = runtime
        self._pools = pools
        self._last_checkpoint = last_checkpoint
        self._ranks = plan.placement.sizes["learner"]
        self._write_log = plan.data.watch(runtime.scratch)

    async def replica(self, pool: str, replica: RemoteReplica) -> None:
        """Starts the engine of a replica of the policy, or of the frozen policy."""
        recipe, placement = self._plan.recipe, self._plan.placement
        processes = self._size("replicas", "frozen") * recipe.rollout.tensor_parallel
        engine = EngineOptions(
            path=recipe.model.path,
            device=placement.device,
            dtype=recipe.model.compute_dtype(placement.device),
            max_context=self._plan.max_context,
            threads=threads_for(self._plan, self._runtime, processes, self._ranks),
            transport=placement.transport,
            lora=Lora.of(recipe.learner) if self._ranks else None,
            max_lag=self._max_lag(),
            tensor_parallel=recipe.rollout.tensor_parallel,
            gpu_memory=placement.gpu_memory,
            sleeps=placement.colocated and pool == "replicas",
            images=recipe.model.images,
            routed_experts=bool(self._ranks) and recipe.learner.replay_routing,
            grammars=True,
            patience=self._pools[pool].longest_silence,
        )
        await replica.start(recipe.rollout.engine, engine, self._ranks > 0)

    async def worker(self, worker: RemoteWorker) -> None:
        """Starts a rollout worker. Only synchronous rollouts on the embedded engine go in lockstep."""
        recipe = self._plan.recipe
        pipeline = recipe.credit_pipeline
        in_worker = {name: recipe.methods[name] for name in (*pipeline.requiring("fork"), *pipeline.examining)}
        lockstep = recipe.rollout.engine == "embedded" and not self._max_lag()
        await worker.start(recipe.model, lockstep, in_worker)

    async def scorer(self, learned: bool, scorer: RemoteScorer) -> None:
        """Starts the fixed scorers, or the learned ones from the last checkpoint."""
        recipe = self._plan.recipe
        options = ScorerOptions(
            methods={name: recipe.methods[name] for name in recipe.credit_pipeline.examining},
            learned=learned,
            device=self._device(POOLS[learned]),
            threads=self._side_threads(self._size(*POOLS.values())),
        )
        await scorer.start(options, loaded := self._last_checkpoint())
        while learned and loaded != self._last_checkpoint():  # It may have been pruned before it was read.
            await scorer.restore(loaded := self._last_checkpoint())

    async def sandbox(self, sandbox: RemoteSandbox) -> None:
        """Starts a sandbox. Under `--debug` its environments have no deadline."""
        recipe = self._plan.recipe
        on_ray = self._runtime.deadline is not None
        environments = {name: part.plugin for name, part in recipe.environments.items()}
        deadline = recipe.rollout.step_deadline if on_ray else None
        options = SandboxOptions(environments, deadline, pool_of(recipe.roles), on_ray, write_log=self._write_log)
        await sandbox.start(options)

    async def llm(self, pool: str, roles: RoleGroup, server: RemoteLLM) -> None:
        """Starts a helper LLM's server, with an engine unless its model is behind a URL."""
        engine = engine_options(roles, self._device(pool), self._side_threads(self._size(pool)))
        await server.start(roles, engine and replace(engine, patience=self._pools[pool].longest_silence))

    def _max_lag(self) -> int:
        """Returns the staleness bound. It is 0 where nothing is trained, so that `eval` and `audit` repeat exactly."""
        return self._plan.placement.max_lag if self._ranks else 0

    def _size(self, *pools: str) -> int:
        return sum(self._pools[name].size for name in pools if name in self._pools)

    def _device(self, pool: str) -> str:
        return "cuda" if self._plan.placement.needs[pool].gpus else "cpu"

    def _side_threads(self, processes: int) -> int:
        """Returns the threads of a scorer or a helper LLM, which compute beside the replicas and the learner."""
        return threads_for(self._plan, self._runtime, processes, self._ranks + self._size("replicas"))

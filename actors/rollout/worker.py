"""The actor that plays groups of episodes, and their branches, between the policy replicas and the sandboxes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from counterturn.actors.rollout.attempt import Attempt
from counterturn.actors.rollout.group import GroupRequest, GroupRollout
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.rpc.registry import ActorRegistry, Endpoints
from counterturn.credit.combine import CreditPipeline
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.loading import ModelOptions

T = TypeVar("T")


class Worker(PoolActor):
    async def start(self, model: ModelOptions, lockstep: bool, forking: Mapping[str, Plugin] | None = None) -> None:
        """With `lockstep`, the episodes of one `play` take their turns together, as an engine without a queue needs.

        `forking` holds the methods that ask for branches, or examine a group.
        """
        if self._work is not None:  # It was out of reach, and not dead.
            return
        self.chat, self.rerender, self.lockstep = Chat.load(model), model.history == "rerender", lockstep
        self.methods = CreditPipeline.build(forking or {})
        self._registry, self._thread = ActorRegistry(), ThreadPoolExecutor(1)
        self.playing: Counter[str] = Counter()
        """This worker's unfinished episodes on each replica."""
        self.begin()

    async def use(self, listing: Endpoints) -> None:
        self.check()
        self._registry.update(listing)

    async def play(self, requests: Sequence[GroupRequest], params: RolloutParams, name: str) -> tuple[Any, ...]:
        """A list with each group's tally, then each packed group as a result of its own.

        `name` ends the names of the episodes, and sets them apart from those of another attempt at the same orders.
        """
        self.check()
        serving, sandboxes = await self._registry.serving("replicas"), await self._registry.serving("sandboxes")
        attempt = Attempt(
            name, self._registry, sandboxes.values(), sum(request.size for request in requests), self.lockstep
        )
        replicas = {own: attempt.sampler("replicas", own) for own in serving}

        async def play_group(request: GroupRequest) -> GroupRollout:
            replica = self._choose_replica(request, list(replicas))
            with users_errors():
                await (play := GroupRollout(self, attempt, request, params, replica, replicas[replica])).play()
            return play

        group_stats, *packed = await self.run_in_thread(self._pack, await asyncio.gather(*map(play_group, requests)))
        group_stats[0].seconds = attempt.seconds
        return group_stats, *packed

    async def close(self) -> None:
        pass

    async def run_in_thread(self, function: Callable[..., T], *arguments: object, short: bool = False) -> T:
        """Work that grows with an episode's length leaves the event loop, once that is worth a change of thread."""
        if short:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _choose_replica(self, request: GroupRequest, names: list[str]) -> str:
        """A group stays with one replica, whose prefix cache then holds its prompt and its earlier turns.

        It takes the least busy one, except in lockstep, where nothing may depend on timing.
        """
        in_turn = [names[(request.id + step) % len(names)] for step in range(len(names))]
        return in_turn[0] if self.lockstep else min(in_turn, key=self.playing.__getitem__)

    def _pack(self, played: Sequence[GroupRollout]) -> tuple[Any, ...]:
        packed = [own.group.pack() for own in played]
        group_stats = [RolloutStats.of(own.group) for own in played]
        for stats, payload, own in zip(group_stats, packed, played, strict=True):
            stats.counts.update(bytes=len(payload), asked_branches=own.asked)
            stats.reports = own.reports
        return (group_stats, *packed)

"""The actor that plays groups of episodes, and their branches, between the policy replicas and the sandboxes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from counterturn.actors.rollout.attempt import Attempt
from counterturn.actors.rollout.group import GroupRollout
from counterturn.actors.rollout.policy_agent import RolloutParams
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.rpc.callers import Caller, DirectCaller, LockstepCaller
from counterturn.actors.rpc.registry import ActorRegistry, Endpoints
from counterturn.credit.combine import CreditPipeline
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.options.model import ModelOptions

T = TypeVar("T")


class Worker(PoolActor):
    """The rollout worker. It renders and tokenises turns, and carries them between the replicas and the sandboxes.

    It keeps no episode after `play` returns, and any number of `play` calls may run at once.
    """

    async def start(
        self, model: ModelOptions, lockstep: bool, rollout_methods: Mapping[str, Plugin] | None = None
    ) -> None:
        """Loads the tokenizer and the credit methods in `rollout_methods`, which ask for branches or examine a group.

        With `lockstep`, the episodes of one `play` take their turns together, so that the embedded engine gets the same
        batches in every run. Otherwise each episode goes at its own pace.
        """
        if self._work is not None:  # It was out of reach, and not dead.
            return
        self.chat = Chat.load(model)
        self.rerender = model.history == "rerender"
        self._lockstep = lockstep
        self.methods = CreditPipeline.build(rollout_methods or {})
        self._registry = ActorRegistry()
        self._thread = ThreadPoolExecutor(1)
        self.playing: Counter[str] = Counter()
        """This worker's unfinished episodes on each replica."""
        self.begin()

    async def use(self, endpoints: Endpoints) -> None:
        """Takes the driver's latest list of the replicas, sandboxes and scorers that serve."""
        self.check()
        self._registry.update(endpoints)

    async def play(self, requests: Sequence[GroupRequest], params: RolloutParams, name: str) -> tuple[Any, ...]:
        """Plays the groups, and returns a list of their `RolloutStats` followed by each packed group.

        Each group is a result of its own, so that Ray can pass it to the learner without the driver reading it. `name`
        ends the episodes' names. It sets them apart from those of another attempt at the same requests, and is what
        `Sandbox.abandon` takes.
        """
        self.check()
        replicas = list(await self._registry.serving("replicas"))
        sandboxes = await self._registry.serving("sandboxes")
        attempt = Attempt(name, self._registry, sandboxes.values(), lockstep=self._lockstep)
        packing: dict[int, asyncio.Future[tuple[RolloutStats, bytes]]] = {}

        async def play_group(index: int, caller: Caller) -> None:
            replica = self._choose_replica(requests[index], replicas)
            with users_errors():
                rollout = GroupRollout(self, attempt, requests[index], params, replica)
                await rollout.play(caller)
            # It is packed while the others play, and not awaited here, where it would hold up a lockstep batch.
            packing[index] = asyncio.get_running_loop().run_in_executor(self._thread, _pack, rollout)

        root: Caller = LockstepCaller() if self._lockstep else DirectCaller()
        # This is the groups' order in a lockstep batch, which must not depend on the order of the requests.
        by_id = sorted(range(len(requests)), key=lambda index: requests[index].id)
        await root.gather([partial(play_group, index) for index in by_id])
        group_stats, packed = zip(*await asyncio.gather(*(packing[index] for index in sorted(packing))), strict=True)
        group_stats[0].seconds = attempt.seconds
        return list(group_stats), *packed

    async def close(self) -> None:
        """Does nothing, since a worker holds nothing that outlives its process."""

    async def run_in_thread(self, function: Callable[..., T], *arguments: object, short: bool = False) -> T:
        """Runs a function off the event loop, unless its work is too `short` to be worth a change of thread."""
        if short:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _choose_replica(self, request: GroupRequest, names: list[str]) -> str:
        """Returns the replica for all of a group's turns, so that one prefix cache holds its prompt and earlier turns.

        It is the least busy one, except in lockstep, where nothing may depend on timing.
        """
        in_turn = [names[(request.id + step) % len(names)] for step in range(len(names))]
        return in_turn[0] if self._lockstep else min(in_turn, key=self.playing.__getitem__)


def _pack(rollout: GroupRollout) -> tuple[RolloutStats, bytes]:
    payload = rollout.group.pack()
    stats = RolloutStats.of(rollout.group)
    stats.counts.update(bytes=len(payload), asked_branches=rollout.requested_branches)
    stats.reports = rollout.reports
    return stats, payload

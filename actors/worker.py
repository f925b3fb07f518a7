"""The actor that plays groups of episodes between the policy replicas and the sandboxes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from counterturn.actors.engine import Reply, Request
from counterturn.actors.rollout import Player, Stop, play_episode
from counterturn.actors.tally import Tally
from counterturn.actors.wave import Wave
from counterturn.envs.episode import Episode, Group, Turn
from counterturn.envs.seeds import derive_seed
from counterturn.learner.chat import Chat, set_context
from counterturn.learner.models import ModelOptions

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Order:
    """A group to play."""

    id: int
    task: int
    seed: int
    """The environment's."""
    sampling_seed: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How the policy samples, and how far an episode may go."""

    max_tokens: int
    max_turns: int
    max_context: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


class Worker:
    async def start(self, model: ModelOptions, replicas: list[Any], sandboxes: list[Any], lockstep: bool) -> None:
        """With `lockstep`, the episodes of one `play` take their turns together, as an engine without a queue needs."""
        self._chat, self._rerender, self._lockstep = Chat.load(model), model.history == "rerender", lockstep
        self._replicas = [replica.generate.remote for replica in replicas]
        self._sandboxes = [sandbox.run.remote for sandbox in sandboxes]
        self._playing = [0] * len(replicas)
        """This worker's unfinished episodes on each replica."""
        self._thread = ThreadPoolExecutor(1)

    async def play(self, orders: Sequence[Order], limits: Limits) -> tuple[Any, ...]:
        """A list with each group's tally, then each packed group as a result of its own."""
        shared = Wave(sum(order.size for order in orders))

        async def play_group(order: Order) -> Group:
            replica = self._choose_replica(order)
            self._playing[replica] += order.size
            episodes = await asyncio.gather(*(self._play(order, i, replica, shared, limits) for i in range(order.size)))
            return Group(episodes=episodes, id=order.id, task=order.task, seed=order.seed)

        return await self._aside(self._pack, await asyncio.gather(*map(play_group, orders)))

    def _choose_replica(self, order: Order) -> int:
        """A group stays with one replica, whose prefix cache then holds its prompt and its earlier turns.

        It takes the least busy one, except in lockstep, where nothing may depend on timing.
        """
        count = len(self._replicas)
        in_turn = [(order.id + step) % count for step in range(count)]
        return in_turn[0] if self._lockstep else min(in_turn, key=self._playing.__getitem__)

    async def _aside(self, function: Callable[..., T], *arguments: object) -> T:
        """Work that grows with an episode's length is kept off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _pack(self, groups: Sequence[Group]) -> tuple[Any, ...]:
        packed = [group.pack() for group in groups]
        tallies = [Tally.of(group, self._chat.stops) for group in groups]
        for tally, payload in zip(tallies, packed, strict=True):
            tally.counts["bytes"] = len(payload)
        return (tallies, *packed)

    async def _play(self, order: Order, index: int, replica: int, shared: Wave, limits: Limits) -> Episode:
        wave = shared if self._lockstep else Wave(1)
        name, member = f"{order.sampling_seed:x}/{index}", order.id * order.size + index
        generate = partial(wave.call, member, self._replicas[replica])
        ask = partial(wave.call, member, self._sandboxes[member % len(self._sandboxes)])
        player = self._policy(name, derive_seed(order.sampling_seed, index), limits, generate)
        try:
            return await play_episode(name, order.task, order.seed, player, ask, limits.max_turns)
        finally:
            self._playing[replica] -= 1
            wave.leave()

    def _policy(self, name: str, seed: int, limits: Limits, generate: Callable[[Request], Awaitable[Reply]]) -> Player:
        tokens: list[int] = []

        async def player(episode: Episode) -> Turn | Stop:
            nonlocal tokens
            episode.rerendered = self._rerender
            context = await self._aside(self._chat.next_context, episode, tokens)
            if len(context) >= limits.max_context:
                return Stop(f"The context of {len(context)} tokens fills rollout.max_context={limits.max_context}.")
            reply = await generate(
                Request(
                    episode=name,
                    prompt=context,
                    max_tokens=min(limits.max_tokens, limits.max_context - len(context)),
                    stops=self._chat.stops,
                    seed=derive_seed(seed, len(episode.turns)),
                    temperature=limits.temperature,
                    top_k=limits.top_k,
                    top_p=limits.top_p,
                )
            )
            turn = await self._aside(self._turn, episode, reply, context, tokens)
            tokens = context + reply.ids
            return turn

        return player

    def _turn(self, episode: Episode, reply: Reply, context: list[int], previous: list[int]) -> Turn:
        turn = Turn(
            message=self._chat.message(reply.ids, episode.tools, len(episode.turns)),
            action=reply.ids,
            logprobs=reply.logprobs,
            first_version=reply.first_version,
            last_version=reply.last_version,
        )
        set_context(turn, context, previous)
        return turn

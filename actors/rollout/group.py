"""Plays one group: its episodes, then their branches, and then what its methods examine."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from counterturn.actors.inference.engine import Reply, Request
from counterturn.actors.rollout.attempt import Attempt
from counterturn.actors.rollout.branching import Record, play_branch
from counterturn.actors.rollout.episode import Ask, Forfeited, play_episode
from counterturn.actors.rollout.examiner import GroupExaminer
from counterturn.actors.rollout.forfeits import lower_forfeits
from counterturn.actors.rollout.policy_agent import Limits, PolicyPlayer
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.rollout.stats import Reports
from counterturn.actors.rpc.lockstep import Target, alone
from counterturn.actors.sandbox.env_instance import Setting
from counterturn.credit.combine import Combination, is_scored, without_failures
from counterturn.credit.core.branch import Branch
from counterturn.credit.core.origins import origin_of
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.hosting.tracebacks import cause_of
from counterturn.learner.chat.renderer import Chat, TooLong
from counterturn.learner.vision.processor import CANNOT_SEE


@dataclass(frozen=True, kw_only=True)
class Order:
    """A group to play."""

    id: int
    task: int
    seed: int
    """The environment's."""
    sampling_seed: int
    size: int
    part: str = ""
    first: int = 0
    """In a mixture: the task's part, and the run's number of that part's task 0."""
    isolated: bool = False
    """Whether each of its episodes gets a process of its own."""

    def setting(self, index: int, evaluating: bool = False) -> Setting:
        return Setting(self.part, derive_seed("llm", self.sampling_seed, index), evaluating, self.isolated)


class Host(Protocol):
    """What the groups of a worker share."""

    chat: Chat
    rerender: bool
    lockstep: bool
    methods: Combination
    playing: Counter[str]

    @property
    def work(self) -> Counter[str]: ...

    def aside(self, function: Callable[..., Any], *arguments: object, short: bool = False) -> Awaitable[Any]: ...


class GroupPlay:
    """One group at play. It has a seat for each episode, and its branches then take turns in the same seats."""

    def __init__(
        self, worker: Host, attempt: Attempt, order: Order, limits: Limits, replica: str, sampler: Target
    ) -> None:
        self._worker, self._attempt, self._order, self._limits = worker, attempt, order, limits
        self._replica, self._samplers = replica, {False: sampler, True: attempt.frozen(order.id)}
        self.group = Group(episodes=[], id=order.id, task=order.task, seed=order.seed, part=order.part)
        self.asked = 0
        """Branches."""
        self.reports: Reports = {}
        self._seated = order.size
        worker.playing[replica] += order.size

    async def play(self) -> None:
        """The last seat to be left keeps its place in the wave, or what shares a batch would depend on timing."""
        worker, limits = self._worker, self._limits
        try:
            records = await asyncio.gather(*map(self._episode, range(self._order.size)))
            self.group.episodes = [own.episode for own in records]
            if self._order.part in limits.ranked and not limits.evaluating:
                await self._rank(0, self.group.episodes)
            lower_forfeits(self.group.episodes)
            self._scored = [(seat, own) for seat, own in enumerate(records) if is_scored(own.episode)]
            seen = without_failures(self.group)
            if seen.episodes and limits.branch_tokens:
                await self._branches(await worker.aside(worker.methods.branches, seen), limits.branch_tokens)
            for name in worker.methods.examining if seen.episodes and not limits.evaluating else ():
                await worker.methods.methods[name].examine(seen, self._examiner(name, seen))
        finally:
            self._attempt.wave.leave()

    def _examiner(self, method: str, seen: Group) -> GroupExaminer:
        send, frozen = self._sender(0), self._samplers[True]

        async def force(lists: list[list[Request]]) -> list[list[Reply]]:
            return [await frozen(requests) for requests in lists]

        return GroupExaminer(
            method=method,
            methods=self._worker.methods,
            group=seen,
            chat=self._worker.chat,
            seed=derive_seed(self._order.sampling_seed, method),
            branch_tokens=self._limits.branch_tokens,
            temperature=self._limits.temperature,
            names=[self._name(seat) for seat, _ in self._scored],
            ask=lambda pool, query: send(self._attempt.scorers[pool], query),
            force=partial(send, force),
            branch=self._branches,
            reports=self.reports,
        )

    async def _episode(self, seat: int) -> Record:
        order, limits = self._order, self._limits
        player, ask = self._seat(seat, seat)
        task, setting = order.task - order.first, order.setting(seat, limits.evaluating)
        snapshots: list[Any] | None = [] if limits.branch_tokens else None
        try:
            episode = await play_episode(
                *(player.name, task, order.seed, setting, player, ask, limits.max_turns),
                gold_answer=limits.gold_answer,
                snapshots=snapshots,
            )
            if order.part in limits.ranked and limits.evaluating:  # Alone, or two evaluations could not be compared.
                await self._rank(seat, [episode])
            return Record(task, order.seed, episode, snapshots or ())
        finally:
            self._worker.work.update(episodes=1, turns=player.turns, tokens=player.sampled)
            self._leave_seat()

    async def _rank(self, seat: int, episodes: list[Episode]) -> None:
        order, (player, ask) = self._order, self._seat(seat, seat)
        setting = order.setting(seat, self._limits.evaluating)
        await rank_episodes(player.name, order.task - order.first, order.seed, setting, ask, episodes)

    async def _branches(self, asked: list[tuple[str, Branch]], budget: float = math.inf) -> list[Episode]:
        """A branch that has begun is finished: to cut it at the budget would keep only the short ones."""
        size, first, played = self._order.size, self._order.size + self.asked, {}

        async def lane(seat: int) -> None:
            left = budget / size
            try:
                for number in range(seat, len(asked), size):
                    if left > 0:
                        played[number], sampled = await self._branch(seat, first + number, *asked[number])
                        left -= sampled
            finally:
                self._leave_seat()

        self.asked, self._seated = self.asked + len(asked), size
        self._attempt.wave.join(size - 1)
        self._worker.playing[self._replica] += size
        await asyncio.gather(*map(lane, range(size)))
        for number in sorted(played):
            self._scored[asked[number][1].episode][1].episode.branches.append(played[number])
        lower_forfeits(self.group.episodes)
        return [played[number] for number in sorted(played)]

    async def _branch(self, seat: int, index: int, method: str, branch: Branch) -> tuple[Episode, int]:
        """With the tokens that it sampled."""
        (parent, record), (player, ask) = self._scored[branch.episode], self._seat(seat, index, branch.frozen)
        player.parent, setting = self._name(parent), self._order.setting(index)
        if branch.seed is not None:
            player.seed = derive_seed(self._order.sampling_seed, method, branch.seed)
        if branch.action:
            player.replaced = record.episode.turns[branch.turn], {"role": "assistant"} | branch.action
        own = await play_branch(player.name, record, branch, setting, player, ask, self._limits.max_turns)
        self._worker.work.update(turns=player.turns, tokens=player.sampled)
        return replace(own, origin=origin_of(method, branch)), player.sampled

    async def _rendering(self, function: Callable[..., Any], *arguments: object, short: bool = False) -> Any:
        """Runs a player's work on messages. One that the chat template cannot take ends its episode, not the run."""
        try:
            return await self._worker.aside(function, *arguments, short=short)
        except Exception as error:
            if isinstance(error, TooLong) or str(error) == CANNOT_SEE:  # A truncation, and a mistake in the recipe.
                raise
            raise Forfeited(f"A message could not be rendered or read: {cause_of(error)}") from error

    def _leave_seat(self) -> None:
        self._worker.playing[self._replica] -= 1
        self._seated -= 1
        if self._seated:
            self._attempt.wave.leave()

    def _sender(self, seat: int) -> Callable[[Target, Any], Awaitable[Any]]:
        member = self._order.id * self._order.size + seat
        return partial(self._attempt.wave.call, member) if self._worker.lockstep else alone

    def _name(self, index: int) -> str:
        return f"{self._order.sampling_seed:x}/{index}/{self._attempt.name}"

    def _seat(self, seat: int, index: int, frozen: bool = False) -> tuple[PolicyPlayer, Ask]:
        """Branches have the indices after the episodes'."""
        worker, attempt, member = self._worker, self._attempt, self._order.id * self._order.size + seat
        send = self._sender(seat)
        player = PolicyPlayer(
            chat=worker.chat,
            limits=self._limits,
            rerender=worker.rerender,
            name=self._name(index),
            seed=derive_seed(self._order.sampling_seed, index),
            generate=partial(send, self._samplers[frozen]),
            aside=self._rendering,
            seconds=attempt.seconds["workers"],
        )
        return player, partial(send, attempt.sandboxes[member % len(attempt.sandboxes)])

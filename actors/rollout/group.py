"""Plays one group: its episodes, then their branches, and then what its methods examine."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rollout.attempt import Attempt
from counterturn.actors.rollout.branching import RecordedEpisode, play_branch
from counterturn.actors.rollout.episode import Ask, Forfeited, play_episode
from counterturn.actors.rollout.examiner import GroupExaminer
from counterturn.actors.rollout.forfeits import lower_forfeits
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.rollout.stats import Reports
from counterturn.actors.rpc.lockstep import Target, call_directly
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.credit.combine import CreditPipeline, is_scored, without_failures
from counterturn.credit.core.branch import Branch
from counterturn.credit.core.origins import origin_of
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.hosting.tracebacks import cause_of
from counterturn.learner.chat.renderer import Chat, TooLong
from counterturn.learner.vision.processor import CANNOT_SEE


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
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

    def context(self, index: int, evaluating: bool = False) -> EpisodeContext:
        return EpisodeContext(self.part, derive_seed("llm", self.sampling_seed, index), evaluating, self.isolated)


class WorkerState(Protocol):
    """What the groups of a worker share."""

    chat: Chat
    rerender: bool
    lockstep: bool
    methods: CreditPipeline
    playing: Counter[str]

    @property
    def work(self) -> Counter[str]: ...

    def run_in_thread(
        self, function: Callable[..., Any], *arguments: object, short: bool = False
    ) -> Awaitable[Any]: ...


class GroupRollout:
    """One group at play. It has a seat for each episode, and its branches then take turns in the same seats."""

    def __init__(
        self,
        worker: WorkerState,
        attempt: Attempt,
        request: GroupRequest,
        params: RolloutParams,
        replica: str,
        sampler: Target,
    ) -> None:
        self._worker, self._attempt, self._request, self._params = worker, attempt, request, params
        self._replica, self._samplers = replica, {False: sampler, True: attempt.frozen(request.id)}
        self.group = Group(episodes=[], id=request.id, task=request.task, seed=request.seed, part=request.part)
        self.asked = 0
        """Branches."""
        self.reports: Reports = {}
        self._seated = request.size
        worker.playing[replica] += request.size

    async def play(self) -> None:
        """The last seat to be left keeps its place in the wave, or what shares a batch would depend on timing."""
        worker, params = self._worker, self._params
        try:
            records = await asyncio.gather(*map(self._episode, range(self._request.size)))
            self.group.episodes = [own.episode for own in records]
            if self._request.part in params.ranked and not params.evaluating:
                await self._rank(0, self.group.episodes)
            lower_forfeits(self.group.episodes)
            self._scored = [(slot, own) for slot, own in enumerate(records) if is_scored(own.episode)]
            seen = without_failures(self.group)
            if seen.episodes and params.branch_tokens:
                await self._branches(await worker.run_in_thread(worker.methods.branches, seen), params.branch_tokens)
            for name in worker.methods.examining if seen.episodes and not params.evaluating else ():
                await worker.methods.methods[name].examine(seen, self._examiner(name, seen))
        finally:
            self._attempt.batcher.leave()

    def _examiner(self, method: str, seen: Group) -> GroupExaminer:
        send, frozen = self._sender(0), self._samplers[True]

        async def force(lists: list[list[GenerationRequest]]) -> list[list[GenerationOutput]]:
            return [await frozen(requests) for requests in lists]

        return GroupExaminer(
            method=method,
            methods=self._worker.methods,
            group=seen,
            chat=self._worker.chat,
            seed=derive_seed(self._request.sampling_seed, method),
            branch_tokens=self._params.branch_tokens,
            temperature=self._params.temperature,
            names=[self._name(slot) for slot, _ in self._scored],
            ask=lambda pool, query: send(self._attempt.scorers[pool], query),
            force=partial(send, force),
            branch=self._branches,
            reports=self.reports,
        )

    async def _episode(self, slot: int) -> RecordedEpisode:
        request, params = self._request, self._params
        agent, ask = self._seat(slot, slot)
        task, context = request.task - request.first, request.context(slot, params.evaluating)
        snapshots: list[Any] | None = [] if params.branch_tokens else None
        try:
            episode = await play_episode(
                *(agent.name, task, request.seed, context, agent, ask, params.max_turns),
                gold_answer=params.gold_answer,
                snapshots=snapshots,
            )
            if request.part in params.ranked and params.evaluating:  # Alone, or two evaluations could not be compared.
                await self._rank(slot, [episode])
            return RecordedEpisode(task, request.seed, episode, snapshots or ())
        finally:
            self._worker.work.update(episodes=1, turns=agent.turns, tokens=agent.sampled)
            self._leave_seat()

    async def _rank(self, slot: int, episodes: list[Episode]) -> None:
        request, (agent, ask) = self._request, self._seat(slot, slot)
        context = request.context(slot, self._params.evaluating)
        await rank_episodes(agent.name, request.task - request.first, request.seed, context, ask, episodes)

    async def _branches(self, asked: list[tuple[str, Branch]], budget: float = math.inf) -> list[Episode]:
        """A branch that has begun is finished: to cut it at the budget would keep only the short ones."""
        size, first, played = self._request.size, self._request.size + self.asked, {}

        async def lane(slot: int) -> None:
            left = budget / size
            try:
                for number in range(slot, len(asked), size):
                    if left > 0:
                        played[number], sampled = await self._branch(slot, first + number, *asked[number])
                        left -= sampled
            finally:
                self._leave_seat()

        self.asked, self._seated = self.asked + len(asked), size
        self._attempt.batcher.join(size - 1)
        self._worker.playing[self._replica] += size
        await asyncio.gather(*map(lane, range(size)))
        for number in sorted(played):
            self._scored[asked[number][1].episode][1].episode.branches.append(played[number])
        lower_forfeits(self.group.episodes)
        return [played[number] for number in sorted(played)]

    async def _branch(self, slot: int, index: int, method: str, branch: Branch) -> tuple[Episode, int]:
        """With the tokens that it sampled."""
        (parent, record), (agent, ask) = self._scored[branch.episode], self._seat(slot, index, branch.frozen)
        agent.parent, context = self._name(parent), self._request.context(index)
        if branch.seed is not None:
            agent.seed = derive_seed(self._request.sampling_seed, method, branch.seed)
        if branch.action:
            agent.replaced = record.episode.turns[branch.turn], {"role": "assistant"} | branch.action
        own = await play_branch(agent.name, record, branch, context, agent, ask, self._params.max_turns)
        self._worker.work.update(turns=agent.turns, tokens=agent.sampled)
        return replace(own, origin=origin_of(method, branch)), agent.sampled

    async def _rendering(self, function: Callable[..., Any], *arguments: object, short: bool = False) -> Any:
        """Runs a player's work on messages. One that the chat template cannot take ends its episode, not the run."""
        try:
            return await self._worker.run_in_thread(function, *arguments, short=short)
        except Exception as error:
            if isinstance(error, TooLong) or str(error) == CANNOT_SEE:  # A truncation, and a mistake in the recipe.
                raise
            raise Forfeited(f"A message could not be rendered or read: {cause_of(error)}") from error

    def _leave_seat(self) -> None:
        self._worker.playing[self._replica] -= 1
        self._seated -= 1
        if self._seated:
            self._attempt.batcher.leave()

    def _sender(self, slot: int) -> Callable[[Target, Any], Awaitable[Any]]:
        member = self._request.id * self._request.size + slot
        return partial(self._attempt.batcher.call, member) if self._worker.lockstep else call_directly

    def _name(self, index: int) -> str:
        return f"{self._request.sampling_seed:x}/{index}/{self._attempt.name}"

    def _seat(self, slot: int, index: int, frozen: bool = False) -> tuple[PolicyAgent, Ask]:
        """Branches have the indices after the episodes'."""
        worker, attempt, member = self._worker, self._attempt, self._request.id * self._request.size + slot
        send = self._sender(slot)
        agent = PolicyAgent(
            chat=worker.chat,
            params=self._params,
            rerender=worker.rerender,
            name=self._name(index),
            seed=derive_seed(self._request.sampling_seed, index),
            generate=partial(send, self._samplers[frozen]),
            run_in_thread=self._rendering,
            seconds=attempt.seconds["workers"],
        )
        return agent, partial(send, attempt.sandboxes[member % len(attempt.sandboxes)])

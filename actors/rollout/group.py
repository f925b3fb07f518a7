"""Plays one group: its episodes, then their branches, and then what its methods examine."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rollout.attempt import Attempt, Sampler
from counterturn.actors.rollout.branching import RecordedEpisode, play_branch
from counterturn.actors.rollout.episode import Forfeited, play_episode
from counterturn.actors.rollout.examiner import GroupExaminer
from counterturn.actors.rollout.forfeits import lower_forfeits
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.rollout.request import GroupRequest
from counterturn.actors.rollout.stats import Reports
from counterturn.actors.rpc.callers import Caller
from counterturn.actors.sandbox.client import Ask
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.branch import Branch
from counterturn.credit.core.origins import origin_of
from counterturn.credit.core.trained import (
    is_scored,
    recorded_branch,
    trained_branch,
    trained_group,
    with_trained_branches,
)
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.hosting.tracebacks import cause_of
from counterturn.learner.chat.renderer import Chat, TooLong
from counterturn.learner.vision.processor import NOT_A_VLM

T = TypeVar("T")


class WorkerState(Protocol):
    """The parts of `Worker` that its groups share."""

    chat: Chat
    rerender: bool
    methods: CreditPipeline
    playing: Counter[str]

    @property
    def work(self) -> Counter[str]:
        """Returns the worker's counters of episodes, turns and tokens."""

    def run_in_thread(self, function: Callable[..., Any], *arguments: object, short: bool = False) -> Awaitable[Any]:
        """Runs a function off the event loop, unless it is `short`."""


class GroupRollout:
    """Plays one group, and owns its record. Its episodes, and later its branches, run at most `size` at a time."""

    def __init__(
        self, worker: WorkerState, attempt: Attempt, request: GroupRequest, params: RolloutParams, replica: str
    ) -> None:
        self._worker = worker
        self._attempt = attempt
        self._request = request
        self._params = params
        self._replica = replica
        self._sampler = attempt.sampler("replicas", replica)
        self._frozen_sampler = attempt.frozen_sampler(request.id)
        self._scored: list[tuple[int, RecordedEpisode]] = []
        """The episodes that get credit, which are all that credit methods see, each with its index in the group."""
        self.group = Group(episodes=[], id=request.id, task=request.task, seed=request.seed, part=request.part)
        self.requested_branches = 0
        self.reports: Reports = {}

    async def play(self, caller: Caller) -> None:
        """Fills `group`: plays the episodes, ranks them, plays the branches, and lets the methods examine it."""
        methods, params = self._worker.methods, self._params
        records = await self._concurrently(caller, self._episode)
        self.group.episodes = [record.episode for record in records]
        if self._request.part in params.ranked and not params.evaluating:
            await self._rank(caller, 0, self.group.episodes)
        lower_forfeits(self.group.episodes)
        self._scored = [(index, record) for index, record in enumerate(records) if is_scored(record.episode)]
        if self._scored and params.branch_tokens:
            requested = await self._worker.run_in_thread(methods.branches, trained_group(self.group))
            await self._branches(caller, requested, params.branch_tokens)
        for name in methods.examining if self._scored and not params.evaluating else ():
            scored = trained_group(with_trained_branches(self.group))
            await methods.methods[name].examine(scored, self._examiner(caller, name, scored))

    async def _concurrently(self, caller: Caller, job: Callable[[int, Caller], Awaitable[T]]) -> list[T]:
        """Runs `job` for each index below the group's size. Each counts as load on the replica until it ends."""

        async def counted(index: int, job_caller: Caller) -> T:
            try:
                return await job(index, job_caller)
            finally:
                self._worker.playing[self._replica] -= 1

        self._worker.playing[self._replica] += self._request.size
        return await caller.gather([partial(counted, index) for index in range(self._request.size)])

    async def _episode(self, index: int, caller: Caller) -> RecordedEpisode:
        request, params = self._request, self._params
        agent = self._agent(caller, index, self._sampler)
        task = request.task - request.first
        context = request.context(index, params.evaluating)
        snapshots: list[Any] | None = [] if params.branch_tokens else None
        try:
            episode = await play_episode(
                *(agent.name, task, request.seed, context, agent, self._ask(caller, index), params.max_turns),
                gold_answer=params.gold_answer,
                snapshots=snapshots,
            )
            # An evaluation ranks each episode alone, or two evaluations could not be compared.
            if request.part in params.ranked and params.evaluating:
                await self._rank(caller, index, [episode])
            return RecordedEpisode(task, request.seed, episode, snapshots or ())
        finally:
            self._worker.work.update(episodes=1, turns=agent.turns, tokens=agent.sampled)

    async def _rank(self, caller: Caller, index: int, episodes: list[Episode]) -> None:
        """Has the environment rank the episodes, under the name and in the sandbox of episode `index`."""
        request = self._request
        context = request.context(index, self._params.evaluating)
        task = request.task - request.first
        steps = self._params.steps if request.part in self._params.ranked_with_ids else None
        await rank_episodes(self._name(index), task, request.seed, context, self._ask(caller, index), episodes, steps)

    async def _branches(
        self, caller: Caller, requested: list[tuple[str, Branch]], budget: float = math.inf
    ) -> list[Episode]:
        """Plays the branches, each given with its method's name, until they have sampled `budget` tokens.

        They are dealt into `size` sequences with a share of the budget each, so which are played does not depend on
        timing. A branch that has begun is finished: to cut it at the budget would keep only the short ones.
        """
        size = self._request.size
        first_index = size + self.requested_branches  # Branches are numbered on from the episodes.
        self.requested_branches += len(requested)
        played: dict[int, Episode] = {}

        async def play_sequence(start: int, sequence_caller: Caller) -> None:
            ask = self._ask(sequence_caller, start)
            left = budget / size
            for number in range(start, len(requested), size):
                if left > 0:
                    index = first_index + number
                    played[number], sampled = await self._branch(sequence_caller, ask, index, *requested[number])
                    left -= sampled

        await self._concurrently(caller, play_sequence)
        parents = [self._scored[branch.episode][1].episode for _, branch in requested]
        for number in sorted(played):
            parents[number].branches.append(played[number])
        lower_forfeits(self.group.episodes)
        return [trained_branch(parents[number], played[number]) for number in sorted(played)]

    async def _branch(self, caller: Caller, ask: Ask, index: int, method: str, branch: Branch) -> tuple[Episode, int]:
        """Plays one branch, and returns it with the number of tokens that it sampled."""
        parent_index, record = self._scored[branch.episode]
        branch = recorded_branch(record.episode, branch)
        agent = self._agent(caller, index, self._frozen_sampler if branch.frozen else self._sampler)
        agent.parent = self._name(parent_index)
        agent.trained = branch.trained
        if branch.seed is not None:
            agent.seed = derive_seed(self._request.sampling_seed, method, branch.seed)
        if branch.action:
            agent.replaced = record.episode.turns[branch.turn], {"role": "assistant"} | branch.action
        context = self._request.context(index)
        episode = await play_branch(agent.name, record, branch, context, agent, ask, self._params.max_turns)
        self._worker.work.update(turns=agent.turns, tokens=agent.sampled)
        return replace(episode, origin=origin_of(method, branch)), agent.sampled

    def _examiner(self, caller: Caller, method: str, scored: Group) -> GroupExaminer:
        async def force(lists: list[list[GenerationRequest]]) -> list[list[GenerationOutput]]:
            """Sends each list as a call of its own, since a whole list is one item for the caller."""
            return [await self._frozen_sampler(requests) for requests in lists]

        roots = [each.origin["episode"] if each.origin else index for index, each in enumerate(scored.episodes)]
        return GroupExaminer(
            method=method,
            methods=self._worker.methods,
            group=scored,
            chat=self._worker.chat,
            seed=derive_seed(self._request.sampling_seed, method),
            branch_tokens=self._params.branch_tokens,
            temperature=self._params.temperature,
            names=[self._name(self._scored[root][0]) for root in roots],
            ask=lambda pool, query: caller.call(self._attempt.scorers[pool], query),
            force=lambda requests: caller.call(force, requests),
            branch=lambda requested: self._branches(caller, requested),
            reports=self.reports,
        )

    def _agent(self, caller: Caller, index: int, sampler: Sampler) -> PolicyAgent:
        return PolicyAgent(
            chat=self._worker.chat,
            params=self._params,
            rerender=self._worker.rerender,
            name=self._name(index),
            seed=derive_seed(self._request.sampling_seed, index),
            generate=lambda request: caller.call(sampler, request),
            run_in_thread=self._render,
            seconds=self._attempt.seconds["workers"],
        )

    def _ask(self, caller: Caller, index: int) -> Ask:
        """Returns the function that carries calls to the sandbox of the group's episode `index`."""
        sandbox = self._attempt.sandbox(self._request.id * self._request.size + index)
        return lambda call: caller.call(sandbox, call)

    def _name(self, index: int) -> str:
        """Returns an episode's name. Its first part identifies the group, and its last the attempt."""
        return f"{self._request.sampling_seed:x}/{index}/{self._attempt.name}"

    async def _render(self, function: Callable[..., Any], *arguments: object, short: bool = False) -> Any:
        """Runs an agent's work on messages. One that the chat template cannot take ends its episode, not the run."""
        try:
            return await self._worker.run_in_thread(function, *arguments, short=short)
        except Exception as error:
            if isinstance(error, TooLong) or str(error) == NOT_A_VLM:  # A truncation, and a mistake in the recipe.
                raise
            raise Forfeited(f"A message could not be rendered or read: {cause_of(error)}") from error

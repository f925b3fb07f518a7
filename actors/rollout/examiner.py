"""Serves a credit method's `examine` inside a rollout worker, with scorers, branches and the frozen policy."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.rollout.stats import Reports
from counterturn.actors.scorer.actor import POOLS, Query
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Pair, Summary
from counterturn.credit.core.protocol import Requirement
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import RunError
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.vision.image_tokens import images_in


@dataclass(kw_only=True)
class GroupExaminer:
    """The `Examiner` for one method and one group. It checks each request, and serves them one at a time."""

    method: str
    methods: CreditPipeline
    group: Group
    chat: Chat
    seed: int
    branch_tokens: int
    temperature: float
    names: list[str]
    """The names of the group's episodes."""
    ask: Callable[[str, Query], Awaitable[list[float]]]
    """Sends a query to a pool of scorers."""
    force: Callable[[list[GenerationRequest]], Awaitable[list[GenerationOutput]]]
    """Sends requests to a frozen replica."""
    branch: Callable[[list[tuple[str, Branch]]], Awaitable[list[Episode]]]
    """Plays branches, each given with the name of its method."""
    reports: Reports
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """The group's `Caller` takes one call at a time, so a method's concurrent requests wait for each other."""

    async def score(self, scorer: str, pairs: Sequence[Pair]) -> list[float]:
        if not (found := self.methods.scorers.get(name := f"{self.method}.{scorer}")):
            raise RunError(
                f"The method {self.method} asked the scorer {scorer!r}, which scorer_models() does not name."
            )
        if not all(len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in pairs):
            raise RunError(f"The method {self.method} must ask the scorer {scorer!r} about pairs of texts.")
        async with self._lock:
            return list(await self.ask(POOLS[bool(found.lr)], (name, list(pairs)))) if pairs else []

    async def play(self, branches: Sequence[Branch]) -> list[Episode]:
        self._require("fork")
        async with self._lock:
            return await self.branch(self.methods.checked([(self.method, branch) for branch in branches], self.group))

    async def frozen_logprobs(self, episode: int) -> list[list[float]]:
        self._require("frozen")
        self._require("frozen_logprobs")
        record = self.group.episodes[episode]
        requests = []
        counts = []
        for turn, context in zip(record.turns, self.chat.with_image_ids(record).contexts(), strict=True):
            guidance, rest = turn.action[: turn.guidance_tokens], turn.action[turn.guidance_tokens :]
            pieces = [(context, guidance, "")] * bool(guidance) + [
                (context + guidance + turn.bridge, rest, turn.grammar)
            ]
            requests += [self._request(episode, *piece) for piece in pieces]
            counts.append(len(pieces))
        async with self._lock:
            replies = iter(await self.force(requests))
        return [[value for reply in islice(replies, count) for value in reply.logprobs] for count in counts]

    def report(self, name: str, values: Sequence[float], summary: Summary = "mean") -> None:
        self.reports.setdefault((name, summary), []).extend(map(float, values))

    def _request(self, episode: int, prompt: list[int], forced: list[int], grammar: str) -> GenerationRequest:
        return GenerationRequest(
            episode=self.names[episode],
            images=images_in(prompt, self.group.episodes[episode].images),
            prompt=prompt,
            forced=forced,
            grammar=grammar,
            max_tokens=len(forced),
            stops=(),
            seed=0,
            temperature=self.temperature,
        )

    def _require(self, requirement: Requirement) -> None:
        if self.method not in self.methods.requiring(requirement):
            raise RunError(f'The method {self.method} asks what needs "{requirement}" in its requires().')

"""The actor that answers for named scorers, and trains those that learn."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from counterturn.actors.inference.engine import use_threads
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.scorer.cross_encoder import CrossEncoder, LearnedCrossEncoder
from counterturn.credit.combine import CreditPipeline, without_failures
from counterturn.credit.core.examiner import Pair, ScorerLesson
from counterturn.envs.core.episode import Group
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors

T = TypeVar("T")
Query = tuple[str, Sequence[Pair]]
"""A scorer's whole name, and what it is asked."""

POOLS = {False: "scorers", True: "learned_scorers"}
"""By whether they learn."""
FOLDER = "scorers"
"""In a checkpoint."""


@dataclass(frozen=True, kw_only=True)
class ScorerOptions:
    methods: Mapping[str, Plugin]
    learned: bool
    device: str
    threads: int


class ScorerHost(PoolActor):
    """One thread does all the work, so weights change between queries and never under one."""

    async def start(self, options: ScorerOptions, checkpoint: Path | None) -> None:
        if self._work is not None:  # It was out of reach, and not dead.
            return
        self._options, self._methods = options, CreditPipeline.build(options.methods)
        self._thread = ThreadPoolExecutor(1, initializer=use_threads, initargs=(options.threads,))
        self._load(checkpoint)
        self.begin()

    async def score(self, queries: Sequence[Query]) -> list[list[float]]:
        answers = await self._run(self._score, queries)
        self.work["turns"] += sum(map(len, answers))
        return answers

    async def learn(self, step: int, *payloads: bytes) -> None:
        """From groups that have entered a batch, and so have been scored for the last time."""
        await self._run(self._learn, step, payloads)

    async def save(self, checkpoint: Path) -> None:
        self.check()
        (checkpoint / FOLDER).mkdir(exist_ok=True)
        for name, model in self._learned().items():
            await self._run(model.save, _file(checkpoint, name))

    async def restore(self, checkpoint: Path | None) -> None:
        await self._run(self._load, checkpoint)

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        self.check()
        result = await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        for model in self._models.values():
            self.work["tokens"], model.tokens = self.work["tokens"] + model.tokens, 0
        return result

    def _load(self, checkpoint: Path | None) -> None:
        learned, device = self._options.learned, self._options.device
        kind = LearnedCrossEncoder if learned else CrossEncoder
        scorers = self._methods.scorers.items()
        self._models = {name: kind(own, device) for name, own in scorers if bool(own.lr) == learned}
        if checkpoint and (checkpoint / FOLDER).exists():
            for name, model in self._learned().items():
                model.load(_file(checkpoint, name))

    def _learned(self) -> dict[str, LearnedCrossEncoder]:
        return {name: own for name, own in self._models.items() if isinstance(own, LearnedCrossEncoder)}

    def _score(self, queries: Sequence[Query]) -> list[list[float]]:
        asked: dict[str, list[Pair]] = defaultdict(list)
        for name, pairs in queries:
            asked[name] += pairs
        answers = {name: iter(self._models[name].score(pairs)) for name, pairs in asked.items()}
        return [list(islice(answers[name], len(pairs))) for name, pairs in queries]

    @users_errors()
    def _learn(self, step: int, payloads: Sequence[bytes]) -> None:
        lessons: dict[str, list[ScorerLesson]] = defaultdict(list)
        for group in map(without_failures, map(Group.unpack, payloads)):
            for name, own in self._methods.lessons(group).items() if group.episodes else ():
                lessons[name] += own
        for name, model in self._learned().items():
            model.learn(lessons[name], derive_seed(name, step))


def _file(checkpoint: Path, name: str) -> Path:
    return checkpoint / FOLDER / f"{name}.safetensors"

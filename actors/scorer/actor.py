"""The actor that serves scorers by name, and trains those that learn."""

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
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.examiner import Pair, ScorerExample
from counterturn.credit.core.trained import trained_group, with_trained_branches
from counterturn.envs.core.episode import Group
from counterturn.envs.core.seeds import derive_seed
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import users_errors

T = TypeVar("T")
Query = tuple[str, Sequence[Pair]]
"""A query is a scorer's name, as `method.scorer`, and the pairs of texts to score."""

POOLS = {False: "scorers", True: "learned_scorers"}
"""The name of the pool for the scorers that learn, and for those that do not."""
FOLDER = "scorers"
"""The folder of a checkpoint that holds the learned scorers."""


@dataclass(frozen=True, kw_only=True)
class ScorerOptions:
    """Says which methods' scorers an actor hosts, whether those that learn or the others, and where they compute."""

    methods: Mapping[str, Plugin]
    learned: bool
    device: str
    threads: int


class ScorerHost(PoolActor):
    """Owns the scorers' models. One thread does all the work, so weights never change under a query."""

    async def start(self, options: ScorerOptions, checkpoint: Path | None) -> None:
        """Loads the scorers. Those that learn take their state from `checkpoint`, if it holds any."""
        if self._work is not None:  # It was out of reach, and not dead.
            return
        self._options = options
        self._methods = CreditPipeline.build(options.methods)
        self._thread = ThreadPoolExecutor(1, initializer=use_threads, initargs=(options.threads,))
        self._load(checkpoint)
        self.begin()

    async def score(self, queries: Sequence[Query]) -> list[list[float]]:
        """Returns a score for each pair of each query."""
        answers = await self._run(self._score, queries)
        self.work["turns"] += sum(map(len, answers))
        return answers

    async def learn(self, step: int, *payloads: bytes) -> None:
        """Trains the learned scorers on packed groups, which have entered a batch and so will not be scored again."""
        await self._run(self._learn, step, payloads)

    async def save(self, checkpoint: Path) -> None:
        """Writes the learned scorers into a checkpoint's folder."""
        self.check()
        (checkpoint / FOLDER).mkdir(exist_ok=True)
        for name, model in self._learned().items():
            await self._run(model.save, _file(checkpoint, name))

    async def restore(self, checkpoint: Path | None) -> None:
        """Loads the scorers anew, from a checkpoint or else from their pretrained weights."""
        await self._run(self._load, checkpoint)

    async def close(self) -> None:
        """Stops the thread, and drops the work that waits for it."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        self.check()
        result = await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        for model in self._models.values():
            self.work["tokens"] += model.tokens
            model.tokens = 0
        return result

    def _load(self, checkpoint: Path | None) -> None:
        learned = self._options.learned
        device = self._options.device
        kind = LearnedCrossEncoder if learned else CrossEncoder
        scorers = self._methods.scorers.items()
        self._models = {name: kind(scorer, device) for name, scorer in scorers if bool(scorer.lr) == learned}
        if checkpoint and (checkpoint / FOLDER).exists():
            for name, model in self._learned().items():
                model.load(_file(checkpoint, name))

    def _learned(self) -> dict[str, LearnedCrossEncoder]:
        return {name: model for name, model in self._models.items() if isinstance(model, LearnedCrossEncoder)}

    def _score(self, queries: Sequence[Query]) -> list[list[float]]:
        asked: dict[str, list[Pair]] = defaultdict(list)
        for name, pairs in queries:
            asked[name] += pairs
        answers = {name: iter(self._models[name].score(pairs)) for name, pairs in asked.items()}
        return [list(islice(answers[name], len(pairs))) for name, pairs in queries]

    @users_errors()
    def _learn(self, step: int, payloads: Sequence[bytes]) -> None:
        examples: dict[str, list[ScorerExample]] = defaultdict(list)
        for group in (trained_group(with_trained_branches(Group.unpack(payload))) for payload in payloads):
            for name, of_group in self._methods.scorer_examples(group).items() if group.episodes else ():
                examples[name] += of_group
        for name, model in self._learned().items():
            model.learn(examples[name], derive_seed(name, step))


def _file(checkpoint: Path, name: str) -> Path:
    return checkpoint / FOLDER / f"{name}.safetensors"

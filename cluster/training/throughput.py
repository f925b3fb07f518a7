"""Measures how fast a run goes, and how much of the time its learner and its replicas have nothing to do."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from counterturn.actors.inference.actor import BUSY, IDLE
from counterturn.actors.rpc.actor import ActorDied
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.runtime.pool import Pool
from counterturn.cluster.store.run_folder import MetricsRow
from counterturn.cluster.training.broadcaster import SyncCheck
from counterturn.cluster.training.trainer import TrainedStep

ANSWER_SECONDS = 1.0
"""How long the replicas get to report their times. Those of one that is later count in the next step."""


class Throughput:
    """Divides a run's time into steps with no gap between them, and relates each step's work to its time."""

    def __init__(self, replicas: Pool[Any]) -> None:
        self._replicas = replicas
        self._began = time.perf_counter()
        self._counted: Counter[str] = Counter()

    async def start(self) -> None:
        """Begins the first step's time, so that start-up and the first evaluation are in no step."""
        await self.count()
        self._lap()

    async def count(self) -> None:
        """Asks the replicas for their times now, without waiting for their next reports."""
        with suppress(ActorDied, TimeoutError):
            await asyncio.wait_for(self._replicas.count(), ANSWER_SECONDS)

    def end_step(self, batch: Batch, trained: TrainedStep, sync: SyncCheck) -> MetricsRow:
        """Returns the metrics of the time since the last step ended."""
        seconds, replicas = self._lap()
        distinct = sum(rank.sums["distinct_tokens"] for rank in trained.ranks)
        peak = sum(rank.peak_flops for rank in trained.ranks)
        working = trained.seconds + sync.sync_seconds + sync.check_seconds
        return {
            "step_seconds": seconds,
            "mfu": _ratio(sum(rank.flops for rank in trained.ranks), peak * trained.seconds),
            "tokens_per_second": _ratio(distinct, seconds),
            "learner_tokens_per_second": _ratio(distinct, trained.seconds),
            "sampled_tokens_per_second": _ratio(batch.total.counts["sampled_tokens"], seconds),
            "learner_idle_share": _ratio(seconds - working, seconds),
            "replica_idle_share": _ratio(replicas[IDLE], replicas[IDLE] + replicas[BUSY]),
        }

    def _lap(self) -> tuple[float, Counter[str]]:
        """Returns the seconds and the replicas' counts since the last call."""
        began, self._began = self._began, time.perf_counter()
        counted, self._counted = self._counted, self._replicas.work.copy()
        return self._began - began, self._counted - counted


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None

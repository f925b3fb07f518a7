"""Computes and records each step's row of `metrics.jsonl`."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.monitoring.status import POOLS
from counterturn.cluster.rollout.failure_policy import FailurePolicy
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.store.run_folder import MetricsRow
from counterturn.cluster.training.broadcaster import SyncCheck
from counterturn.cluster.training.throughput import Throughput
from counterturn.cluster.training.trainer import TrainedStep
from counterturn.learner.model.routing import routing_metrics

SUMMARIES: dict[str, dict[str, Callable[[list[float]], Any]]] = {
    "sum": {"": sum},
    "mean": {"": np.mean},
    "spread": {"": np.mean, "_std": np.std, "_min": min, "_max": max},
}


@dataclass
class StepRecord:
    """The results of the stages after the learner's step. Each keeps its default if its stage does not finish."""

    sync: SyncCheck = field(default_factory=SyncCheck)
    evaluation: MetricsRow = field(default_factory=dict)


class StepRecorder:
    """Writes each trained step's metrics, and stops the run if its gradients are not finite or a budget is used up."""

    def __init__(
        self,
        steps: int,
        monitor: Monitor,
        failures: FailurePolicy,
        budget: LLMBudget,
        throughput: Throughput,
        stop: Callable[[], None],
    ) -> None:
        self._steps = steps
        self._monitor = monitor
        self._failures = failures
        self._budget = budget
        self._throughput = throughput
        self._stop = stop

    @asynccontextmanager
    async def recording(self, step: int, batch: Batch, trained: TrainedStep) -> AsyncIterator[StepRecord]:
        """Gives a record to fill in, and writes the step's row when the block ends, even by an error."""
        record = StepRecord()
        try:
            self._failures.review_updates(step, trained.ranks[0].skipped_updates)
            yield record
            await self._budget.count()
            await self._throughput.count()
        finally:
            self._monitor.exporter.observe_turns(batch.total.seconds)
            row = step_row(step, batch, trained, record.sync) | self._throughput.end_step(batch, trained, record.sync)
            self._monitor.record(row | record.evaluation | self._budget.line())
        if step < self._steps and self._budget.excess():
            self._stop()


def _total(counters: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)  # Adding counters would drop negative sums.
    return total


def _branches(total: RolloutStats) -> MetricsRow:
    counts = total.counts
    return {
        "branches": counts["branches"],
        "failed_branches": total.branch_causes.total(),
        "skipped_branches": counts["asked_branches"] - counts["branches"],
        "branch_tokens": counts["branch_tokens"],
    }


def _reported(total: RolloutStats) -> MetricsRow:
    """Returns the metrics that methods reported while they examined the groups."""
    line: MetricsRow = {}
    for (name, summary), values in total.reports.items():
        for suffix, function in SUMMARIES[summary].items():
            value = float(function(values)) if values or summary == "sum" else math.nan
            line[f"credit_{name}{suffix}"] = value if math.isfinite(value) else None
    return line


def step_row(step: int, batch: Batch, trained: TrainedStep, sync: SyncCheck) -> MetricsRow:
    """Returns a step's metrics. A mean over nothing is None, as is one that is not finite."""
    counts = batch.total.counts
    sums = _total(rank.sums for rank in trained.ranks)
    parts = _total(rank.part_sums for rank in trained.ranks)
    turns = _total(rank.part_counts for rank in trained.ranks)
    observed = sums["observation_tokens"]
    versions = (group.stats.oldest_version for group in batch.groups)
    lags = [step - 1 - version for version in versions if version is not None] or [0]

    def mean(total: float, count: float) -> float | None:
        return total / count if count and math.isfinite(total) else None

    return {
        "step": step,
        **dict.fromkeys(("reward", "success", "turns")),
        **batch.total.means(),
        "entropy": mean(sums["entropy"], sums["tokens"]),
        # Only tokens that both sides computed under the same weights say whether the two agree.
        "mismatch_kl": mean(sums["fresh_kl"] + sync.kl_sum, sums["fresh_tokens"] + sync.tokens),
        "stale_kl": mean(sums["stale_kl"], sums["tokens"] - sums["fresh_tokens"]),
        "self_check_gap": sync.gap,
        "loss": mean(sums["loss"], sums["tokens"]),
        **({"observation_loss": mean(sums["observation_loss"], observed)} if observed else {}),
        "clipped_share": mean(sums["clipped"], sums["tokens"]),
        "masked_share": mean(sums["masked"], sums["tokens"]),
        "grad_norm": trained.ranks[0].grad_norm,
        "skipped_updates": trained.ranks[0].skipped_updates,
        **routing_metrics(sums),
        **{f"credit_{name}": mean(total, turns[name]) for name, total in parts.items()},
        **_reported(batch.total),
        "lag": max(lags),
        "mean_lag": sum(lags) / len(lags),
        "episodes": counts["episodes"],
        "tied_groups": counts["tied_groups"],
        "dropped_groups": len(batch.dropped),
        "failed_episodes": counts["failed"],
        "forfeited_episodes": counts["forfeited"],
        "truncated_episodes": counts["truncated"],
        "untrained_turns": counts["untrained_turns"],
        "cut_actions": counts["cut_actions"],
        "sampled_tokens": counts["sampled_tokens"],
        "distinct_tokens": sums["distinct_tokens"],
        "computed_tokens": sums["computed_tokens"],
        "tree_tokens": sums["tree_tokens"],
        **(_branches(batch.total) if counts["asked_branches"] else {}),
        "rollout_seconds": batch.seconds,
        "wait_seconds": batch.wait_seconds,
        "learner_seconds": trained.seconds,
        "sync_seconds": sync.sync_seconds,
        "check_seconds": sync.check_seconds,
        **({"turn_llm_seconds": mean(batch.total.llm_seconds, counts["turns"])} if batch.total.llm_seconds else {}),
        **{
            f"turn_{pool}_seconds": mean(sum(seconds), len(seconds))
            for pool in POOLS
            for seconds in [batch.total.seconds.get(pool, [])]
        },
    }

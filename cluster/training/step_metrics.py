"""A step's line in `metrics.jsonl`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from counterturn.actors.learner.actor import StepStats
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.cluster.monitoring.status import POOLS
from counterturn.cluster.runtime.batch import Batch
from counterturn.cluster.store.run_folder import MetricsRow
from counterturn.cluster.training.publisher import SyncCheck

SUMMARIES: dict[str, dict[str, Callable[[list[float]], Any]]] = {
    "sum": {"": sum},
    "mean": {"": np.mean},
    "spread": {"": np.mean, "_std": np.std, "_min": min, "_max": max},
}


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
    line: MetricsRow = {}
    for (name, summary), values in total.reports.items():
        for suffix, function in SUMMARIES[summary].items():
            value = float(function(values)) if values or summary == "sum" else math.nan
            line[f"credit_{name}{suffix}"] = value if math.isfinite(value) else None
    return line


def step_line(
    step: int, batch: Batch, reports: Sequence[StepStats], agreement: SyncCheck, seconds: Mapping[str, float]
) -> MetricsRow:
    """A mean over nothing is None, as is one that is not finite."""
    counts, sums = batch.total.counts, _total(report.sums for report in reports)
    parts, turns = _total(own.part_sums for own in reports), _total(own.part_counts for own in reports)
    oldest = batch.total.oldest_version

    def mean(total: float, count: float) -> float | None:
        return total / count if count and math.isfinite(total) else None

    return {
        "step": step,
        **dict.fromkeys(("reward", "success", "turns")),
        **batch.total.means(),
        "entropy": mean(sums["entropy"], sums["tokens"]),
        # Only tokens that both sides computed under the same weights say whether the two agree.
        "mismatch_kl": mean(sums["fresh_kl"] + agreement.kl_sum, sums["fresh_tokens"] + agreement.tokens),
        "stale_kl": mean(sums["stale_kl"], sums["tokens"] - sums["fresh_tokens"]),
        "self_check_gap": agreement.gap,
        "loss": mean(sums["loss"], sums["tokens"]),
        "clipped_share": mean(sums["clipped"], sums["tokens"]),
        "masked_share": mean(sums["masked"], sums["tokens"]),
        "grad_norm": reports[0].grad_norm,
        "skipped_updates": reports[0].skipped_updates,
        **{f"credit_{name}": mean(total, turns[name]) for name, total in parts.items()},
        **_reported(batch.total),
        "lag": 0 if oldest is None else step - 1 - oldest,
        "episodes": counts["episodes"],
        "tied_groups": counts["tied_groups"],
        "dropped_groups": len(batch.dropped),
        "failed_episodes": counts["failed"],
        "forfeited_episodes": counts["forfeited"],
        "truncated_episodes": counts["truncated"],
        "cut_actions": counts["cut_actions"],
        "sampled_tokens": counts["sampled_tokens"],
        "tree_tokens": sums["tree_tokens"],
        **(_branches(batch.total) if counts["asked_branches"] else {}),
        "rollout_seconds": batch.seconds,
        **{f"{stage}_seconds": own for stage, own in seconds.items()},
        "sync_seconds": agreement.sync_seconds,
        "check_seconds": agreement.check_seconds,
        **({"turn_llm_seconds": mean(batch.total.llm_seconds, counts["turns"])} if batch.total.llm_seconds else {}),
        **{
            f"turn_{pool}_seconds": mean(sum(own), len(own))
            for pool in POOLS
            for own in [batch.total.seconds.get(pool, [])]
        },
    }

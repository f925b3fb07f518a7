"""Gives 95% intervals for means over episodes, clustered by task since a task's episodes are not independent."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

Z = NormalDist().inv_cdf(0.975)


def _variance_of_mean(values: Sequence[float], tasks: Sequence[int]) -> float:
    """Returns the cluster-robust variance of the mean, with tasks as the clusters."""
    deviations = np.bincount(np.unique(tasks, return_inverse=True)[1], np.subtract(values, np.mean(values)))
    return float(np.square(deviations).sum()) / len(values) ** 2


def mean_interval(values: Sequence[float], tasks: Sequence[int]) -> list[float] | None:
    """Returns the normal interval of the mean, or None with fewer than two tasks. `tasks` has each value's task."""
    count = len(set(tasks))
    if count < 2:
        return None
    mean = float(np.mean(values))
    half = Z * math.sqrt(_variance_of_mean(values, tasks) * count / (count - 1))
    return [mean - half, mean + half]


def share_interval(values: Sequence[float], tasks: Sequence[int]) -> list[float]:
    """Returns Wilson's interval for a success rate, at the effective sample size of the clustered episodes."""
    share = float(np.mean(values))
    variance = _variance_of_mean(values, tasks)
    count = min(len(values), share * (1 - share) / variance) if variance else len(set(tasks))
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def success_of(line: Mapping[str, Any], prefix: str = "") -> float:
    """Returns the success rate in a line of `metrics.jsonl`, over all the episodes that were asked for.

    `prefix` is `eval_` for the held-out rate. A stored line that does not count forfeited episodes left the failed
    ones out of its rate, so they are put back in.
    """
    rate = float(line[f"{prefix}success"])
    failed, played = line.get(f"{prefix}failed_episodes"), line.get(f"{prefix}episodes")
    if f"{prefix}forfeited_episodes" in line or not (isinstance(failed, int) and isinstance(played, int) and played):
        return rate
    return rate * (1 - failed / played)

"""Computes rank correlations between advantages and worth, and the ceiling that the forks' noise puts on them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.audit.bootstrap import centred, estimate, ratio
from counterturn.credit.audit.worth import Turns
from counterturn.credit.core.standardize import Floats

MEASURES = ("correlation", "tied", "beyond_outcome")
Estimate = tuple[float | None, list[float] | None]
"""A value and its 95% interval. Either is None where the data do not give one."""


def _quantized(values: Floats, like: Floats) -> Floats:
    """Rounds values to billionths of the largest of `like`, so that rounding errors decide no rank or sign."""
    return np.round(values / (np.abs(like).max() or 1) * 1e9)


def _ranks(values: Floats) -> Floats:
    """Returns centred ranks. Equal values share the mean of their ranks."""
    _, number, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2 - len(values) / 2)[number])


def _pearson(count: Floats, x: Floats, y: Floats, xx: Floats, yy: Floats, xy: Floats) -> Floats:
    return ratio(count * xy - x * y, np.sqrt(np.maximum((count * xx - x * x) * (count * yy - y * y), 0)))


def rank_correlation(given: Floats, truth: Floats, groups: NDArray[np.int64]) -> Estimate:
    """Returns Spearman's correlation of two arrays [turns], with a 95% interval from resampling `groups` [turns].

    It is 0 for a constant `given`, and None for a constant `truth`.
    """
    if len(np.unique(truth)) < 2:
        return None, None
    x, y = _ranks(given), _ranks(truth)
    return estimate(_pearson, [np.ones(len(x)), x, y, x * x, y * y, x * y], groups)


def _correlation(measure: str, given: Floats, truth: Floats, turns: Turns) -> Estimate:
    episode = turns.episode
    chosen = turns.tied if measure == "tied" else np.full(len(given), True)
    x, y = given, truth
    if measure == "beyond_outcome":  # An episode's worths add up to its outcome, so all else lies within the episode.
        x = centred(given, episode)
        y = centred(truth, episode)
        chosen = np.bincount(episode)[episode] > 1
    return rank_correlation(_quantized(x, given)[chosen], _quantized(y, truth)[chosen], turns.group[chosen])


def ceilings(turns: Turns, *, noiseless: bool) -> dict[str, float | None]:
    """Returns, for each measure, the most that any method can score against these forks.

    Without `noiseless`, it returns what a second set of as many forks scores. Two sets share only what is not noise, so
    that score is their correlation, and the noiseless ceiling is its square root.
    """

    def ceiling(measure: str) -> float | None:
        shared, _ = _correlation(measure, turns.second_worth, turns.worth, turns)
        return math.sqrt(max(0.0, shared)) if noiseless and shared is not None else shared

    return {measure: ceiling(measure) for measure in MEASURES}


def agreement(advantage: Floats, turns: Turns) -> dict[str, Any]:
    """Returns each measure of how well `advantage` [turns] agrees with the turns' worth, and their intervals."""
    found = {measure: _correlation(measure, advantage, turns.worth, turns) for measure in MEASURES}
    given = _quantized(advantage, advantage)
    worth = _quantized(turns.worth, turns.worth)
    has_bits = ~np.isnan(turns.bits)
    if has_bits.any():
        found["bits"] = rank_correlation(given[has_bits], turns.bits[has_bits], turns.group[has_bits])
    right = ((1 + np.sign(given) * np.sign(worth)) / 2)[worth != 0]  # No advantage is as good as a coin.
    terms = [right, np.ones(len(right))]
    found["right_signs"] = estimate(ratio, terms, turns.group[worth != 0]) if len(right) else (None, None)
    return {name: value for name, (value, _) in found.items()} | {
        "signal": float(np.mean(np.bincount(turns.group, given != 0) > 0)),
        "intervals": {name: interval for name, (_, interval) in found.items()},
    }

"""95% intervals and tests over seeds, by a stratified bootstrap that stays honest with few of them.

Percentiles of resampled means never leave the range of the seeds, which for three holds the truth 75% of the time.
So the resamples give the standard error alone, and Student's t says how many of those an interval needs.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Values = NDArray[np.float64]

ALPHA = 0.05
RESAMPLES = 20_000
LEAST_VARIANCE = 1e-24
"""Below it, seeds differ by rounding alone."""


@dataclass(frozen=True)
class Sample:
    """One group's runs in one stratum."""

    values: Values
    """[seeds, ...]. Each place in the later axes is a question of its own."""
    seeds: tuple[int, ...]
    grain: float = 0.0
    """The least step between two values, such as one episode's share. Seeds that agree do so only to within it."""


@dataclass(frozen=True)
class Estimate:
    """All but `value` are NaN where a stratum has one seed."""

    value: Values
    low: Values
    high: Values
    p: Values
    """Two-sided, against a true value of 0."""


def mean(strata: Sequence[Sample]) -> Estimate:
    """Estimates the mean over the strata, which count alike however many seeds each has.

    Where all strata have the same seeds, a seed's runs are drawn together, since its luck may carry between them.
    """
    if len({own.seeds for own in strata}) == 1:
        summed = np.sum([own.values for own in strata], axis=0)
        return _estimate([(summed, math.hypot(*(own.grain for own in strata)))], len(strata))
    return _estimate([(own.values, own.grain) for own in strata], len(strata))


def difference(strata: Sequence[Sample], baseline: Sequence[Sample]) -> Estimate:
    """Where both sides have the same seeds, a seed's two runs are drawn together, and what they share cancels."""
    terms = []
    for own, other in zip(strata, baseline, strict=True):
        if own.seeds == other.seeds:
            terms.append((own.values - other.values, float(np.hypot(own.grain, other.grain))))
        else:
            terms += [(own.values, own.grain), (-other.values, other.grain)]
    return _estimate(terms, len(strata))


def holm(p: Values) -> Values:
    """Corrects the p-values along the first axis for their number."""
    order = np.argsort(p, axis=0)
    factors = np.arange(len(p), 0, -1).reshape(-1, *[1] * (p.ndim - 1))
    rising = np.maximum.accumulate(np.take_along_axis(p, order, 0) * factors).clip(max=1)
    return np.take_along_axis(rising, np.argsort(order, axis=0), 0)


@functools.cache
def _resampled(count: int) -> Values:
    """The covariance of the seeds' weights over the resamples. Drawing one fewer than there are takes away the bias."""
    draws = np.random.default_rng(count).multinomial(count - 1, np.full(count, 1 / count), RESAMPLES)
    return np.cov(draws.T / (count - 1), dtype=np.float64)


def _variance_of_mean(values: Values, grain: float) -> Values:
    centred = values - values.mean(0)
    variance = (centred * np.tensordot(_resampled(len(values)), centred, 1)).sum(0)
    return np.asarray(np.maximum(variance, max(grain**2 / 12 / len(values), LEAST_VARIANCE)))


def _estimate(terms: Sequence[tuple[Values, float]], strata: int) -> Estimate:
    """Of the sum of the terms' means over `strata`. The terms are resampled apart, so their variances add."""
    value = np.asarray(sum(values.mean(0) for values, _ in terms)) / strata
    if any(len(values) < 2 for values, _ in terms):
        return Estimate(value, *[np.full_like(value, np.nan)] * 3)
    parts = [(_variance_of_mean(values, grain), len(values) - 1) for values, grain in terms]
    variance = sum(own for own, _ in parts)
    freedom = 1 / sum((own / variance) ** 2 / degrees for own, degrees in parts)  # Satterthwaite's.
    error = np.sqrt(variance) / strata
    half = stdtrit(freedom, 1 - ALPHA / 2) * error
    return Estimate(value, value - half, value + half, 2 * stdtr(freedom, -np.abs(value) / error))

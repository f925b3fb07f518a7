"""Gives 95% intervals and p-values over seeds, by Student's t test and Welch's.

Every estimate here is a sum of independent sample means. With one term that is a one-sample or paired t test, with
two it is Welch's test, and strata add more terms. `scipy.stats.ttest_*` take at most two samples and have no floor
for the variance, so this module adds up the variances itself and takes only the t distribution from SciPy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Values = NDArray[np.float64]

ALPHA = 0.05
LEAST_VARIANCE = 1e-24
"""Below this variance, seeds differ only by rounding."""


@dataclass(frozen=True)
class Sample:
    """The values of one group's runs in one stratum, a row for each seed."""

    values: Values
    """[seeds, ...]. Each position along the later axes, such as a point of a curve, is tested separately."""
    seeds: tuple[int, ...]
    resolution: float = 0.0
    """The smallest step between two values, such as one episode's share of a success rate.

    It sets a floor for the variance, since seeds with equal values agree only to within one step.
    """


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval and p-value. All but `value` are NaN if a stratum has only one seed."""

    value: Values
    low: Values
    high: Values
    p: Values
    """The two-sided p-value against a true value of 0."""


def mean(strata: Sequence[Sample]) -> Estimate:
    """Estimates a group's mean over its strata, which have equal weight however many seeds each has.

    If all strata have the same seeds, each seed's runs count as one observation, since they may be correlated.
    """
    if len({sample.seeds for sample in strata}) == 1:
        summed = np.sum([sample.values for sample in strata], axis=0)
        resolution = math.hypot(*(sample.resolution for sample in strata))
        return _t_test([Sample(summed, strata[0].seeds, resolution)], len(strata))
    return _t_test(strata, len(strata))


def difference(strata: Sequence[Sample], baseline: Sequence[Sample]) -> Estimate:
    """Estimates a group's mean minus the baseline's, over strata of equal weight.

    In a stratum where both sides have the same seeds, the runs are paired by seed, which cancels what they share.
    """
    terms = []
    for group, base in zip(strata, baseline, strict=True):
        if group.seeds == base.seeds:
            terms.append(Sample(group.values - base.values, group.seeds, math.hypot(group.resolution, base.resolution)))
        else:
            terms += [group, Sample(-base.values, base.seeds, base.resolution)]
    return _t_test(terms, len(strata))


def holm(p: Values) -> Values:
    """Applies Holm's correction for multiple comparisons to p-values of shape [comparisons, ...]."""
    order = np.argsort(p, axis=0)
    factors = np.arange(len(p), 0, -1).reshape(-1, *[1] * (p.ndim - 1))
    rising = np.maximum.accumulate(np.take_along_axis(p, order, 0) * factors).clip(max=1)
    return np.take_along_axis(rising, np.argsort(order, axis=0), 0)


def _variance_of_mean(sample: Sample) -> Values:
    """Returns the squared standard error, counting at least the variance of rounding to the sample's resolution."""
    variance = np.maximum(sample.values.var(0, ddof=1), sample.resolution**2 / 12)
    return np.asarray(np.maximum(variance / len(sample.values), LEAST_VARIANCE))


def _t_test(terms: Sequence[Sample], strata: int) -> Estimate:
    """Tests the sum of independent samples' means, divided by `strata`, with Welch's degrees of freedom."""
    value = np.asarray(sum(term.values.mean(0) for term in terms)) / strata
    if any(len(term.values) < 2 for term in terms):
        return Estimate(value, *[np.full_like(value, np.nan)] * 3)
    parts = [(_variance_of_mean(term), len(term.values) - 1) for term in terms]
    variance = sum(part for part, _ in parts)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)  # The Welch-Satterthwaite equation.
    error = np.sqrt(variance) / strata
    low, high = stats.t.interval(1 - ALPHA, freedom, loc=value, scale=error)
    return Estimate(value, low, high, 2 * stats.t.sf(np.abs(value) / error, freedom))

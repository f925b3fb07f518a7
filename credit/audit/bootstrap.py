"""Bootstraps intervals for statistics that are functions of sums over turns.

It resamples whole groups, since the turns of a group are not independent.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.standardize import Floats

DRAWS = 2000
FEWEST_GROUPS = 8
"""With fewer groups, a bootstrap's interval is far too narrow."""


def group_sums(terms: Sequence[Floats], groups: NDArray[np.int64]) -> Floats:
    """Returns the sums [1 + DRAWS, terms] of each term [turns]: over all groups, then over each resample of them."""
    number = np.unique(groups, return_inverse=True)[1]
    sums = np.array([np.bincount(number, term) for term in terms]).T
    count = len(sums)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS)
    return np.vstack([sums.sum(0), weights @ sums])


def t_quantile(level: float, count: int) -> float:
    """Returns about how many standard errors Student's interval reaches to each side, for `count` observations."""
    z = NormalDist().inv_cdf((1 + level) / 2)
    return z + (z**3 + z) / (4 * (count - 1))


def interval(draws: Floats, groups: int, level: float) -> list[float] | None:
    """Returns the percentile interval of `draws`, widened as Student's t would for so few groups.

    It is None with fewer than `FEWEST_GROUPS`.
    """
    if groups < FEWEST_GROUPS:
        return None
    t = t_quantile(level, groups)
    tail = NormalDist().cdf(-t * math.sqrt(groups / (groups - 1)))
    return [float(end) for end in np.quantile(draws, [tail, 1 - tail])]


def estimate(
    statistic: Callable[..., Floats], terms: Sequence[Floats], groups: NDArray[np.int64]
) -> tuple[float, list[float] | None]:
    """Returns a statistic's value and 95% interval. `statistic` takes the sum of each of the `terms` [turns]."""
    values = statistic(*group_sums(terms, groups).T)
    return float(values[0]), interval(values[1:], len(np.unique(groups)), 0.95)


def ratio(above: Floats, below: Floats) -> Floats:
    """Returns above / below, and 0 where `below` is not positive."""
    return np.asarray(above / np.where(below > 0, below, np.inf))


def centred(values: Floats, cells: NDArray[np.int64]) -> Floats:
    """Returns each value less the mean of the values that have the same number in `cells`. Both are [turns]."""
    number = np.unique(cells, return_inverse=True)[1]
    return np.asarray(values - (np.bincount(number, values) / np.bincount(number))[number], dtype=np.float64)

"""Centres and standardises values within a group, with exact zeros where they are tied."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def is_tied(values: ArrayLike) -> bool:
    """Returns whether the values have zero variance, up to float32 rounding. Fewer than two values are tied."""
    array = np.asarray(values, dtype=np.float64)
    return array.size < 2 or bool(np.ptp(array) <= 2 * float(np.finfo(np.float32).eps) * np.abs(array).max())


def center(values: Floats) -> Floats:
    """Returns x − mean for values [n], or exact zeros if they are tied."""
    return np.zeros(len(values)) if is_tied(values) else np.asarray(values - values.mean())


def standardize(values: ArrayLike, counts: ArrayLike | None = None) -> Floats:
    """Returns (x − mean) / (sample std + 1e-6) for values [n], or exact zeros if they are tied.

    With `counts` [n], value i enters the mean and the standard deviation `counts[i]` times.
    """
    array = np.asarray(values, dtype=np.float64)
    sample = array if counts is None else np.repeat(array, np.asarray(counts, dtype=np.int64))
    if is_tied(sample):
        return np.zeros_like(array)
    return np.asarray((array - sample.mean()) / (sample.std(ddof=1) + 1e-6))


def moments(values: Floats) -> dict[str, float]:
    """Returns the count, the sum and the sum of squares of values [n], which can be added up over groups."""
    return {"count": len(values), "sum": float(values.sum()), "squares": float(np.square(values).sum())}


def mean_and_std(totals: Mapping[str, float]) -> tuple[float, float]:
    """Returns the mean and the sample standard deviation from summed `moments`. The latter is exactly 0 for a tie."""
    count = totals.get("count", 0)
    if not count:
        return 0.0, 0.0
    mean = totals["sum"] / count
    deviation = totals["squares"] - count * mean**2
    return mean, 0.0 if count < 2 or deviation <= 1e-13 * totals["squares"] else (deviation / (count - 1)) ** 0.5

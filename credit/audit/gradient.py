"""Compares a method's policy gradient with GRPO's on the same batches, and with that from true worth on others.

Each measure is built from inner products of the batches' gradients. Two batches are independent, so the mean product
of different batches estimates that of the expected gradients, however noisy each batch is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.audit.bootstrap import FEWEST_GROUPS, t_quantile
from counterturn.credit.core.standardize import Floats

Gradients = NDArray[np.float32]
"""One method's gradient on each batch, as [batches, weights]."""

MEASURES = ("grpo_cosine", "agreement", "over_grpo")


def _products(one: Gradients, other: Gradients) -> Floats:
    return np.asarray(one.astype(np.float64) @ other.T.astype(np.float64))


def _within(products: Floats) -> float:
    """Returns the mean product of two gradients on the same batch."""
    return float(np.diagonal(products).mean())


def _between(products: Floats) -> float:
    """Returns the mean product of two gradients on different batches, or NaN if there is only one batch."""
    count = len(products)
    return float((products.sum() - np.trace(products)) / (count * (count - 1))) if count > 1 else math.nan


def _over_root(above: float, square: float) -> float:
    return above / math.sqrt(square) if square > 0 else math.nan


@dataclass(frozen=True)
class _Products:
    """The inner products [batches, batches] of one method's gradients: with its own, GRPO's and those from worth."""

    own: Floats
    grpo: Floats
    worth: Floats

    def of(self, batches: NDArray[np.int64]) -> "_Products":
        return _Products(*(each[np.ix_(batches, batches)] for each in (self.own, self.grpo, self.worth)))

    def progress(self, batches_per_step: float) -> float:
        """Returns the expected product of a step's gradient, scaled to length 1, with the true gradient."""
        signal = max(0.0, _between(self.own))
        noise = max(0.0, _within(self.own) - signal)
        return _over_root(_between(self.worth), signal + noise / batches_per_step)


class Yardsticks:
    """Holds the gradients of GRPO and of true worth on some batches, and measures other gradients against them.

    `worths` has the gradients from each independent set of forks. A training step has `batches_per_step` such batches.
    """

    def __init__(self, grpo: Gradients, worths: Sequence[Gradients], batches_per_step: float) -> None:
        self._grpo = grpo
        self._worth = np.mean(worths, axis=0)
        self._batches_per_step = batches_per_step
        self._of_grpo = self._products_of(grpo)
        noiseless = _products(self._worth, self._worth)
        # On one batch, the forks' noise differs between two sets, so their product leaves it out.
        pairs = (np.diagonal(_products(one, other)) for one, other in combinations(worths, 2))
        np.fill_diagonal(noiseless, np.mean(list(pairs), axis=0))
        self._of_worth = _Products(noiseless, _products(self._worth, grpo), noiseless)

    def measure(self, gradients: Gradients) -> dict[str, Any]:
        """Returns each of `MEASURES` for a method's gradients, and their 95% intervals."""
        return self._row(self._products_of(gradients))

    def ceiling(self) -> dict[str, Any]:
        """Returns the same for the gradient from true worth, as if it came from endless forks."""
        return self._row(self._of_worth)

    def _products_of(self, gradients: Gradients) -> _Products:
        return _Products(*(_products(gradients, other) for other in (gradients, self._grpo, self._worth)))

    def _row(self, products: _Products) -> dict[str, Any]:
        batches = np.arange(count := len(products.own))
        values = self._measures(products, batches)
        halves = np.full(len(MEASURES), np.nan)
        if count >= FEWEST_GROUPS:  # The jackknife. A bootstrap would draw a batch twice, and pair it with itself.
            others = np.array([self._measures(products, np.delete(batches, batch)) for batch in batches])
            halves = t_quantile(0.95, count) * others.std(axis=0) * math.sqrt(count - 1)
        row = {name: None if math.isnan(value) else value for name, value in zip(MEASURES, values, strict=True)}
        intervals = {
            name: None if math.isnan(value + half) else [value - half, value + half]
            for name, value, half in zip(MEASURES, values, halves.tolist(), strict=True)
        }
        return row | {"intervals": intervals}

    def _measures(self, products: _Products, batches: NDArray[np.int64]) -> list[float]:
        own, grpo, worth = (each.of(batches) for each in (products, self._of_grpo, self._of_worth))
        progress, baseline = (each.progress(self._batches_per_step) for each in (own, grpo))
        true_square = _between(worth.own)
        return [
            _over_root(_within(own.grpo), _within(own.own) * _within(grpo.own)),
            _over_root(progress, true_square),
            progress / baseline if baseline > 0 and true_square > 0 else math.nan,
        ]

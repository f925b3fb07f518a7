"""Reproduces the train and test splits that UserRL's own scripts make."""

from typing import Any

from counterturn.envs.core.protocol import Split

Sides = list[Split | None]
"""The split of each task. The makers leave some tasks out of both."""


def makers_shuffler() -> Any:
    import numpy as np

    return np.random.RandomState(42)


def dealt(count: int, train: int, test: int | None = None, shuffler: Any = None) -> Sides:
    """The makers' way to split a file: shuffle it, and take so many tasks to train on, then so many or all to test."""
    order = list(range(count))
    (shuffler or makers_shuffler()).shuffle(order)
    sides: Sides = [None] * count
    for place, task in enumerate(order[: None if test is None else train + test]):
        sides[task] = "train" if place < train else "test"
    return sides

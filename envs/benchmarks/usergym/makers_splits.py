"""Reproduces the train and test splits that UserRL's own scripts make."""

from typing import Any

from counterturn.envs.core.protocol import Split

Sides = list[Split | None]
"""Gives the split of each task, or None for a task that UserRL leaves out of both."""


def makers_shuffler() -> Any:
    """Returns a new random generator with the seed of UserRL's scripts."""
    import numpy as np

    return np.random.RandomState(42)


def dealt(count: int, train: int, test: int | None = None, shuffler: Any = None) -> Sides:
    """Splits `count` tasks as UserRL does: after a shuffle, `train` are for training and the next `test` are held out.

    If `test` is None, all the remaining tasks are held out.
    """
    order = list(range(count))
    (shuffler or makers_shuffler()).shuffle(order)
    sides: Sides = [None] * count
    for place, task in enumerate(order[: None if test is None else train + test]):
        sides[task] = "train" if place < train else "test"
    return sides

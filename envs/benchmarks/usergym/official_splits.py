"""Reproduces the train and test splits that UserRL's own scripts make."""

from typing import Any

from counterturn.envs.core.protocol import Split

TaskSplits = list[Split | None]
"""Gives the split of each task, or None for a task that UserRL leaves out of both."""


def official_shuffler() -> Any:
    """Returns a new random generator with the seed of UserRL's scripts."""
    import numpy as np

    return np.random.RandomState(42)


def shuffle_and_split(count: int, train: int, test: int | None = None, shuffler: Any = None) -> TaskSplits:
    """Splits `count` tasks as UserRL does: after a shuffle, `train` are for training and the next `test` are held out.

    If `test` is None, all the remaining tasks are held out.
    """
    order = list(range(count))
    (shuffler or official_shuffler()).shuffle(order)
    splits: TaskSplits = [None] * count
    for place, task in enumerate(order[: None if test is None else train + test]):
        splits[task] = "train" if place < train else "test"
    return splits

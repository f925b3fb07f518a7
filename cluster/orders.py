"""Which tasks are played when. Each answer depends on the step alone, so a resumed run goes on where it was."""

import functools
from collections.abc import Sequence

import numpy as np

from counterturn.actors.worker import Order
from counterturn.cluster.options import Recipe
from counterturn.envs.seeds import derive_seed


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, seed: int) -> Sequence[int]:
    order: list[int] = np.random.default_rng(seed).permutation(count).tolist()
    return order


def _task(tasks: Sequence[int], position: int, *stream: int | str) -> int:
    """Every task comes once before any comes again."""
    epoch, offset = divmod(position, len(tasks))
    return int(tasks[_shuffled(len(tasks), derive_seed(*stream, epoch))[offset]])


def training_orders(recipe: Recipe, tasks: Sequence[int], step: int) -> list[Order]:
    orders = []
    for position in range((step - 1) * recipe.rollout.groups, step * recipe.rollout.groups):
        task = _task(tasks, position, "train", recipe.seed)
        seed = derive_seed("train", recipe.seed, task, position)
        size = recipe.rollout.group_size
        orders.append(Order(id=position, task=task, seed=seed, sampling_seed=derive_seed(seed), size=size))
    return orders


def evaluation_orders(recipe: Recipe, tasks: Sequence[int], episodes: int) -> list[Order]:
    """The same games at every step and for every seed. The run's seed changes only what the policy samples."""
    orders = []
    for position in range(episodes):
        task = _task(tasks, position, "eval")
        seed = derive_seed("eval", task, position)
        orders.append(Order(id=position, task=task, seed=seed, sampling_seed=derive_seed(seed, recipe.seed), size=1))
    return orders

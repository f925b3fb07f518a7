"""Chooses the task and the seeds of each group.

Each choice is a pure function of the recipe and the group's position, so a resumed run continues the same sequence.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

import numpy as np

from counterturn.actors.rollout.request import GroupRequest
from counterturn.cluster.config.schema import Recipe
from counterturn.envs.core.seeds import derive_seed
from counterturn.learner.training.minibatches import REPLACEMENTS

LONGEST_CYCLE = 10_000
"""The number of groups after which, at the latest, a mixture's parts have come in proportion to their weights."""


@dataclass(frozen=True)
class MixtureComponent:
    """One environment's tasks in a split, with its sampling weight.

    `tasks` holds the environment's task numbers. In a mixture, the run's number for a task is `first` plus that.
    """

    tasks: Sequence[int]
    part: str = ""
    first: int = 0
    weight: float = 1.0


def count(components: Sequence[MixtureComponent]) -> int:
    """Returns the total number of tasks in the components."""
    return sum(len(component.tasks) for component in components)


@functools.lru_cache(maxsize=64)
def _shuffled(count: int, seed: int) -> Sequence[int]:
    order: list[int] = np.random.default_rng(seed).permutation(count).tolist()
    return order


@functools.lru_cache(maxsize=4)
def _cycle(weights: tuple[float, ...]) -> list[tuple[int, int, int]]:
    """Returns one cycle of positions, over which the components are spread evenly in proportion to their weights.

    Each entry is (the component's index, its earlier positions in the cycle, all its positions in the cycle).
    """
    fractions = [Fraction(weight / sum(weights)).limit_denominator(LONGEST_CYCLE) for weight in weights]
    length = min(LONGEST_CYCLE, lcm(*(fraction.denominator for fraction in fractions)))
    counts = [max(1, round(fraction * length)) for fraction in fractions]
    places = [(component, before, total) for component, total in enumerate(counts) for before in range(total)]
    return sorted(places, key=lambda place: (place[1] + 0.5) / place[2])


def _task(components: Sequence[MixtureComponent], position: int, *stream: int | str) -> tuple[MixtureComponent, int]:
    """Returns the component and the run's task number at a position of the stream.

    Tasks are shuffled per epoch, so every task of an environment comes once before any comes again.
    """
    cycle = _cycle(tuple(component.weight for component in components))
    index, before, total = cycle[position % len(cycle)]
    component = components[index]
    epoch, offset = divmod(position // len(cycle) * total + before, len(component.tasks))
    seed = derive_seed(*stream, *filter(None, [component.part]), epoch)
    return component, component.first + int(component.tasks[_shuffled(len(component.tasks), seed)[offset]])


def _request(
    position: int, component: MixtureComponent, task: int, seed: int, sampling_seed: int, size: int
) -> GroupRequest:
    return GroupRequest(
        id=position,
        task=task,
        part=component.part,
        first=component.first,
        seed=seed,
        sampling_seed=sampling_seed,
        size=size,
    )


def training_request(recipe: Recipe, components: Sequence[MixtureComponent], number: int) -> GroupRequest:
    """Returns the request for the run's group with this number. Groups count from 0."""
    component, task = _task(components, number, "train", recipe.seed)
    seed = derive_seed("train", recipe.seed, task, number)
    return _request(number, component, task, seed, derive_seed(seed), recipe.rollout.group_size)


def training_requests(recipe: Recipe, components: Sequence[MixtureComponent], step: int) -> list[GroupRequest]:
    """Returns the requests for the groups that a synchronous run trains on in a step. Steps count from 1."""
    numbers = range((step - 1) * recipe.rollout.groups, step * recipe.rollout.groups)
    return [training_request(recipe, components, number) for number in numbers]


def replacement(recipe: Recipe, components: Sequence[MixtureComponent], dropped: GroupRequest) -> GroupRequest:
    """Returns the request that replaces a group which dynamic sampling dropped.

    It is for another task of the same environment, and for the same mini-batch. It is drawn from a separate stream, so
    the run's sequence of tasks does not change.
    """
    identity = dropped.id + recipe.learner.minibatches * REPLACEMENTS
    attempt, position = divmod(identity, REPLACEMENTS)
    component, task = _task(components, position, "resample", recipe.seed, attempt)
    seed = derive_seed("resample", recipe.seed, task, identity)
    return _request(identity, component, task, seed, derive_seed(seed), dropped.size)


def evaluation_requests(recipe: Recipe, components: Sequence[MixtureComponent], episodes: int) -> list[GroupRequest]:
    """Returns requests for at least `episodes` held-out episodes, in groups of `eval.attempts`.

    The tasks and environment seeds are the same at every step and in every run. The run's seed changes only what the
    policy samples.
    """
    requests = []
    attempts = recipe.eval.attempts
    for position in range(-(-episodes // attempts)):
        component, task = _task(components, position, "eval")
        seed = derive_seed("eval", task, position)
        requests.append(_request(position, component, task, seed, derive_seed(seed, recipe.seed), attempts))
    return requests

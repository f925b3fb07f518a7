"""Which tasks are played when. Each answer depends on the step alone, so a resumed run goes on where it was."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

import numpy as np

from counterturn.actors.rollout.group import GroupRequest
from counterturn.cluster.config.schema import Recipe
from counterturn.envs.core.seeds import derive_seed

LONGEST_CYCLE = 10_000
"""Groups, after which a mixture's parts have come in the proportion of their weights."""
REPLACEMENTS = 2**40
"""The ids from here on are those of groups that replace dropped ones."""


@dataclass(frozen=True)
class MixtureComponent:
    """One environment's tasks in a split. In a mixture, the run numbers them from `first`."""

    tasks: Sequence[int]
    part: str = ""
    first: int = 0
    weight: float = 1.0


def count(shares: Sequence[MixtureComponent]) -> int:
    return sum(len(share.tasks) for share in shares)


@functools.lru_cache(maxsize=64)
def _shuffled(count: int, seed: int) -> Sequence[int]:
    order: list[int] = np.random.default_rng(seed).permutation(count).tolist()
    return order


@functools.lru_cache(maxsize=4)
def _cycle(weights: tuple[float, ...]) -> list[tuple[int, int, int]]:
    """For each place: its share, how many of that share come before it, and how many in all. They are evenly spread."""
    parts = [Fraction(weight / sum(weights)).limit_denominator(LONGEST_CYCLE) for weight in weights]
    length = min(LONGEST_CYCLE, lcm(*(part.denominator for part in parts)))
    counts = [max(1, round(part * length)) for part in parts]
    places = [(share, before, total) for share, total in enumerate(counts) for before in range(total)]
    return sorted(places, key=lambda place: (place[1] + 0.5) / place[2])


def _task(shares: Sequence[MixtureComponent], position: int, *stream: int | str) -> tuple[MixtureComponent, int]:
    """Every task of an environment comes once before any comes again."""
    cycle = _cycle(tuple(share.weight for share in shares))
    index, before, total = cycle[position % len(cycle)]
    share = shares[index]
    epoch, offset = divmod(position // len(cycle) * total + before, len(share.tasks))
    seed = derive_seed(*stream, *filter(None, [share.part]), epoch)
    return share, share.first + int(share.tasks[_shuffled(len(share.tasks), seed)[offset]])


def _request(
    position: int, share: MixtureComponent, task: int, seed: int, sampling_seed: int, size: int
) -> GroupRequest:
    return GroupRequest(
        id=position, task=task, part=share.part, first=share.first, seed=seed, sampling_seed=sampling_seed, size=size
    )


def training_requests(recipe: Recipe, shares: Sequence[MixtureComponent], step: int) -> list[GroupRequest]:
    requests = []
    for position in range((step - 1) * recipe.rollout.groups, step * recipe.rollout.groups):
        share, task = _task(shares, position, "train", recipe.seed)
        seed = derive_seed("train", recipe.seed, task, position)
        requests.append(_request(position, share, task, seed, derive_seed(seed), recipe.rollout.group_size))
    return requests


def replacement(recipe: Recipe, shares: Sequence[MixtureComponent], dropped: GroupRequest) -> GroupRequest:
    """Another task of the same environment, for the same mini-batch. It leaves the run's stream of tasks as it is."""
    identity = dropped.id + recipe.learner.minibatches * REPLACEMENTS
    attempt, position = divmod(identity, REPLACEMENTS)
    share, task = _task(shares, position, "resample", recipe.seed, attempt)
    seed = derive_seed("resample", recipe.seed, task, identity)
    return _request(identity, share, task, seed, derive_seed(seed), dropped.size)


def evaluation_requests(recipe: Recipe, shares: Sequence[MixtureComponent], episodes: int) -> list[GroupRequest]:
    """The same games at every step and for every seed. The run's seed changes only what the policy samples."""
    requests, attempts = [], recipe.eval.attempts
    for position in range(-(-episodes // attempts)):
        share, task = _task(shares, position, "eval")
        seed = derive_seed("eval", task, position)
        requests.append(_request(position, share, task, seed, derive_seed(seed, recipe.seed), attempts))
    return requests

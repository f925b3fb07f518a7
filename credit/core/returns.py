"""What a turn and those after it earn."""

from collections.abc import Iterable
from itertools import accumulate


def returns_of(rewards: Iterable[float], discount: float) -> list[float]:
    """For each turn of an episode, its reward plus the discounted return of the next."""
    return list(accumulate(reversed([*rewards]), lambda later, own: own + discount * later))[::-1]

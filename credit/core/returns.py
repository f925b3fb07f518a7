"""Computes discounted returns over the turns of an episode."""

from collections.abc import Iterable
from itertools import accumulate


def returns_of(rewards: Iterable[float], discount: float) -> list[float]:
    """Returns G [turns] for one episode's rewards [turns], where G[t] = rewards[t] + discount × G[t + 1]."""
    return list(accumulate(reversed([*rewards]), lambda later, reward: reward + discount * later))[::-1]

"""Computes discounted returns over the turns of an episode."""

from collections.abc import Iterable
from itertools import accumulate

from counterturn.envs.core.episode import Episode


def turn_rewards(episode: Episode, reward: float) -> list[float]:
    """Returns one episode's rewards [turns], which sum to `reward`.

    The last turn also earns what `reward` has beyond the turns' rewards: a reshaping, or a transcript's reward.
    """
    rewards = [turn.reward for turn in episode.turns]
    rewards[-1] += reward - [*accumulate(rewards)][-1]  # Added in the rollout's order, so that no rounding is left.
    return rewards


def returns_of(rewards: Iterable[float], discount: float) -> list[float]:
    """Returns G [turns] for one episode's rewards [turns], where G[t] = rewards[t] + discount × G[t + 1]."""
    return list(accumulate(reversed([*rewards]), lambda later, reward: reward + discount * later))[::-1]

"""Gives forfeited episodes a reward that is never better than playing on and losing."""

from collections.abc import Iterable, Sequence

from counterturn.credit.core.trained import is_scored
from counterturn.envs.core.episode import Episode


def lowest_reward(forfeited: Iterable[float], played: Sequence[tuple[float, bool]]) -> float:
    """Returns the reward for forfeits, given theirs so far and the reward and success of the episodes beside them.

    It is the lowest of all these, since an environment with costs may not have stated how much a loss can cost. Where
    that would tie with a success, it is lower still.
    """
    lowest = min([*forfeited, *(reward for reward, _ in played)])
    return lowest - (abs(lowest) or 1) if (lowest, True) in played else lowest


def forfeit(episode: Episode) -> None:
    """Gives an episode its environment's lowest reward, or what it has lost so far if that is lower."""
    episode.success, episode.has_lowest_reward = False, True
    _set_reward(episode, min(episode.lowest_reward, episode.reward) if episode.reward < 0 else episode.lowest_reward)


def lower_forfeits(episodes: Iterable[Episode]) -> None:
    """Lowers the forfeits among a group's episodes and their branches to the worst reward of them all."""
    parents = filter(is_scored, episodes)
    scored = [episode for parent in parents for episode in (parent, *parent.branches) if episode.end != "failed"]
    if forfeited := [episode for episode in scored if episode.has_lowest_reward]:
        played = [(episode.reward, episode.success) for episode in scored if not episode.has_lowest_reward]
        reward = lowest_reward((episode.reward for episode in forfeited), played)
        for episode in forfeited:
            _set_reward(episode, reward)


def _set_reward(episode: Episode, reward: float) -> None:
    """Sets the total only. Turns keep their rewards, as a replay finds them, and methods add the rest to the last."""
    episode.reward = reward

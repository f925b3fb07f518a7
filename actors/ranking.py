"""Has an environment rank a group's episodes, once they have all ended."""

from collections.abc import Sequence

from counterturn.actors.instance import Setting
from counterturn.actors.rollout import Ask, Failed, Rollout, settle
from counterturn.credit.combine import is_scored
from counterturn.envs.episode import Episode


async def rank_episodes(
    name: str, task: int, seed: int, setting: Setting, ask: Ask, episodes: Sequence[Episode]
) -> None:
    """If the ranking fails they all do, since their rewards are unknown."""
    if not (scored := list(filter(is_scored, episodes))):
        return
    rollout = Rollout(name, ask)
    rollout.episode.turns = scored[0].turns[-1:]  # This turn gains the helpers' replies.
    with rollout.failing():
        steps = await rollout.call("rank", task, seed, [own.messages() for own in scored], setting=setting)
        if len(steps) != len(scored):
            raise Failed(f"rank must give a Step for each of its {len(scored)} conversations, and gave {len(steps)}.")
        for episode, step in zip(scored, steps, strict=True):
            settle(episode, step)
        return
    for episode in scored:
        episode.end, episode.cause = "failed", rollout.episode.cause

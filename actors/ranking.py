"""Has an environment rank a group's episodes, once they have all ended."""

from collections.abc import Sequence

from counterturn.actors.instance import Setting
from counterturn.actors.rollout import Ask, Failed, Rollout
from counterturn.credit.combine import is_scored
from counterturn.envs.episode import Episode, Turn
from counterturn.envs.protocol import Step


async def rank_episodes(
    name: str, task: int, seed: int, setting: Setting, ask: Ask, episodes: Sequence[Episode]
) -> None:
    """Adds to each one's last turn. If the ranking fails they all do, since their rewards are unknown."""
    if not (scored := list(filter(is_scored, episodes))):
        return
    rollout, steps = Rollout(name, ask), list[Step]()
    rollout.episode.turns.append(
        Turn(message={}, replies=scored[0].turns[-1].replies)
    )  # It gains the helpers' replies.
    with rollout.failing():
        steps = await rollout.call("rank", task, seed, [own.messages() for own in scored], setting=setting)
        await rollout.call("leave")
        if len(steps) != len(scored):
            raise Failed(f"rank must give a Step for each of its {len(scored)} conversations, and gave {len(steps)}.")
    if rollout.episode.end == "failed":
        for episode in scored:
            episode.end, episode.cause = "failed", rollout.episode.cause
        return
    for episode, step in zip(scored, steps, strict=True):
        last = episode.turns[-1]
        last.reward, last.info = last.reward + step.reward, last.info | step.info
        episode.reward, episode.success = episode.reward + step.reward, episode.success or step.success
        for key, value in step.metrics.items():
            episode.metrics.setdefault(key, []).append(value)

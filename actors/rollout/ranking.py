"""Has an environment rank a group's episodes, once they have all ended."""

from collections.abc import Sequence

from counterturn.actors.rollout.episode import LOST, Failed, Forfeited, Rollout, add_final_reward, end_in_forfeit
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.sandbox.client import Ask
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.credit.core.trained import has_reward
from counterturn.envs.core.episode import Episode
from counterturn.envs.core.protocol import Message, Step


async def rank_episodes(
    name: str,
    task: int,
    seed: int,
    context: EpisodeContext,
    ask: Ask,
    episodes: Sequence[Episode],
    steps: int | None = None,
) -> None:
    """Adds to each episode what the environment's `rank` gives it. One that has the lowest reward is not ranked.

    If `rank` raises, each episode is ranked alone, and only those that make it raise are forfeited. Otherwise one reply
    could void its whole group. After a fault of the infrastructure they all fail, since their rewards are unknown.

    With `steps`, the length of the run, each conversation's last message also says how it was `sampled`.
    """

    def unranked() -> list[Episode]:
        return [episode for episode in episodes if has_reward(episode) and not episode.has_lowest_reward]

    async def ranked(chosen: list[Episode]) -> list[Step]:
        rollout = Rollout(name, ask)
        rollout.episode.turns = chosen[0].turns[-1:]  # This turn gains the helper LLMs' replies.
        given = await rollout.sandbox.rank(task, seed, [_conversation(episode, steps) for episode in chosen], context)
        if len(given) != len(chosen):
            count = len(chosen)
            raise Forfeited(f"rank must give a Step for each of its {count} conversations, and gave {len(given)}.")
        return given

    async def forfeit_culprits(chosen: list[Episode]) -> bool:
        for episode in chosen:
            try:
                await ranked([episode])
            except Forfeited as failure:
                end_in_forfeit(episode, str(failure))
        return len(unranked()) < len(chosen)

    try:
        while chosen := unranked():
            try:
                for episode, step in zip(chosen, await ranked(chosen), strict=True):
                    add_final_reward(episode, step)
                return
            except Forfeited as failure:
                if len(chosen) == 1 or not await forfeit_culprits(chosen):
                    for episode in chosen:
                        end_in_forfeit(episode, str(failure))
    except (Failed, ActorDied) as failure:
        for episode in unranked():
            episode.end, episode.cause = "failed", LOST if isinstance(failure, ActorDied) else str(failure)


def _conversation(episode: Episode, steps: int | None) -> list[Message]:
    *earlier, last = episode.messages()
    turn = episode.turns[-1]
    sampled = {"ids": turn.action[turn.guidance_tokens :] or None, "version": turn.first_version, "steps": steps}
    return [*earlier, last if steps is None else last | {"sampled": sampled}]

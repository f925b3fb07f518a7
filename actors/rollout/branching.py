"""Brings an environment back to a turn of a recorded episode, and plays a branch from there."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from counterturn.actors.rollout.episode import Agent, Failed, Rollout
from counterturn.actors.sandbox.client import Ask
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.images import with_content
from counterturn.envs.core.protocol import Message, Step


@dataclass(frozen=True)
class RecordedEpisode:
    """A finished episode, with what is needed to fork it."""

    task: int
    seed: int
    episode: Episode
    snapshots: Sequence[Any] = ()
    """The environment's state before each turn. Without them, a fork replays the episode's actions."""


def recorded_replies(turn: Turn, *, of_reset: bool = False) -> list[Message]:
    """Returns the helper LLMs' replies to a turn's `step`, or to the `reset` before it, in the order of the calls.

    For concurrent calls, that is not the order in which they were answered and recorded.
    """
    replies = (reply for reply in turn.replies if reply.get("reset", False) == of_reset and "ended" not in reply)
    return sorted(replies, key=lambda reply: reply.get("call", 0))


async def rebuild(rollout: Rollout, record: RecordedEpisode, turns: int, context: EpisodeContext) -> None:
    """Brings the rollout and its environment to where the episode stood after so many turns, or raises `Failed`."""
    episode = record.episode
    replies = recorded_replies(episode.turns[0], of_reset=True)
    start = await rollout.sandbox.reset(record.task, record.seed, context, replies=replies)
    await _compare(rollout, "reset", messages=(start.messages, episode.prompt), tools=(start.tools, episode.tools))
    if record.snapshots and record.snapshots[turns] is not None:
        await rollout.sandbox.restore(deepcopy(record.snapshots[turns]))  # The environment may go on to change it.
    else:
        await replay(rollout, episode, range(turns))
    rollout.episode = Episode(
        prompt=episode.prompt,
        tools=episode.tools,
        turns=[replace(turn, replies=[]) for turn in episode.turns[:turns]],
        reward=sum(turn.reward for turn in episode.turns[:turns]),
        rerendered=episode.rerendered,
        cue=episode.cue,
        lowest_reward=episode.lowest_reward,
        images=episode.images,  # Shared, so that the parent also holds its branches' images.
    )
    for turn in episode.turns[turns : turns + 1]:
        rollout.expect(Step(constraint=turn.constraint, next_trained=turn.trained))


async def replay(rollout: Rollout, episode: Episode, turns: range) -> None:
    """Plays recorded actions again, and raises `Failed` if the environment answers one differently."""
    for index in turns:
        turn = episode.turns[index]
        step = await rollout.sandbox.step(turn.message, replies=recorded_replies(turn))
        pairs = {"observation": (step.observation, turn.observation), "reward": (step.reward, turn.reward)}
        ends = index == len(episode.turns) - 1 and (episode.end == "finished" or step.done)
        await _compare(rollout, f"turn {index + 1}", over=step.done, end=(step.done, ends), **pairs)


async def _compare(rollout: Rollout, when: str, over: bool = False, **pairs: tuple[Any, Any]) -> None:
    for what, (now, then) in pairs.items():
        if now != then:
            if not over:
                await rollout.sandbox.leave()
            raise Failed(f"The replay differs from the record in the {what} of {when}: {_difference(now, then)}")


def _difference(now: Any, then: Any) -> str:
    new, old = repr(now), repr(then)
    first = next((index for index, pair in enumerate(zip(new, old, strict=False)) if pair[0] != pair[1]), 0)
    start = max(0, first - 30)
    return f"{new[start : first + 50]} in place of {old[start : first + 50]}"


async def play_branch(
    name: str, record: RecordedEpisode, branch: Branch, context: EpisodeContext, agent: Agent, ask: Ask, max_turns: int
) -> Episode:
    """Plays a branch of a recorded episode, and returns it with only the turns from the fork on.

    The `agent` takes the first turn that is not kept, so it is the one to play a replaced action.
    """
    kept = branch.turn + (branch.contents is not None)
    rollout = Rollout(name, ask)
    with rollout.failing():
        await rebuild(rollout, record, kept, context)
        if branch.contents is not None:
            turn = rollout.episode.turns[-1]
            pairs = zip(turn.observation, branch.contents, strict=True)
            turn.observation = [with_content(*pair) for pair in pairs]
            turn.logprobs = []  # The branch did not sample it.
        await rollout.run(agent, max_turns)
    turns = rollout.episode.turns[branch.turn :]
    if not branch.trained:
        turns = [replace(turn, top_ids=[], top_logprobs=[], routes=b"") for turn in turns]
    return replace(rollout.episode, prompt=[], tools=[], turns=turns, images={})

"""Turns a recorded group into the one that credit methods and losses see.

Failed episodes are left out, and each trained branch is added as an episode. A turn that is not trained becomes part
of the environment's answer to the trained turn before it. What is left is an ordinary episode, whose turns have the
contexts that the sampler saw.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from numbers import Real
from operator import eq
from typing import Any

from counterturn.credit.core.branch import Branch
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.images import names_in


def has_reward(episode: Episode) -> bool:
    """Returns whether an episode's reward counts: it has not failed, and has at least one turn."""
    return episode.end != "failed" and bool(episode.turns)


def is_scored(episode: Episode) -> bool:
    """Returns whether an episode gets credit: it has not failed, and has at least one turn that is trained."""
    return has_reward(episode) and any(turn.trained for turn in episode.turns)


def trained_group(group: Group) -> Group:
    """Returns the group as methods and losses see it, with only the episodes and the turns that get credit."""
    return replace(group, episodes=[trained_episode(episode) for episode in group.episodes if is_scored(episode)])


def with_trained_branches(group: Group) -> Group:
    """Returns the group with each trained branch as a further whole episode, which is what the learner trains on."""
    added = [
        whole_branch(parent, branch, index)
        for index, parent in enumerate(filter(is_scored, group.episodes))
        for branch in filter(is_trained_branch, parent.branches)
    ]
    return replace(group, episodes=group.episodes + added)


def trained_numbers(episode: Episode) -> list[int]:
    """Returns the index of each turn that is trained."""
    return [number for number, turn in enumerate(episode.turns) if turn.trained]


def trained_episode(episode: Episode) -> Episode:
    """Returns an episode with only its trained turns, which is the episode itself if it has no others.

    Its reward is the whole episode's. Its turns share their `scores` with the episode's, and record no experts.
    """
    if all(turn.trained for played in (episode, *episode.branches) for turn in played.turns):
        return episode
    numbers = trained_numbers(episode)
    turns = [_answered(episode, first, end) for first, end in pairwise([*numbers, len(episode.turns)])]
    if not turns:
        return replace(episode, turns=[], branches=[])
    turns[0].reward += sum(turn.reward for turn in episode.turns[: numbers[0]])
    _charge(turns[0], episode.turns[: numbers[0]])
    # What is said at the end is about the whole episode. Only its evidence would change what kind of turn this is.
    ending = {key: value for key, value in episode.turns[-1].info.items() if key != "evidence"}
    turns[-1].info = ending | turns[-1].info
    _set_contexts(episode, numbers, turns)
    start = episode.shown(numbers[0], turns[0].hidden)
    for turn in turns:
        turn.hidden = sum(number < turn.hidden for number in numbers)
    branches = [trained_branch(episode, branch) for branch in episode.branches]
    return replace(episode, prompt=start.messages, tools=start.tools, turns=turns, branches=branches)


def recorded_branch(episode: Episode, branch: Branch) -> Branch:
    """Returns what to play of a recorded episode, for a branch that a method asked of its `trained_episode`."""
    number = trained_numbers(episode)[branch.turn]
    # Any further contents are for messages of untrained turns, which the branch plays anew.
    contents = branch.contents and branch.contents[: len(episode.turns[number].observation)]
    return replace(branch, turn=number, contents=contents)


def trained_branch(episode: Episode, branch: Episode) -> Episode:
    """Returns a played branch of a recorded episode as a branch of its `trained_episode`."""
    assert branch.origin
    before = episode.turns[: branch.origin["turn"]]
    kept = sum(turn.trained for turn in before)
    if all(turn.trained for turn in before + branch.turns):
        return branch
    whole = trained_episode(replace(episode, turns=before + branch.turns, branches=[]))
    return replace(branch, turns=whole.turns[kept:], origin=branch.origin | {"turn": kept})


def is_trained_branch(branch: Episode) -> bool:
    """Returns whether a played branch was asked for with `Branch.trained`, and has something to train on."""
    asked = bool(branch.origin and branch.origin.get("trained"))
    return asked and branch.end != "failed" and any(turn.trained for turn in branch.turns)


def whole_branch(episode: Episode, branch: Episode, index: int) -> Episode:
    """Returns a played branch as an episode from the start, given its parent and the parent's index."""
    assert branch.origin
    shared = episode.turns[: branch.origin["turn"]]
    return replace(
        branch,
        prompt=episode.prompt,
        tools=episode.tools,
        turns=shared + branch.turns,
        gold_answer=episode.gold_answer,
        images=episode.images,
        origin=branch.origin | {"episode": index, "turn": sum(turn.trained for turn in shared)},
    )


def _answered(episode: Episode, first: int, end: int) -> Turn:
    """Returns a copy of turn `first` whose answer is all that happened until turn `end`."""
    turn = replace(episode.turns[first], routes=b"")
    if not (skipped := episode.turns[first + 1 : end]):
        return turn
    for number, later in enumerate(skipped, first + 1):
        if later.history is None:
            turn.observation = [*turn.observation, later.message, *later.observation]
        elif later.history + later.observation != episode.shown(number).messages:  # Otherwise it only asked again.
            turn.observation = later.observation
        turn.reward += later.reward
    if any(played.history is not None for played in (turn, *skipped)):
        shown = episode.shown(end)
        turn.history, turn.tools = shown.messages[: len(shown.messages) - len(turn.observation)], shown.tools
    if "state" in turn.info or "state" in skipped[-1].info:
        turn.info = turn.info | {"state": skipped[-1].info.get("state")}
    _charge(turn, skipped)
    return turn


def _charge(turn: Turn, others: Sequence[Turn]) -> None:
    """Adds the other turns' `info["costs"]` to the turn's, since like rewards they count for the whole episode."""
    if not any(other.info.get("costs") for other in others):
        return
    total: Counter[str] = Counter()
    for costs in (played.info.get("costs") or {} for played in (turn, *others)):
        if not _are_costs(costs):  # A method that reads them says what is wrong.
            turn.info = turn.info | {"costs": costs}
            return
        total.update(costs)
    turn.info = turn.info | {"costs": dict(total)}


def _are_costs(costs: Any) -> bool:
    return isinstance(costs, dict) and all(isinstance(cost, Real) for cost in costs.values())


def _set_contexts(episode: Episode, numbers: Sequence[int], turns: Sequence[Turn]) -> None:
    """Stores the context of each turn that followed an untrained one as its difference from the trained turn before."""
    has_images = any(turn.images for turn in episode.turns)
    contexts = (context for context, turn in zip(episode.contexts(), episode.turns, strict=True) if turn.trained)
    tokens: list[int] = []
    for number, turn, context in zip(numbers, turns, contexts, strict=True):
        if number and not episode.turns[number - 1].trained:
            # All images have the same placeholders, so equal ids would not mean an equal context.
            turn.kept = 0 if has_images else _shared_length(tokens, context)
            turn.suffix = context[turn.kept :]
            turn.images = names_in(episode.shown(number, turn.hidden).messages) if has_images else []
        tokens = context + turn.written()


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))

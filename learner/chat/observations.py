"""Finds the tokens of the observations in the sequences that are trained, for the observation loss."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from counterturn.credit.core.records import Probe
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.images import names_in
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.tree.prefix_tree import TokenSequence, shared_length

MERGED = 4
"""Without a message's text, the template's tokens on either side of it may merge into at most so many others."""


def observation_sequences(
    episodes: Sequence[Episode], sequences: Sequence[TokenSequence], chat: Chat
) -> list[TokenSequence]:
    """Returns sequences that score the text of each observation that an action followed, once.

    `sequences` are the episodes' `action_sequences`. Each result is a prefix of one, so it adds no node to their tree.
    A message's tokens are those that the next action's context loses when it is rendered without that message's text.
    """
    blanks = [probe for index, episode in enumerate(episodes) for probe in _blanks(index, episode)]
    turns = [turn for episode in episodes for turn in episode.turns]
    first_turns = np.cumsum([0, *(len(episode.turns) for episode in episodes)])
    first_tokens = np.cumsum([0, *(len(turn.action) for turn in turns)])
    starts = np.cumsum([0, *(len(sequence.scored) for sequence in sequences)])

    found: dict[int, set[int]] = {}
    for probe, blank in zip(blanks, chat.probes(Group(episodes=list(episodes)), blanks), strict=True):
        token = first_tokens[first_turns[probe.episode] + probe.turn + 1]
        index = int(np.searchsorted(starts, token, side="right")) - 1
        context = sequences[index].ids[: sequences[index].scored[token - starts[index]]]
        without = blank.ids[: blank.scored[0]]
        before = shared_length(context, without)
        after = shared_length(context[before:][::-1], without[before:][::-1])
        if len(without) - before - after <= MERGED:  # Otherwise an agent has rewritten more than this message.
            found.setdefault(index, set()).update(range(max(1, before), len(context) - after))
    return [
        replace(sequences[index], scored=np.array(sorted(positions)), masks=()).cut(max(positions), slice(None))
        for index, positions in found.items()
        if positions
    ]


def _blanks(index: int, episode: Episode) -> list[Probe]:
    """Returns a probe without the text of each message that the environment wrote, in observations with no image."""
    return [
        Probe(
            episode=index,
            turn=number,
            contents=["" if other == place else each["content"] for other, each in enumerate(turn.observation)],
        )
        for number, turn in enumerate(episode.turns[:-1])
        if not names_in(turn.observation)
        for place, message in enumerate(turn.observation)
        if message["role"] != "assistant" and message["content"]
    ]

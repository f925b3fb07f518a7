"""Turns episodes into the token sequences in which their actions are scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice

import numpy as np

from counterturn.credit.core.records import Probe
from counterturn.envs.core.episode import Episode, Turn
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.token_masks import FREE, compressed


def with_images(sequences: Iterable[TokenSequence], episodes: Sequence[Episode], chat: Chat) -> list[TokenSequence]:
    """Attaches these episodes' processed images to token sequences, which a model needs for their image token ids."""
    images = {name: image for episode in episodes for name, image in episode.images.items()}
    image_inputs = chat.image_processor.image_inputs(images) if chat.image_processor else {}
    return [replace(sequence, image_inputs=image_inputs) if image_inputs else sequence for sequence in sequences]


def with_masks(
    sequences: list[TokenSequence],
    probe_sequences: list[TokenSequence],
    probes: Sequence[Probe],
    episodes: Sequence[Episode],
    chat: Chat,
) -> tuple[list[TokenSequence], list[TokenSequence]]:
    """Attaches the bitmasks of the turns' grammars to the episodes' `action_sequences`, and to those of their probes.

    A probe of the next action gets that action's masks, so that it differs from the action's own score only in its
    context. A probe of any other text gets none, since that text need not fit the grammar.
    """
    if not any(turn.grammar for episode in episodes for turn in episode.turns):
        return sequences, probe_sequences
    compress = cache(compressed)  # Most positions have one of a few masks, and then share its bytes.

    def masks_of(turn: Turn) -> list[bytes]:
        if not turn.grammar:
            return [FREE] * len(turn.action)
        bitmasks = chat.grammars.matchers.replay(turn.grammar, turn.action[turn.guidance_tokens :])
        return [FREE] * turn.guidance_tokens + list(map(compress, bitmasks))

    masks = [list(map(masks_of, episode.turns)) for episode in episodes]
    in_order = chain.from_iterable(chain.from_iterable(masks))
    return (
        [replace(sequence, masks=list(islice(in_order, len(sequence.scored)))) for sequence in sequences],
        [
            replace(sequence, masks=masks[probe.episode][probe.turn + 1]) if probe.text is None else sequence
            for sequence, probe in zip(probe_sequences, probes, strict=True)
        ],
    )


def action_sequences(episodes: Iterable[Episode]) -> Iterator[TokenSequence]:
    """Yields sequences that score every action token once and in order, in the context that its sampler saw.

    Turns that only append to the context share a sequence, so an append-only episode is a single one. Its `scored`
    positions are the loss mask.
    """
    for episode in episodes:
        tokens: list[int] = []
        scored: list[int] = []
        for turn in episode.turns:
            if turn.kept < len(tokens):
                yield TokenSequence(np.array(tokens), np.array(scored))
                tokens, scored = tokens[: turn.kept], []
            tokens += turn.suffix
            scored += turn.positions(len(tokens))
            tokens += turn.written()
        if scored:
            yield TokenSequence(np.array(tokens), np.array(scored))

"""Turns episodes into the token sequences in which their actions are scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from counterturn.envs.core.episode import Episode
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.tree.prefix_tree import TokenSequence


def with_images(sequences: Iterable[TokenSequence], episodes: Sequence[Episode], chat: Chat) -> list[TokenSequence]:
    """Attaches these episodes' processed images to token sequences, which a model needs for their image token ids."""
    images = {name: image for episode in episodes for name, image in episode.images.items()}
    image_inputs = chat.image_processor.image_inputs(images) if chat.image_processor else {}
    return [replace(sequence, image_inputs=image_inputs) if image_inputs else sequence for sequence in sequences]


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

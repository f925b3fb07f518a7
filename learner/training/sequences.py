"""The texts that an episode's actions are scored in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from counterturn.envs.core.episode import Episode
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.tree.prefix_tree import TokenSequence


def with_pictures(texts: Iterable[TokenSequence], episodes: Sequence[Episode], chat: Chat) -> list[TokenSequence]:
    """Texts with the marks of these episodes' images, ready for a model."""
    images = {name: image for episode in episodes for name, image in episode.images.items()}
    pictures = chat.image_processor.pictures(images) if chat.image_processor else {}
    return [replace(text, pictures=pictures) if pictures else text for text in texts]


def action_texts(episodes: Iterable[Episode]) -> Iterator[TokenSequence]:
    """Every action token once and in order, each in the context that its sampler saw.

    Turns that only append share a text, so an append-only episode is a single one.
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

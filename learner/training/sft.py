"""Supervised steps on the actions of given episodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from counterturn.envs.core.episode import Episode
from counterturn.envs.data.transcripts import is_trained
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.sequences import action_texts, with_pictures
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence, split


def imitate(policy: Policy, chat: Chat, episodes: Sequence[Episode], budget: int) -> float:
    """Adds the gradient of the mean cross-entropy of the action tokens, and returns that mean.

    A turn with the weight 0 stays in the context of later ones, and is not scored.
    """
    texts = with_pictures((text for own in episodes for text in _trained_texts(chat.marked(own))), episodes, chat)
    tokens = sum(len(text.scored) for text in texts)
    total = 0.0
    for subtree in split(texts, budget):
        loss = -policy(TrainPass([texts[index] for index in subtree])).logprobs.sum() / tokens
        loss.backward()
        total += loss.item()
    return total


def _trained_texts(episode: Episode) -> Iterator[TokenSequence]:
    """Yields the episode's texts, each cut after its last trained token."""
    trained = np.repeat([is_trained(turn) for turn in episode.turns], [len(turn.action) for turn in episode.turns])
    for text in action_texts([episode]):
        own, trained = trained[: len(text.scored)], trained[len(text.scored) :]
        if own.any():
            yield replace(text, ids=text.ids[: text.scored[own][-1] + 1], scored=text.scored[own])

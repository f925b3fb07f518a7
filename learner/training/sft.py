"""Computes the gradient of supervised fine-tuning (SFT) on the actions of given episodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from counterturn.envs.core.episode import Episode
from counterturn.envs.data.transcripts import is_trained
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.logprobs import visits_for
from counterturn.learner.training.routes import visiting_pass
from counterturn.learner.training.sequences import action_sequences, with_images
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.prefix_tree import TokenSequence


def sft_backward(policy: Policy, chat: Chat, episodes: Sequence[Episode], budget: int) -> float:
    """Adds the gradient of the mean cross-entropy of the action tokens, and returns that mean.

    A turn with the weight 0 stays in the context of later ones, and is not scored.
    """
    sequences = with_images(
        (sequence for episode in episodes for sequence in _trained_sequences(chat.with_image_ids(episode))),
        episodes,
        chat,
    )
    tokens = sum(len(sequence.scored) for sequence in sequences)
    total = 0.0
    path: list[PassCache] = []
    losses = []
    for visit in visits_for(policy, sequences, budget, training=True):
        losses.append(-policy(visiting_pass(sequences, visit, path)).logprobs.sum() / tokens)
        total += losses[-1].item()
        while len(losses) > visit.still_open:
            losses.pop().backward()
    return total


def _trained_sequences(episode: Episode) -> Iterator[TokenSequence]:
    """Yields the episode's token sequences, each cut after its last trained token."""
    trained = np.repeat([is_trained(turn) for turn in episode.turns], [len(turn.action) for turn in episode.turns])
    for sequence in action_sequences([episode]):
        mask, trained = trained[: len(sequence.scored)], trained[len(sequence.scored) :]
        if mask.any():
            yield replace(sequence, ids=sequence.ids[: sequence.scored[mask][-1] + 1], scored=sequence.scored[mask])

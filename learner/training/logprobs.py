"""Computes the log-probabilities of token sequences, without gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from counterturn.learner.model.flat import masked_logits
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.routes import replaying_pass
from counterturn.learner.tree.passes import FILLER
from counterturn.learner.tree.prefix_tree import TokenSequence, split


@torch.no_grad()
def score_sequences(
    policy: Policy, sequences: Sequence[TokenSequence], budget: int, temperature: float = 1.0
) -> list[Scores]:
    """Returns each sequence's scores, computed in subtrees of at most `budget` tokens.

    Every rank must call it, even with no sequences.
    """
    subtrees = split(sequences, budget)
    found: dict[int, Scores] = {}
    for subtree in subtrees + [[]] * (max(gather(len(subtrees))) - len(subtrees)):
        tree_pass = replaying_pass([sequences[index] for index in subtree] or [FILLER])
        found |= dict(zip(subtree, by_sequence(policy(tree_pass, temperature), tree_pass.lengths), strict=False))
    return [found[index] for index in range(len(sequences))]


def by_sequence(scores: Scores, lengths: list[int]) -> list[Scores]:
    """Splits a pass's scores [tokens, ...] into those of each sequence, detached and on the CPU."""
    return [
        Scores(*fields) for fields in zip(*(values.detach().cpu().split(lengths) for values in scores), strict=True)
    ]


@torch.no_grad()
def score_one_by_one(model: Any, sequences: Sequence[TokenSequence]) -> list[Tensor]:
    """Returns each sequence's log-probabilities [scored tokens] at temperature 1, without a prefix tree.

    It uses the model's own forward pass, which is slower, and right for any architecture.
    """
    scores = []
    for sequence in sequences:
        ids = torch.from_numpy(sequence.ids).to(model.device)
        scored = torch.from_numpy(sequence.scored).to(model.device)
        logits = model(ids[None, :-1], use_cache=False).logits[0, scored - 1]
        scores.append(masked_logits(logits, sequence.masks).log_softmax(-1).gather(1, ids[scored, None])[:, 0].cpu())
    return scores

"""Computes the log-probabilities of token sequences, without gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from counterturn.learner.model.flat import masked_logits, split_flat
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.routes import visiting_pass
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.passes import FILLER, Pass, TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.walk import Visit, walk, whole

NO_SCORES = Scores(*torch.empty(3, 0), *torch.empty(2, 0, 0))


def visits_for(policy: Policy, sequences: Sequence[TokenSequence], budget: int, training: bool) -> list[Visit]:
    """Returns the passes of at most `budget` tokens in which the policy computes the sequences."""
    return list(map(whole, split_flat(sequences, budget))) if policy.flat else walk(sequences, budget, training)


@torch.no_grad()
def score_sequences(
    policy: Policy,
    sequences: Sequence[TokenSequence],
    budget: int,
    temperature: float = 1.0,
    run: Callable[[Pass, float], Scores] | None = None,
) -> list[Scores]:
    """Returns each sequence's scores, computed in passes of at most `budget` tokens, with no prefix repeated.

    `run` makes the passes in place of the policy. Every rank must call it, even with no sequences.
    """
    run = run or policy
    sequences, asked = [sequence for sequence in sequences if len(sequence.scored)], sequences
    visits = visits_for(policy, sequences, budget, training=False)
    idle = max(gather(len(visits))) - len(visits)
    found: list[list[Scores]] = [[] for _ in sequences]
    path: list[PassCache] = []
    for visit in visits:
        tree_pass = visiting_pass(sequences, visit, path)
        scores = by_sequence(run(tree_pass, temperature), tree_pass.lengths)
        for (index, _), part in zip(visit.spans, scores, strict=False):
            found[index].append(part)
    for _ in range(idle):
        run(TrainPass([FILLER]), temperature)
    joined = (Scores(*map(torch.cat, zip(*parts, strict=True))) for parts in found)
    return [next(joined) if len(sequence.scored) else NO_SCORES for sequence in asked]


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

"""Log-probabilities of texts, without gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.distributed import gather
from counterturn.learner.tree.passes import FILLER, TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence, split


@torch.no_grad()
def score_texts(policy: Policy, texts: Sequence[TokenSequence], budget: int, temperature: float = 1.0) -> list[Scores]:
    """Each text's scores, from subtrees of at most `budget` tokens. Every rank must call it, with texts or none."""
    subtrees = split(texts, budget)
    found: dict[int, Scores] = {}
    for subtree in subtrees + [[]] * (max(gather(len(subtrees))) - len(subtrees)):
        trunk = TrainPass([texts[index] for index in subtree] or [FILLER])
        found |= dict(zip(subtree, by_text(policy(trunk, temperature), trunk.lengths), strict=False))
    return [found[index] for index in range(len(texts))]


def by_text(scores: Scores, lengths: list[int]) -> list[Scores]:
    """Detached, and on the CPU."""
    return [Scores(*own) for own in zip(*(values.detach().cpu().split(lengths) for values in scores), strict=True)]


@torch.no_grad()
def score_one_by_one(model: Any, texts: Sequence[TokenSequence]) -> list[Tensor]:
    """Log-probabilities at temperature 1 by the model's own forward pass: slower, and right for any architecture."""
    scores = []
    for text in texts:
        ids, scored = torch.from_numpy(text.ids).to(model.device), torch.from_numpy(text.scored).to(model.device)
        logits = model(ids[None, :-1], use_cache=False).logits[0, scored - 1]
        scores.append(logits.float().log_softmax(-1).gather(1, ids[scored, None])[:, 0].cpu())
    return scores

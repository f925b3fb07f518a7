"""Holds a depth-first walk to the same sequences, each by itself."""

import numpy as np
import torch

from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.routes import visiting_pass
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.walk import walk

from support.flat import flat_logprobs

BUDGET = 16


def branching_texts():
    """A prompt of more than one pass, with two long episodes, a branch in the middle of each, and a lone sequence."""
    ids = np.random.default_rng(0).integers(8, 100, (5, 50))
    ids[1, :20], ids[2, :27], ids[3, :41] = ids[0, :20], ids[0, :27], ids[1, :41]
    return [TokenSequence(own[:end], np.arange(21, end, 2)) for own, end in zip(ids, [50, 50, 31, 44, 24], strict=True)]


def assert_walk_equals_flat(policy, flat, tolerance=1e-5):
    policy.zero_grad()
    flat.zero_grad()
    texts = branching_texts()
    expected = [flat_logprobs(flat, text) for text in texts]
    found = [scores.logprobs for scores in score_sequences(policy, texts, BUDGET)]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)

    path, losses, visits = [], [], walk(texts, BUDGET, training=True)
    assert max(visit.depth for visit in visits) >= 3
    for visit in visits:
        losses.append(policy(visiting_pass(texts, visit, path)).logprobs.sum() / 50)
        while len(losses) > visit.still_open:
            losses.pop().backward()
    (torch.cat(expected).sum() / 50).backward()
    ours, theirs = ({name: weight.grad for name, weight in model.named_parameters()} for model in (policy.model, flat))
    scale = max(1, *(grad.abs().max().item() for grad in theirs.values() if grad is not None))
    torch.testing.assert_close(ours, theirs, atol=tolerance * scale, rtol=0)

"""Computes a policy gradient at a fixed random sample of the weights, so that many gradients can be compared."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from counterturn.learner.model.loading import trained_weights
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.logprobs import visits_for
from counterturn.learner.training.routes import visiting_pass
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.prefix_tree import TokenSequence

SAMPLED_WEIGHTS = 2**18


class GradientSample:
    """Takes gradients of a policy at about `size` of its weights, or at all of them if it has no more.

    Each tensor's gradient is freed as soon as it is sampled, so the model's whole gradient is never held.
    """

    def __init__(self, policy: Policy, budget: int, temperature: float, size: int = SAMPLED_WEIGHTS) -> None:
        self._policy = policy
        self._budget = budget
        self._temperature = temperature
        self._weights = list(trained_weights(policy).values())
        share = min(1.0, size / sum(weight.numel() for weight in self._weights))
        rng = np.random.default_rng(0)
        chosen = (rng.choice(each.numel(), round(share * each.numel()), replace=False) for each in self._weights)
        self._indices = [torch.from_numpy(np.sort(indices)).to(policy.device) for indices in chosen]

    def of(self, sequences: Sequence[TokenSequence], advantages: Sequence[Tensor]) -> NDArray[np.float32]:
        """Returns the gradient [sampled weights] of Σ advantage × log π(token), given each sequence's advantages."""
        sampled = [torch.zeros(len(indices), device=self._policy.device) for indices in self._indices]
        counting = [index for index, values in enumerate(advantages) if values.any()]
        sequences, advantages = [sequences[index] for index in counting], [advantages[index] for index in counting]
        path: list[PassCache] = []
        objectives = []
        with ExitStack() as hooks:
            for weight, indices, total in zip(self._weights, self._indices, sampled, strict=True):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(_take, indices, total)))
            for visit in visits_for(self._policy, sequences, self._budget, training=True) if sequences else ():
                logprobs = self._policy(visiting_pass(sequences, visit, path), self._temperature).logprobs
                weights = torch.cat([torch.zeros(0), *(advantages[index][span] for index, span in visit.spans)])
                objectives.append((logprobs[: len(weights)] * weights.to(logprobs.device)).sum())
                while len(objectives) > visit.still_open:
                    objectives.pop().backward()
        return torch.cat(sampled).cpu().numpy()


def _take(indices: Tensor, total: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    total += weight.grad.flatten()[indices]
    weight.grad = None

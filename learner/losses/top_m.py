"""Computes CVT-RL's trust region (arXiv 2606.05263) over the sampler's M likeliest tokens.

`new`, `old` and `target` are log-probabilities [tokens, 1 + M]: first the sampled token's, then those of the likeliest.
S is the set of these 1 + M tokens.
"""

import torch
from torch import Tensor

HALVINGS = 40
"""The steps of the bisection that finds the edge of the trust region."""
TINY = 1e-7
"""Below this mass, float32 log-probabilities cannot tell a tail from an empty one."""
ABSENT = -1e4
"""The log-probability given to a second copy of the sampled token in S. It is finite, so that differences are."""


def projected(new: Tensor, old: Tensor, radius: float) -> Tensor:
    """Returns the target on S, which is `new` projected into the trust region around `old`.

    The target divides the old mass of S as `new` does. If its KL from `old` is above `radius`, it is moved toward `old`
    until the two are equal.
    """
    log_mass = old.logsumexp(1, keepdim=True)
    within = old - log_mass
    gap = new - old

    def moved(share: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the distribution within S at that share of the way to `new`, and its KL over the vocabulary."""
        target = (within + share * gap).log_softmax(1)
        return target, ((target + log_mass).exp() * (target - within)).sum(1, keepdim=True)

    with torch.no_grad():
        share = torch.ones_like(log_mass)
        outside = moved(share, gap)[1] > radius
        low = torch.zeros_like(share)
        for halving in range(1, HALVINGS + 1):
            low += 0.5**halving * (moved(low + 0.5**halving, gap)[1] <= radius)
        share = low.where(outside, share)
        chances = moved(share, gap)[0].exp()
        variance = (chances * (gap - (chances * gap).sum(1, keepdim=True)) ** 2).sum(1, keepdim=True)
        slope = (log_mass.exp() * share * variance).clamp(min=1e-30)  # The derivative of the KL by the share.
    # The share is the root of KL = radius, and has that root's gradient.
    kl = moved(share, gap)[1]
    return moved(share - outside * (kl - kl.detach()) / slope, gap)[0] + log_mass


def pull(target: Tensor, new: Tensor) -> Tensor:
    """Returns KL(target ‖ new) as [tokens], over S and one bucket for all other tokens."""
    target_tail, new_tail = ((1 - logprobs.exp().sum(1)).clamp(min=0) + TINY for logprobs in (target, new))
    return (target.exp() * (target - new)).sum(1) + target_tail * (target_tail / new_tail).log()


def trust_region_loss(
    new: Tensor, old: Tensor, repeated: Tensor, advantage: Tensor, radius: float, weight: float
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and whether its target was moved, both as [tokens].

    `repeated` [tokens, 1 + M] is true where one of the likeliest tokens is the sampled one. `weight` weighs `pull`.
    """
    new, old = (logprobs.double().masked_fill(repeated, ABSENT) for logprobs in (new, old.clamp(min=ABSENT)))
    target = projected(new, old, radius)
    loss = -(target - old)[:, 0].exp() * advantage + weight * pull(target.detach(), new)
    unmoved = new.log_softmax(1) + old.logsumexp(1, keepdim=True)
    return loss.float(), (unmoved.exp() * (unmoved - old)).sum(1) > radius

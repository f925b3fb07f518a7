"""CVT-RL's trust region (arXiv 2606.05263) over the sampler's likeliest tokens.

Tensors are [tokens, 1 + M] log-probabilities: the sampled token's, then those of the likeliest. Together they are S.
"""

import torch
from torch import Tensor

HALVINGS = 40
TINY = 1e-7
"""Below this, float32 log-probabilities do not tell a tail's mass from none."""
ABSENT = -1e4
"""Stands for a likeliest token that is the sampled one again. It is finite, so that differences are."""


def projected(new: Tensor, old: Tensor, radius: float) -> Tensor:
    """The target on S. It shares the old mass as `new` does, and is moved toward `old` until its KL is `radius`."""
    log_mass = old.logsumexp(1, keepdim=True)
    within, gap = old - log_mass, new - old

    def moved(share: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """The distribution within S after that share of the way, and the target's KL over the whole vocabulary."""
        target = (within + share * gap).log_softmax(1)
        return target, ((target + log_mass).exp() * (target - within)).sum(1, keepdim=True)

    with torch.no_grad():
        share = torch.ones_like(log_mass)
        outside, low = moved(share, gap)[1] > radius, torch.zeros_like(share)
        for halving in range(1, HALVINGS + 1):
            low += 0.5**halving * (moved(low + 0.5**halving, gap)[1] <= radius)
        share = low.where(outside, share)
        chances = moved(share, gap)[0].exp()
        variance = (chances * (gap - (chances * gap).sum(1, keepdim=True)) ** 2).sum(1, keepdim=True)
        slope = (log_mass.exp() * share * variance).clamp(min=1e-30)  # Of the KL, by the share.
    # The share is the root of KL = radius, and has that root's gradient.
    kl = moved(share, gap)[1]
    return moved(share - outside * (kl - kl.detach()) / slope, gap)[0] + log_mass


def pull(target: Tensor, new: Tensor) -> Tensor:
    """KL(target ‖ new) over S and one bucket for the tail."""
    target_tail, new_tail = ((1 - own.exp().sum(1)).clamp(min=0) + TINY for own in (target, new))
    return (target.exp() * (target - new)).sum(1) + target_tail * (target_tail / new_tail).log()


def top_m_loss(
    new: Tensor, old: Tensor, repeated: Tensor, advantage: Tensor, radius: float, weight: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its target was moved. `repeated` marks the sampled token among the likeliest."""
    new, old = (own.double().masked_fill(repeated, ABSENT) for own in (new, old.clamp(min=ABSENT)))
    target = projected(new, old, radius)
    loss = -(target - old)[:, 0].exp() * advantage + weight * pull(target.detach(), new)
    unmoved = new.log_softmax(1) + old.logsumexp(1, keepdim=True)
    return loss.float(), (unmoved.exp() * (unmoved - old)).sum(1) > radius

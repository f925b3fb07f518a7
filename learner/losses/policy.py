"""Computes the policy loss of each token: PPO, GSPO or CVT-RL's trust region."""

from dataclasses import dataclass

import torch
from torch import Tensor

from counterturn.learner.losses.top_m import trust_region_loss
from counterturn.learner.options.loss import LossOptions


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The inputs of a loss for the action tokens of one micro-batch. Each tensor is [tokens].

    Prompts and observations are never scored, so there is no loss mask to apply. All log-probabilities are at the
    sampling temperature.
    """

    logprobs: Tensor
    """The log-probabilities under the current weights, with gradient."""
    entropy: Tensor
    old: Tensor
    """The learner's log-probabilities at the start of the step."""
    sampler: Tensor
    """The log-probabilities that the inference engine reported when it sampled."""
    advantage: Tensor
    reference: Tensor | None = None
    """The reference model's log-probabilities, if the loss has a KL term."""
    sequence_log_ratio: Tensor | None = None
    """For GSPO, the mean of `logprobs − old` over the token's whole sequence, without gradient."""
    sequence_length: Tensor | None = None
    """For GSPO, the number of action tokens in the token's sequence."""
    top: "TopTokens | None" = None


@dataclass(frozen=True, kw_only=True)
class TopTokens:
    """The sampler's M likeliest tokens at each action token, for the `top_m` loss. Each tensor is [tokens, M]."""

    logprobs: Tensor
    """Their log-probabilities under the current weights, with gradient."""
    sampler: Tensor
    """Their log-probabilities under the sampler."""
    sampled: Tensor
    """Whether each is the token that was sampled."""


def policy_loss(options: LossOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Returns each token's loss and whether it was clipped, both as [tokens].

    The loss is the one that `options.name` names, with the entropy bonus and the KL from the reference model. It is 0
    for the tokens in the `importance_mask`.
    """
    loss, clipped = LOSSES[options.name](options, tokens)
    if options.entropy_bonus:
        loss = loss - options.entropy_bonus * tokens.entropy
    if tokens.reference is not None:
        loss = loss + options.kl * token_kl(tokens.reference, tokens.logprobs)
    return loss.masked_fill(importance_mask(options, tokens), 0), clipped


def ppo_loss(options: LossOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped loss, with a ratio for each token, and whether each ratio was clipped, as [tokens]."""
    return _clipped_loss(options, tokens, tokens.logprobs - tokens.old)


def gspo_loss(options: LossOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Returns GSPO's loss (arXiv 2507.18071), with a ratio for each sequence, and what was clipped, as [tokens]."""
    assert tokens.sequence_log_ratio is not None
    # The ratio has the sequence's value and the token's gradient, so that a sequence may span micro-batches.
    return _clipped_loss(options, tokens, tokens.logprobs - tokens.logprobs.detach() + tokens.sequence_log_ratio)


def top_m_loss(options: LossOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Returns CVT-RL's trust-region loss, and whether each token's target was moved into the region, as [tokens].

    Its old policy is the sampler itself, so it needs no importance weight.
    """
    assert tokens.top is not None
    new = torch.cat([tokens.logprobs[:, None], tokens.top.logprobs], 1)
    old = torch.cat([tokens.sampler[:, None], tokens.top.sampler], 1)
    repeated = torch.nn.functional.pad(tokens.top.sampled, (1, 0))
    return trust_region_loss(new, old, repeated, tokens.advantage, options.radius, options.pull)


LOSSES = {"ppo": ppo_loss, "gspo": gspo_loss, "top_m": top_m_loss}


def _clipped_loss(options: LossOptions, tokens: Tokens, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    low, high = options.clips
    ratio = log_ratio.clamp(max=20).exp()
    clipped = torch.where(tokens.advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, options.dual_clip))
    # Truncated importance sampling corrects for stale rollouts, and for numerical differences from the sampler.
    weight = (tokens.old - tokens.sampler).exp().clamp(max=options.importance_cap)
    return -weight * clipped * tokens.advantage, clipped != ratio


def importance_mask(options: LossOptions, tokens: Tokens) -> Tensor:
    """Returns [tokens]: true where `importance="mask"` leaves a token out, since its weight is too far from 1."""
    return ((tokens.old - tokens.sampler).abs().exp() > options.importance_cap) & (options.importance == "mask")


def token_kl(other: Tensor, sampled: Tensor) -> Tensor:
    """Returns the k3 estimate of KL(sampled ‖ other) for each token, from two log-probabilities [tokens].

    The estimate is ρ − ln ρ − 1, with ρ = other / sampled.
    """
    gap = (other - sampled).clamp(max=20)
    return gap.expm1() - gap

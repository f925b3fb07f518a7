"""Computes the policy loss of each token: PPO, GSPO or CVT-RL's trust region."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from counterturn.envs.core.errors import require
from counterturn.learner.losses.top_m import trust_region_loss

MAX_TOP = 64
"""The largest `loss.top`."""
CLIPS = {"ppo": (0.2, 0.2), "top_m": (0.0, 0.0), "gspo": (3e-4, 4e-4)}
"""Each loss's lower and upper clip, where the recipe sets none."""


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


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The recipe's `loss` section. It holds only settings, and `policy_loss` computes the loss that they describe."""

    name: Literal["ppo", "gspo", "top_m"] = "ppo"
    """`ppo` clips a ratio for each token, and `gspo` one for each sequence. `top_m` uses a trust region instead."""
    ratio: Literal["episode", "turn"] | None = None
    """This says what one sequence is under `gspo`, where the default is the episode. Other losses do not take it."""
    clip_low: float | None = None
    """The ratio is clipped from below at 1 minus this. The default is 0.2, or 3e-4 under `gspo`."""
    clip_high: float | None = None
    """The ratio is clipped from above at 1 plus this. The default is 0.2, or 4e-4 under `gspo`."""
    dual_clip: float = 3.0
    """A negative advantage is multiplied by a ratio of at most this (dual-clip PPO)."""
    importance: Literal["truncate", "mask"] = "truncate"
    """`truncate` is truncated importance sampling. `mask` drops tokens with a weight above the cap or below 1 / cap."""
    importance_cap: float = 2.0
    """This caps the importance sampling weight, old policy / sampler, which corrects stale or mismatched tokens."""
    normalizer: float | None = None
    """If this is set, the summed loss is divided by it times the number of episodes, and no mean is taken."""
    entropy_bonus: float = 0.0
    """The policy's entropy, times this, is subtracted from the loss."""
    kl: float = 0.0
    """This weighs the KL from the reference model, the starting one. Without LoRA, that takes a second copy of it."""
    tool_weight: float | None = None
    """With `loss.answer_weight`, tool turns and answer turns are averaged apart. This weighs the tool turns' mean."""
    answer_weight: float | None = None
    """With `loss.tool_weight`, this weighs the answer turns' mean."""
    top: int = 16
    """Under `top_m`, the trust region covers this many of the sampler's likeliest tokens, at most 64."""
    radius: float = 0.05
    """Under `top_m`, this is the largest KL of a token's target from the sampler's distribution."""
    pull: float = 1.0
    """Under `top_m`, this weighs the KL that draws the policy toward the target."""

    def __post_init__(self) -> None:
        low, high = self.clips
        require(self.name == "gspo" or not self.ratio, "loss.ratio needs loss.name=gspo. ppo has a ratio per token.")
        require(not (self.top_tokens and (low or high)), "loss.name=top_m has no clip. Its bound is loss.radius.")
        # Defaults are written out, so that a run's recipe holds what it trained with.
        object.__setattr__(self, "clip_low", low)
        object.__setattr__(self, "clip_high", high)
        object.__setattr__(self, "ratio", self.ratio or ("episode" if self.name == "gspo" else None))
        require(0 <= low <= 1, "loss.clip_low must be between 0 and 1.")
        require(self.dual_clip > 1, "loss.dual_clip must be above 1.")
        require(self.importance_cap >= 1, "loss.importance_cap must be at least 1.")
        require(self.importance != "mask" or self.importance_cap > 1, "loss.importance_cap must be above 1 to mask.")
        require(min(high, self.kl) >= 0, "loss.clip_high and loss.kl must not be negative.")
        require(self.normalizer is None or self.normalizer > 0, "loss.normalizer must be above 0.")
        require(1 <= self.top <= MAX_TOP, f"loss.top must be between 1 and {MAX_TOP}.")
        require(self.radius > 0 and self.pull >= 0, "loss.radius must be above 0, and loss.pull must not be negative.")
        if (self.tool_weight, self.answer_weight) != (None, None):
            require(
                all(weight is not None and weight >= 0 for weight in (self.tool_weight, self.answer_weight)),
                "Set both loss.tool_weight and loss.answer_weight, to at least 0.",
            )
            require(
                self.ratio != "episode" and not self.normalizer,
                "loss.tool_weight needs a mean over turns or tokens: set loss.ratio=turn, and no loss.normalizer.",
            )

    @property
    def top_tokens(self) -> int:
        """How many of its likeliest tokens the sampler must report for this loss."""
        return self.top if self.name == "top_m" else 0

    @property
    def clips(self) -> tuple[float, float]:
        """The lower and the upper clip, with this loss's defaults filled in."""
        low, high = CLIPS[self.name]
        return low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high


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

"""Policy losses, per token."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from counterturn.envs.errors import require


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The action tokens of a micro-batch. Each field has one value per token."""

    logprobs: Tensor
    entropy: Tensor
    old: Tensor
    """The learner's log-probabilities at the start of the step."""
    sampler: Tensor
    advantage: Tensor
    reference: Tensor | None = None
    """The starting model's log-probabilities, where the loss has a KL term."""


@dataclass(frozen=True, kw_only=True)
class PPO:
    name: Literal["ppo"] = "ppo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 3.0
    """The largest ratio that a negative advantage is multiplied by."""
    importance_cap: float = 2.0
    """The largest weight, old / sampler, that a stale or mismatched token gets."""
    entropy_bonus: float = 0.0
    kl: float = 0.0
    """Weight of the KL from the starting model. Without LoRA, the learner then holds a second copy of it."""

    def __post_init__(self) -> None:
        require(0 <= self.clip_low <= 1, "loss.clip_low must be between 0 and 1.")
        require(self.dual_clip > 1, "loss.dual_clip must be above 1.")
        require(self.importance_cap >= 1, "loss.importance_cap must be at least 1.")
        require(min(self.clip_high, self.kl) >= 0, "loss.clip_high and loss.kl must not be negative.")

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether its ratio was clipped."""
        ratio = (tokens.logprobs - tokens.old).clamp(max=20).exp()
        held = torch.where(
            tokens.advantage >= 0, ratio.clamp(max=1 + self.clip_high), ratio.clamp(1 - self.clip_low, self.dual_clip)
        )
        weight = (tokens.old - tokens.sampler).exp().clamp(max=self.importance_cap)
        loss = -weight * held * tokens.advantage
        if self.entropy_bonus:
            loss = loss - self.entropy_bonus * tokens.entropy
        if tokens.reference is not None:
            loss = loss + self.kl * token_kl(tokens.reference, tokens.logprobs)
        return loss, held != ratio


def token_kl(other: Tensor, sampled: Tensor) -> Tensor:
    """ρ − ln ρ − 1 with ρ = other / sampled, from log-probabilities. Its mean estimates their KL."""
    gap = (other - sampled).clamp(max=20)
    return gap.expm1() - gap

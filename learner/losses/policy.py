"""Policy losses, per token."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import require
from counterturn.learner.losses.top_m import top_m_loss

MOST_TOP = 64
CLIPS = {"ppo": (0.2, 0.2), "top_m": (0.0, 0.0), "gspo": (3e-4, 4e-4)}
"""Each loss's lower and upper clip, where the recipe sets none."""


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
    sequence_log_ratio: Tensor | None = None
    """The mean of `logprobs − old` over the token's whole sequence, without gradient, where the loss has sequences."""
    sequence_length: Tensor | None = None
    top: "Top | None" = None


@dataclass(frozen=True, kw_only=True)
class Top:
    """The sampler's likeliest tokens at each action token, as [tokens, M]."""

    logprobs: Tensor
    sampler: Tensor
    sampled: Tensor
    """Whether it is the action's own token."""


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The clipped loss, with a ratio for each token (`ppo`) or for each sequence (`gspo`, arXiv 2507.18071).

    `top_m` has a trust region in place of the clip.
    """

    name: Literal["ppo", "gspo", "top_m"] = "ppo"
    """A ratio for each token, a ratio for each sequence, or a trust region in place of the clip."""
    ratio: Literal["episode", "turn"] | None = None
    """What a sequence is. `gspo` takes the episode by default, and `ppo` has none."""
    clip_low: float | None = None
    """The ratio is clipped at 1 less this: by default 0.2, and 3e-4 under `gspo`."""
    clip_high: float | None = None
    """The ratio is clipped at 1 plus this: by default 0.2, and 4e-4 under `gspo`."""
    dual_clip: float = 3.0
    """The largest ratio that a negative advantage is multiplied by."""
    importance: Literal["truncate", "mask"] = "truncate"
    """`mask` gives no gradient to a token whose weight is above the cap or below its inverse."""
    importance_cap: float = 2.0
    """The largest weight, old / sampler, that a stale or mismatched token gets."""
    normalizer: float | None = None
    """Where set, the summed loss is divided by this times the number of episodes, in place of any mean."""
    entropy_bonus: float = 0.0
    """Weight of the policy's entropy."""
    kl: float = 0.0
    """Weight of the KL from the starting model. Without LoRA, the learner then holds a second copy of it."""
    tool_weight: float | None = None
    """With `loss.answer_weight`: tool turns and answer turns each get a mean, and this weighs the first."""
    answer_weight: float | None = None
    """With `loss.tool_weight`: the weight of the mean over answer turns."""
    top: int = 16
    """For `top_m`: how many of the sampler's likeliest tokens the trust region covers, at most 64."""
    radius: float = 0.05
    """For `top_m`: the largest KL of a token's target from the sampler's distribution."""
    pull: float = 1.0
    """For `top_m`: weight of the KL that draws the policy toward the target."""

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
        require(1 <= self.top <= MOST_TOP, f"loss.top must be between 1 and {MOST_TOP}.")
        require(self.radius > 0 and self.pull >= 0, "loss.radius must be above 0, and loss.pull must not be negative.")
        if (self.tool_weight, self.answer_weight) != (None, None):
            require(
                all(own is not None and own >= 0 for own in (self.tool_weight, self.answer_weight)),
                "Set both loss.tool_weight and loss.answer_weight, to at least 0.",
            )
            require(
                self.ratio != "episode" and not self.normalizer,
                "loss.tool_weight needs a mean over turns or tokens: set loss.ratio=turn, and no loss.normalizer.",
            )

    @property
    def top_tokens(self) -> int:
        """How many of its likeliest tokens the sampler must report."""
        return self.top if self.name == "top_m" else 0

    @property
    def clips(self) -> tuple[float, float]:
        low, high = CLIPS[self.name]
        return low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether its ratio was clipped."""
        loss, clipped = self._projected(tokens, tokens.top) if tokens.top else self._clipped(tokens)
        if self.entropy_bonus:
            loss = loss - self.entropy_bonus * tokens.entropy
        if tokens.reference is not None:
            loss = loss + self.kl * token_kl(tokens.reference, tokens.logprobs)
        return loss.masked_fill(self.masked(tokens), 0), clipped

    def _projected(self, tokens: Tokens, top: Top) -> tuple[Tensor, Tensor]:
        """The old policy is the sampler itself, so no importance weight is needed."""
        new = torch.cat([tokens.logprobs[:, None], top.logprobs], 1)
        old = torch.cat([tokens.sampler[:, None], top.sampler], 1)
        repeated = torch.nn.functional.pad(top.sampled, (1, 0))
        return top_m_loss(new, old, repeated, tokens.advantage, self.radius, self.pull)

    def _clipped(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        if tokens.sequence_log_ratio is None:
            log_ratio = tokens.logprobs - tokens.old
        else:  # The sequence's value with the token's gradient, so that a sequence may span micro-batches.
            log_ratio = tokens.logprobs - tokens.logprobs.detach() + tokens.sequence_log_ratio
        ratio, (low, high) = log_ratio.clamp(max=20).exp(), self.clips
        held = torch.where(tokens.advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, self.dual_clip))
        weight = (tokens.old - tokens.sampler).exp().clamp(max=self.importance_cap)
        return -weight * held * tokens.advantage, held != ratio

    def masked(self, tokens: Tokens) -> Tensor:
        """Whether each token is left out for its importance weight."""
        return ((tokens.old - tokens.sampler).abs().exp() > self.importance_cap) & (self.importance == "mask")

    def numerator(self, losses: Tensor, tokens: Tokens) -> Tensor:
        """What a micro-batch adds to the loss of its mini-batch, before the division."""
        return (losses if self.normalizer or tokens.sequence_length is None else losses / tokens.sequence_length).sum()

    def _denominator(self, episodes: Sequence[Episode]) -> float:
        """What these episodes add to the number that their mini-batch's loss is divided by."""
        if self.normalizer:
            return self.normalizer * len(episodes)
        lengths = self.lengths(episodes)
        return len(lengths) if self.ratio else sum(lengths)

    def counts(self, episodes: Sequence[Episode]) -> Counter[str]:
        """The `_denominator` as `all`, and its parts `tool` and `answer` where those are weighted."""
        counts: Counter[str] = Counter()
        counts["all"] += self._denominator(episodes)  # type: ignore[assignment]
        for turn in (turn for episode in episodes for turn in episode.turns if self.tool_weight is not None):
            counts["tool" if turn.uses_tool else "answer"] += 1 if self.ratio else len(turn.action)
        return counts

    def weighted(self, losses: Tensor, of_tool: Tensor, counts: Counter[str]) -> Tensor:
        """Scaled so that a division by `all` gives the weighted sum of the tool turns' and the answer turns' means."""
        if self.tool_weight is None or self.answer_weight is None:
            return losses
        tool, answer = self.tool_weight / max(1, counts["tool"]), self.answer_weight / max(1, counts["answer"])
        return losses * counts["all"] * torch.where(of_tool > 0, tool, answer)

    def lengths(self, episodes: Sequence[Episode]) -> list[int]:
        """The scored tokens of each turn, where turns are the sequences, or else of each episode."""
        turns = [[len(turn.action) for turn in episode.turns] for episode in episodes]
        return [length for own in turns for length in (own if self.ratio == "turn" else [sum(own)]) if length]


class Sequences:
    """Gathers the log-ratios of a group's sequences from its texts. Both run over the same scored tokens, in order."""

    def __init__(self, lengths: list[int], text_lengths: list[int]) -> None:
        self._lengths = torch.tensor(lengths)
        self._owners = torch.repeat_interleave(self._lengths).split_with_sizes(text_lengths)
        self._sums = torch.zeros(len(lengths), dtype=torch.float64)
        self._added: set[int] = set()

    def joined(self) -> list[int]:
        """The texts that hold only a part of some sequence."""
        neighbours = enumerate(pairwise(self._owners))
        return sorted({own for i, (first, second) in neighbours if first[-1] == second[0] for own in (i, i + 1)})

    def add(self, text: int, log_ratios: Tensor) -> None:
        """A text counts once, with the values that came first."""
        if text not in self._added:
            self._added.add(text)
            self._sums.index_add_(0, self._owners[text], log_ratios.double())

    def of(self, text: int) -> tuple[Tensor, Tensor]:
        """For each token of the text, its sequence's mean log-ratio and length."""
        owners = self._owners[text]
        return (self._sums[owners] / self._lengths[owners]).float(), self._lengths[owners]


def token_kl(other: Tensor, sampled: Tensor) -> Tensor:
    """ρ − ln ρ − 1 with ρ = other / sampled, from log-probabilities. Its mean estimates their KL."""
    gap = (other - sampled).clamp(max=20)
    return gap.expm1() - gap

"""Defines the `loss` section of a recipe."""

from dataclasses import dataclass
from typing import Literal

from counterturn.envs.core.errors import require

MAX_TOP = 64
"""The largest `loss.top`."""
CLIPS = {"ppo": (0.2, 0.2), "top_m": (0.0, 0.0), "gspo": (3e-4, 4e-4)}
"""Each loss's lower and upper clip, where the recipe sets none."""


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
    observation: float = 0.0
    """This weighs the mean cross-entropy of the observations' tokens, which is added to the loss. The paper has 0.1."""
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
        require(self.observation >= 0, "loss.observation must not be negative.")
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

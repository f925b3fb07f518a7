"""Declares the recipe's `learner` section."""

from dataclasses import dataclass, field

from counterturn.envs.core.errors import require
from counterturn.learner.model.sharding import PolicyOptions
from counterturn.learner.training.optimizer import OptimizerOptions


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(PolicyOptions, OptimizerOptions):
    """The recipe's `learner` section: how the model is held, how it is optimised and how a batch is divided."""

    tiny_lr: float | None = field(default=None, compare=False)
    """If `lr` is not set, a model of width 256 or less gets this rate, and a wider one [a lower one](recipes.md)."""
    minibatches: int = 1
    """A step makes this many optimiser updates. Above 1, it first computes old log-probabilities in an extra pass."""
    token_budget: int = 8192
    """A micro-batch holds this many tokens, counted after shared prefixes are merged.

    It sets the memory, not the gradient. A longer episode runs alone.
    """
    replay_routing: bool = True
    """If true, a mixture of experts trains on [the experts that vLLM chose](../operations/moe.md#routing-replay)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("learner")
        for key in ("minibatches", "token_budget"):
            require(getattr(self, key) >= 1, f"learner.{key} must be at least 1.")

"""Defines the `learner` section of a recipe."""

import math
from dataclasses import dataclass, field
from typing import Literal

from counterturn.envs.core.errors import require


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    """The settings for how the learner holds and runs the model."""

    ranks: int = 1
    """This many processes train. Above 1, the model is sharded with FSDP2."""
    context_parallel: int = 1
    """This many ranks [share each pass](../operations/gpus.md#context-parallelism), for episodes too long for one."""
    lora_rank: int = 0
    """Above 0, only a LoRA adapter of this rank is trained. It is at most 512."""
    lora_alpha: int = 32
    """The adapter is scaled by alpha / rank."""
    activation_checkpointing: bool | None = None
    """If true, each layer is computed again in the backward pass, to save memory, and if false none is.

    If not set, [only as many are as a pass needs](../operations/gpus.md#what-is-chosen-for-you).
    """
    cpu_offload: bool = False
    """If true, the weights, the gradients and the optimiser's state are kept in the host's memory."""
    compile: bool | None = None
    """If true, `torch.compile` [fuses the layers](../operations/gpus.md#fused-layers). If not set, it does on a GPU."""

    def __post_init__(self) -> None:
        require(self.ranks >= 1, "learner.ranks must be at least 1.")
        require(
            self.context_parallel >= 1 and self.ranks % self.context_parallel == 0,
            f"learner.context_parallel={self.context_parallel} must be a divisor of learner.ranks={self.ranks}.",
        )
        require(0 <= self.lora_rank <= 512, "learner.lora_rank must be between 0 and 512.")
        require(self.lora_alpha >= 1, "learner.lora_alpha must be at least 1.")

    def compiles(self, device: str, tree: bool) -> bool:
        """Says whether the layers are to be fused. Unless asked, those of a model that cannot take the `tree` are not.

        Such a model may loop over its tokens in Python, and would be compiled anew for every length.
        """
        return device == "cuda" and tree if self.compile is None else self.compile

    @property
    def lora(self) -> bool:
        """Whether only an adapter is trained."""
        return self.lora_rank > 0

    @property
    def sharded(self) -> bool:
        """Whether FSDP holds the weights, which needs a process group even of one."""
        return self.ranks > 1 or self.cpu_offload


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimiser's settings, which are part of more than one section of a recipe."""

    lr: float = 1e-6
    """This is AdamW's learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """This says how the learning rate falls toward 0 over `schedule_steps`."""
    warmup: int = 0
    """The learning rate rises linearly over this many steps at the start."""
    weight_decay: float = 0.0
    """This is AdamW's weight decay."""
    max_grad_norm: float = 1.0
    """The gradient is clipped to this norm."""

    def check(self, section: str) -> None:
        """Raises `InputError` for a value that is out of range, and names it as a key of `section`."""
        for key in ("lr", "warmup", "weight_decay"):
            require(getattr(self, key) >= 0, f"{section}.{key} must not be negative.")
        require(self.max_grad_norm > 0, f"{section}.max_grad_norm must be above 0.")

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate of step `step` of `steps`, counted from 1."""
        done = (step - 1) / steps
        decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
        return self.lr * decay * min(1.0, step / (self.warmup + 1))


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(PolicyOptions, OptimizerOptions):
    """The settings of a learner: how the model is held, how it is optimised and how a batch is divided."""

    tiny_lr: float | None = field(default=None, compare=False)
    """If `lr` is not set, a model of width 256 or less gets this rate, and a wider one [a lower one](recipes.md)."""
    minibatches: int = 1
    """A step makes this many optimiser updates. Above 1, it first computes old log-probabilities in an extra pass."""
    token_budget: int = 8192
    """A pass holds at most this many tokens, counted after shared prefixes are merged."""
    replay_routing: bool = True
    """If true, a mixture of experts trains on [the experts that vLLM chose](../operations/moe.md#routing-replay)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("learner")
        require(self.minibatches >= 1, "learner.minibatches must be at least 1.")
        require(self.token_budget >= 0, "learner.token_budget must not be negative.")


@dataclass(frozen=True, kw_only=True)
class LearnerSection(LearnerOptions):
    """The recipe's `learner` section, whose token budget may be left until the learner knows its memory."""

    token_budget: int = 0
    """A pass holds at most this many tokens, counted after shared prefixes are merged.

    It sets the memory, not the gradient. With 0 it is [chosen from the free
    memory](../operations/gpus.md#what-is-chosen-for-you).
    """

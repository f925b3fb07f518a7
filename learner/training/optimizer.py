"""Updates the weights by AdamW, with a learning-rate schedule and gradient clipping."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from counterturn.envs.core.errors import RunError, require
from counterturn.learner.model.aux_heads import Heads
from counterturn.learner.model.loading import trained_weights


class NotFinite(RunError):
    """Raised when a gradient holds NaN or infinity. The gradient has been cleared, and no weight has changed."""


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


class Optimizer:
    """AdamW over a module's trained weights. Each auxiliary head has its own constant learning rate."""

    def __init__(self, module: nn.Module, options: OptimizerOptions) -> None:
        self.options = options
        self.parameters = trained_weights(module)
        heads: list[dict[str, Any]] = [
            {"params": [weight], "lr": head.lr}
            for child in module.modules()
            if isinstance(child, Heads)
            for head, weight in zip(child.declared.values(), child.weights, strict=True)
        ]
        head_weights = {id(group["params"][0]) for group in heads}
        groups = [{"params": [weight for weight in self.parameters.values() if id(weight) not in head_weights]}, *heads]
        self.adam = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    def step(self, step: int, steps: int) -> float:
        """Applies and clears the gradient, and returns its norm before clipping. It may raise `NotFinite`."""
        total = nn.utils.clip_grad_norm_(self.parameters.values(), self.options.max_grad_norm)
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if not math.isfinite(norm):
            for parameter in self.parameters.values():
                parameter.grad = None
            raise NotFinite(f"The gradient of step {step} is not finite, and was not applied. Lower the learning rate.")
        self._update(self.options.rate(step, steps))
        return norm

    def _update(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        self.adam.zero_grad()

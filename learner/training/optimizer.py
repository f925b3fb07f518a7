"""Updates the weights by AdamW, with a learning-rate schedule and gradient clipping."""

import math
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from counterturn.envs.core.errors import RunError
from counterturn.learner.model.aux_heads import Heads
from counterturn.learner.model.loading import trained_weights
from counterturn.learner.options.learner import OptimizerOptions


class NotFinite(RunError):
    """Raised when a gradient holds NaN or infinity. The gradient has been cleared, and no weight has changed."""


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
        total = nn.utils.get_total_norm([each.grad for each in self.parameters.values() if each.grad is not None])
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if not math.isfinite(norm):
            for parameter in self.parameters.values():
                parameter.grad = None
            raise NotFinite(f"The gradient of step {step} is not finite, and was not applied. Lower the learning rate.")
        if norm > self.options.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self.options.max_grad_norm, total)
        self._update(self.options.rate(step, steps))
        return norm

    def _update(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        self.adam.zero_grad()

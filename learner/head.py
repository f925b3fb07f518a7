"""The LM head, a chunk of positions at a time, so that the logits of a whole batch never exist."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOGITS_PER_CHUNK = {"cpu": 2**22, "cuda": 2**27}
FEWEST_ROWS = 128
"""With fewer positions to a chunk, reading a large vocabulary's weights would cost more than multiplying by them."""


class Scores(NamedTuple):
    """One value per scored token."""

    logprobs: Tensor
    """At the sampling temperature."""
    entropy: Tensor
    """At the sampling temperature; zeros in a pass without gradients."""
    untempered: Tensor
    """Log-probabilities at temperature 1, without gradient."""


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    height = max(FEWEST_ROWS, LOGITS_PER_CHUNK[hidden.device.type] // len(weight))
    for start in range(0, len(hidden), height):
        rows = slice(start, start + height)
        yield rows, (hidden[rows] @ weight.T).float()


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, entropy, untempered = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        for rows, logits in _chunks(hidden, weight):
            every = _tempered(logits, temperature)
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            if training:
                entropy[rows] = -every.exp().mul_(every).sum(-1)
            if temperature != 1:
                every = logits.log_softmax(-1)
            untempered[rows] = every.gather(1, targets[rows, None])[:, 0]
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(untempered)
        ctx.set_materialize_grads(False)
        return logprobs, entropy, untempered

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, targets, entropy = ctx.saved_tensors
        dlogprobs = (torch.zeros_like(entropy) if grads[0] is None else grads[0])[:, None] / ctx.temperature
        dhidden = torch.empty_like(hidden)
        dweight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, logits in _chunks(hidden, weight):
            every = _tempered(logits, ctx.temperature)
            slope = -dlogprobs[rows]
            if grads[1] is not None:
                slope = slope - grads[1][rows, None] / ctx.temperature * (every + entropy[rows, None])
            dlogits = every.exp_().mul_(slope).scatter_add_(1, targets[rows, None], dlogprobs[rows]).to(weight.dtype)
            dhidden[rows] = dlogits @ weight
            if dweight is not None and weight.dtype == torch.float32:
                dweight.addmm_(dlogits.T, hidden[rows])
            elif dweight is not None:
                dweight += dlogits.T @ hidden[rows]
        return dhidden, None if dweight is None else dweight.to(weight.dtype), None, None, None


def score_tokens(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Scores:
    """Scores `targets` [tokens] from `hidden` [tokens, width] under the head `weight` [vocabulary, width]."""
    return Scores(*_Head.apply(hidden, weight, targets, temperature, torch.is_grad_enabled()))  # type: ignore[no-untyped-call]

"""Computes the LM head in tiles whose pointwise work is compiled, so that no float32 copy of the logits is written.

A tile's functions take its logits [rows, columns] as the product gave them, and the temperature as a tensor, so that no
value of it is compiled in. Their other tensors are [rows, 1].
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from counterturn.learner.model.blocks.fusion import INDUCTOR, MOST_VARIANTS


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function at its first call. A tile of one row or one column runs plain."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True, options=dict(INDUCTOR)))

    @functools.wraps(function)
    def run(logits: Tensor, *others: Tensor) -> Any:
        if 1 in logits.shape:
            return function(logits, *others)
        # The compiler tells a view from a tensor of its own.
        own = (other.clone(memory_format=torch.contiguous_format) for other in others)
        with (
            torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS),
            torch.autocast(logits.device.type, enabled=False),
        ):
            return compiled()(logits, *own)

    return run


@_fused
def _tile_sums(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the log-sum-exp at temperature 1, and at the temperature the log-sum-exp and the mean logit."""
    most = logits.float().amax(1, keepdim=True)
    below = logits.float() - most
    weights = (below / temperature).exp()
    mass = weights.sum(1, keepdim=True)
    mean = (most + (weights * below).sum(1, keepdim=True) / mass) / temperature
    return most + below.exp().sum(1, keepdim=True).log(), most / temperature + mass.log(), mean


@_fused
def _tile_gradient(
    logits: Tensor, temperature: Tensor, lse: Tensor, mean: Tensor, target: Tensor, dlogprob: Tensor, dentropy: Tensor
) -> Tensor:
    """Returns the logits' gradient. `target` is each row's column, which may lie outside the tile."""
    tempered = logits.float() / temperature
    is_target = torch.arange(logits.shape[1], device=logits.device) == target
    slope = -dlogprob - dentropy * (tempered - mean)
    return (((tempered - lse).exp() * slope + is_target * dlogprob) / temperature).to(logits.dtype)


def _tiles(hidden: Tensor, weight: Tensor, size: tuple[int, int]) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each tile's rows, its columns, and its part of the weight in the dtype of `hidden`."""
    for left in range(0, len(weight), size[1]):
        columns = slice(left, left + size[1])
        part = weight[columns].to(hidden.dtype)
        for top in range(0, len(hidden), size[0]):
            yield slice(top, top + size[0]), columns, part


class FusedHead(torch.autograd.Function):
    """Gives the log-probabilities [tokens, 1] of `targets` [tokens, 1], the entropy, and those at temperature 1."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        training: bool,
        size: tuple[int, int],
    ) -> tuple[Tensor, Tensor, Tensor]:
        picked, mean = (hidden.new_zeros(len(hidden), 1, dtype=torch.float32) for _ in range(2))
        lse, plain_lse = (torch.full_like(mean, -torch.inf) for _ in range(2))
        divisor = mean.new_full((), temperature)
        for rows, columns, part in _tiles(hidden, weight, size):
            logits = hidden[rows] @ part.T
            place = targets[rows] - columns.start
            target = place.clamp(0, len(part) - 1)
            picked[rows] += logits.gather(1, target) * (target == place)
            tile_plain_lse, tile_lse, tile_mean = _tile_sums(logits, divisor)
            mean[rows].lerp_(tile_mean, (tile_lse - lse[rows]).sigmoid())
            lse[rows] = lse[rows].logaddexp(tile_lse)
            plain_lse[rows] = plain_lse[rows].logaddexp(tile_plain_lse)
        untempered = (picked - plain_lse)[:, 0]
        ctx.save_for_backward(hidden, weight, targets, divisor, lse, mean)
        ctx.size = size
        ctx.mark_non_differentiable(untempered)
        return picked / divisor - lse, ((lse - mean) * training)[:, 0], untempered

    @staticmethod
    def backward(ctx: Any, dlogprobs: Tensor, dentropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, divisor, lse, mean = ctx.saved_tensors
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        dweight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, columns, part in _tiles(hidden, weight, ctx.size):
            of_rows = lse[rows], mean[rows], targets[rows] - columns.start, dlogprobs[rows], dentropy[rows, None]
            dlogits = _tile_gradient(hidden[rows] @ part.T, divisor, *of_rows)
            dhidden[rows].add_(dlogits @ part)
            if dweight is not None:
                dweight[columns].add_(dlogits.T @ hidden[rows])
        return dhidden.to(hidden.dtype), None if dweight is None else dweight.to(weight.dtype), None, None, None, None

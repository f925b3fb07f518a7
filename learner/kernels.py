"""Attention of one block, with the log-sum-exp by which blocks are merged.

Tensors are [1, heads, tokens, head size]; keys and values may have fewer heads than queries. The backward functions
take the output and log-sum-exp of the whole merged attention, and give this block's share of its gradients.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

HIDDEN = -1e30
"""Added to the score of a key that is out of sight. It is finite, so a query that sees no key gets no NaN."""
SCORES_PER_TILE = 2**26


class Pattern(NamedTuple):
    causal: bool
    bias: Tensor | None
    scale: float


class Kernel(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor, Pattern], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Pattern], tuple[Tensor, Tensor, Tensor]]


def _fused_forward(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        q, k, v, 0.0, pattern.causal, attn_mask=pattern.bias, scale=pattern.scale
    )
    return out, lse


def _fused_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, pattern: Pattern
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, q, k, v, out, lse, 0.0, pattern.causal, attn_mask=pattern.bias, scale=pattern.scale
    )
    return dq, dk, dv


def _tiles(q: Tensor, k: Tensor, pattern: Pattern) -> Iterator[tuple[slice, Tensor]]:
    """Float32 scores for a few queries at a time."""
    height = max(1, SCORES_PER_TILE // (k.shape[1] * k.shape[2]))
    for start in range(0, q.shape[2], height):
        rows = slice(start, start + height)
        scores = q[:, :, rows].float() @ k.mT * pattern.scale
        if pattern.bias is not None:
            scores += pattern.bias[rows]
        if pattern.causal:
            scores += scores.new_full(scores.shape[2:], HIDDEN).triu_(start + 1)
        yield rows, scores


def _per_query_head(q: Tensor, shared: Tensor) -> Tensor:
    return shared.float().repeat_interleave(q.shape[1] // shared.shape[1], dim=1)


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    k, v = _per_query_head(q, k), _per_query_head(q, v)
    outs, lses = zip(*((s.softmax(-1) @ v, s.logsumexp(-1)) for _, s in _tiles(q, k, pattern)), strict=True)
    return torch.cat(outs, dim=2), torch.cat(lses, dim=2)


def _plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, pattern: Pattern
) -> tuple[Tensor, Tensor, Tensor]:
    key_heads = k.shape[1]
    grad, q, k, v = grad.float(), q.float(), _per_query_head(q, k), _per_query_head(q, v)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    offset = (grad * out).sum(-1, keepdim=True)
    for rows, scores in _tiles(q, k, pattern):
        weights = (scores - lse[:, :, rows, None]).exp_()
        dv += weights.mT @ grad[:, :, rows]
        dscores = weights * (grad[:, :, rows] @ v.mT - offset[:, :, rows]) * pattern.scale
        dq[:, :, rows] = dscores @ k
        dk += dscores.mT @ q[:, :, rows]
    return dq, dk.unflatten(1, (key_heads, -1)).sum(2), dv.unflatten(1, (key_heads, -1)).sum(2)


FUSED = Kernel(_fused_forward, _fused_backward)
"""The kernel behind `scaled_dot_product_attention` on a CPU."""
PLAIN = Kernel(_plain_forward, _plain_backward)
"""Matrix products, which run on any device."""


def kernel_for(device: torch.device) -> Kernel:
    return FUSED if device.type == "cpu" else PLAIN

"""Attention over a prefix tree, given to transformers through its `AttentionInterface`."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from counterturn.learner.kernels import HIDDEN, Pattern, kernel_for
from counterturn.learner.tree import Block

IMPLEMENTATION = "counterturn"


class Layout(Protocol):
    """Who attends to whom. A model that is loaded with `IMPLEMENTATION` takes one as the keyword `layout`."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """From [batch, heads, tokens, head size] to the same shape."""


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, layout: Layout, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    with torch.autocast(q.device.type, enabled=False):
        return layout.attend(module.layer_idx, q.to(v.dtype), k.to(v.dtype), v, scaling).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)


class Blocks:
    """Blocks of a tree, with their masks made once for all layers."""

    def __init__(self, blocks: list[Block]) -> None:
        self._blocks = blocks
        self._biases: list[Tensor | None] = []

    def each(self, like: Tensor, scale: float) -> Iterator[tuple[slice, slice, Pattern]]:
        self._biases = self._biases or [
            None if block.visible is None else (~torch.from_numpy(block.visible)).to(like) * HIDDEN
            for block in self._blocks
        ]
        for block, bias in zip(self._blocks, self._biases, strict=True):
            yield block.queries, block.keys, Pattern(block.causal, bias, scale)


def merged_attention(q: Tensor, sources: list[tuple[Tensor, Tensor, Blocks]], scale: float) -> tuple[Tensor, Tensor]:
    """Attention to several sets of keys and values as if they were one, and its log-sum-exp. It has no gradient."""
    forward = kernel_for(q.device).forward
    _, heads, tokens, size = q.shape
    out = q.new_zeros((1, tokens, heads, size), dtype=torch.float32).transpose(1, 2)
    lse = q.new_full((1, tokens, heads), HIDDEN, dtype=torch.float32).transpose(1, 2)
    for k, v, blocks in sources:
        for queries, keys, pattern in blocks.each(q, scale):
            block_out, block_lse = forward(q[:, :, queries], k[:, :, keys], v[:, :, keys], pattern)
            so_far = lse[:, :, queries]
            out[:, :, queries].lerp_(block_out.float(), (block_lse - so_far).sigmoid_().unsqueeze_(-1))
            torch.logaddexp(so_far, block_lse, out=so_far)
    return out.to(q.dtype), lse


class TreeAttention(torch.autograd.Function):
    """`merged_attention` of a tree to itself, with gradients."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> Tensor:
        out, lse = merged_attention(q, [(k, v, blocks)], scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, out, lse = ctx.saved_tensors
        backward = kernel_for(q.device).backward
        dq, dk, dv = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (q, k, v))
        for queries, keys, pattern in ctx.blocks.each(q, ctx.scale):
            rows, columns = (..., queries, slice(None)), (..., keys, slice(None))
            shares = backward(grad[rows], q[rows], k[columns], v[columns], out[rows], lse[..., queries], pattern)
            for total, share in zip((dq[rows], dk[columns], dv[columns]), shares, strict=True):
                total.add_(share)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None

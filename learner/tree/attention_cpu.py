"""Computes tree attention on a CPU, block by block, with no copy of any prefix.

The blocks' results are merged by their log-sum-exp. Queries, keys and values are [1, heads, tokens, head size]. The
kernels are those behind `scaled_dot_product_attention`.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from counterturn.learner.tree.cache import KeysValues, zero_gradients
from counterturn.learner.tree.kept_attention import unless_kept
from counterturn.learner.tree.prefix_tree import Block
from counterturn.learner.tree.sinks import sink_gradient

MASKED = -1e30
"""Added to the score of a masked key. It is finite, so that a query that sees no key gets no NaN."""
STRIPE = 160
"""The kernel skips the future only in steps of 512 keys, so a short causal block is cut into stripes of this many."""
LONGEST_STRIPED = 1024


def _stripes(block: Block) -> Iterator[Block]:
    """Yields the block in stripes of keys, each without the queries that come before it, where that saves time."""
    queries, keys = block.queries, block.keys
    if not block.causal or queries.stop - queries.start > LONGEST_STRIPED:
        yield block
        return
    length = keys.stop - keys.start
    count = math.ceil(length / STRIPE)
    for start, stop in pairwise(length * index // count for index in range(count + 1)):
        yield Block(slice(queries.start + start, queries.stop), slice(keys.start + start, keys.start + stop), True)


class Blocks:
    """The attention blocks of a tree. Their masks are made once, and shared by all layers."""

    def __init__(self, blocks: list[Block]) -> None:
        self._blocks = [stripe for block in blocks for stripe in _stripes(block)]
        self._biases: list[Tensor | None] = []

    def each(self, like: Tensor) -> Iterator[tuple[Block, Tensor | None]]:
        """Yields each block with its additive mask [queries, keys], if it needs one, in the dtype of `like`."""
        self._biases = self._biases or [
            None if block.visible is None else (~torch.from_numpy(block.visible)).to(like) * MASKED
            for block in self._blocks
        ]
        return zip(self._blocks, self._biases, strict=True)


def merged_attention(
    q: Tensor, sources: list[tuple[Tensor, Tensor, Blocks]], scale: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attends to several sets of keys and values as if they were one, without gradient.

    It returns the output, in the shape of `q`, and the log-sum-exp of the scores and sinks, [1, heads, tokens].
    """
    # This op is private. The public `scaled_dot_product_attention` does not return the log-sum-exp that merging needs.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    _, heads, tokens, size = q.shape
    out = q.new_zeros((1, tokens, heads, size), dtype=torch.float32).transpose(1, 2)
    lse = q.new_full((1, tokens, heads), MASKED, dtype=torch.float32).transpose(1, 2)
    if sinks is not None:  # A sink is a first block, whose output is zero.
        lse.copy_(sinks.detach()[:, None].clamp(min=MASKED))
    for k, v, blocks in sources:
        for block, bias in blocks.each(q):
            inputs = (q[:, :, block.queries], k[:, :, block.keys], v[:, :, block.keys])
            block_out, block_lse = kernel(*inputs, 0.0, block.causal, attn_mask=bias, scale=scale)
            so_far = lse[:, :, block.queries]
            out[:, :, block.queries].lerp_(block_out.float(), (block_lse - so_far).sigmoid_().unsqueeze_(-1))
            torch.logaddexp(so_far, block_lse, out=so_far)
    return out.to(q.dtype), lse


class BlockAttention(torch.autograd.Function):
    """The `merged_attention` of a pass to itself and to `earlier` passes, with gradients.

    The gradients of earlier keys and values are added to their cache. If later passes continue from this one, `kept`
    is its own cache, which holds theirs.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        blocks: Blocks,
        scale: float,
        earlier: Sequence[tuple[KeysValues, Blocks]],
        kept: KeysValues | None,
    ) -> Tensor:
        """Returns the attention's output, in the shape of `q`."""
        sources = [(k, v, blocks), *((cache.k, cache.v, seen) for cache, seen in earlier)]
        out, lse = unless_kept(lambda: merged_attention(q, sources, scale, sinks))
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.blocks, ctx.scale, ctx.earlier, ctx.kept = blocks, scale, earlier, kept
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Sums the blocks' gradients. The kernel gives each from the output and the log-sum-exp of the whole."""
        # This op is private. No public backward pass accepts an output and a log-sum-exp that were merged elsewhere.
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        q, k, v, sinks, out, lse = ctx.saved_tensors
        dq = torch.zeros_like(q, dtype=torch.float32)
        dk, dv = ctx.kept.gradients() if ctx.kept else zero_gradients(k, v)
        sources = [(k, v, dk, dv, ctx.blocks)]
        sources += [(cache.k, cache.v, *cache.gradients(), seen) for cache, seen in ctx.earlier]
        for keys, values, dkeys, dvalues, blocks in sources:
            for block, bias in blocks.each(q):
                rows, columns = (..., block.queries, slice(None)), (..., block.keys, slice(None))
                inputs = (grad[rows], q[rows], keys[columns], values[columns], out[rows], lse[..., block.queries])
                shares = kernel(*inputs, 0.0, block.causal, attn_mask=bias, scale=ctx.scale)
                for total, share in zip((dq[rows], dkeys[columns], dvalues[columns]), shares, strict=True):
                    total.add_(share)
        dsinks = sink_gradient(sinks, grad[0], out[0], lse[0]) if ctx.needs_input_grad[3] else None
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None, None, None

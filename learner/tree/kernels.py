"""Computes the causal attention of many sequences in one call, with the best kernel that the device has.

Each sequence's last query is aligned with its last key. Tensors are [tokens, heads, head size], and keys and values may
have fewer heads than queries. The output has the shape of the queries.
"""

import functools
import importlib.util
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

QUERIES_PER_MASK = 512


class Ragged(NamedTuple):
    """The boundaries of the sequences that are packed into one call."""

    queries: Tensor
    """[sequences + 1], int32: where each sequence's queries begin, and where the last one's end (`cu_seqlens_q`)."""
    keys: Tensor
    """The same for the keys (`cu_seqlens_k`)."""
    most_queries: int
    most_keys: int
    window: int | None
    """How many keys a query sees at most, its own among them."""


Varlen = Callable[[Tensor, Tensor, Tensor, Ragged, float], Tensor]


def with_flash_attn(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    """Attends with the flash-attn package's FlashAttention-2."""
    from flash_attn import flash_attn_varlen_func

    window = (ragged.window - 1, 0) if ragged.window else (-1, -1)
    out: Tensor = flash_attn_varlen_func(q, k, v, *ragged[:4], softmax_scale=scale, causal=True, window_size=window)
    return out


def with_torch_flash(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    """Attends with the copy of FlashAttention-2 inside torch."""
    left, right = (ragged.window - 1, 0) if ragged.window else (None, None)
    # This op is private. The public `torch.nn.attention.varlen.varlen_attn` wraps it, but no one call of that serves
    # both torch 2.11 and 2.13: grouped-query attention needs `enable_gqa` in the newer, and the older lacks it.
    out: Tensor = torch.ops.aten._flash_attention_forward.default(
        q, k, v, *ragged[:4], 0.0, True, False, scale=scale, window_size_left=left, window_size_right=right
    )[0]
    return out


def with_masks(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    """Attends with explicit masks, a few queries at a time. It works on any device and in any precision."""
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    outs = []
    for (q0, q1), (k0, k1) in zip(pairwise(ragged.queries.tolist()), pairwise(ragged.keys.tolist()), strict=True):
        window = ragged.window or k1 - k0
        for start in range(q0, q1, QUERIES_PER_MASK):
            stop = min(q1, start + QUERIES_PER_MASK)
            diagonal = start + k1 - q1  # The first query's own key.
            keys = slice(max(k0, diagonal - window + 1), stop + k1 - q1)
            visible = q.new_ones(stop - start, keys.stop - keys.start, dtype=torch.bool)
            visible.tril_(diagonal - keys.start).triu_(diagonal - keys.start - window + 1)
            tile = (q[:, :, start:stop], k[:, :, keys], v[:, :, keys])
            outs.append(scaled_dot_product_attention(*tile, visible, scale=scale, enable_gqa=True))
    return torch.cat(outs, dim=2)[0].transpose(0, 1)


@functools.cache
def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int) -> Varlen:
    """Returns FlashAttention-2 where the device, dtype and head size allow it, and otherwise `with_masks`."""
    flash = device.type == "cuda" and dtype == torch.bfloat16 and head_size % 8 == 0 and head_size <= 256
    if not flash or torch.cuda.get_device_capability(device) < (8, 0):
        return with_masks
    # Other packages, such as FlashAttention-4, fill the name `flash_attn` without these kernels.
    return with_flash_attn if importlib.util.find_spec("flash_attn_2_cuda") else with_torch_flash


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    """Attends with the kernel that `kernel_for` chooses."""
    return kernel_for(q.device, q.dtype, q.shape[-1])(q, k, v, ragged, scale)

"""Causal attention of many sequences in one call. Each sequence's last query stands at its last key.

Tensors are [tokens, heads, head size], and keys and values may have fewer heads than queries.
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
    queries: Tensor
    keys: Tensor
    """Where each sequence begins, and where the last one ends, in int32."""
    most_queries: int
    most_keys: int
    window: int | None
    """How many keys a query sees at most, its own among them."""


Varlen = Callable[[Tensor, Tensor, Tensor, Ragged, float], Tensor]


def with_flash_attn(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    window = (ragged.window - 1, 0) if ragged.window else (-1, -1)
    out: Tensor = flash_attn_varlen_func(q, k, v, *ragged[:4], softmax_scale=scale, causal=True, window_size=window)
    return out


def with_torch_flash(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    """The copy of FlashAttention-2 inside torch, which `torch.nn.attention.varlen` calls too."""
    left, right = (ragged.window - 1, 0) if ragged.window else (None, None)
    out: Tensor = torch.ops.aten._flash_attention_forward.default(
        q, k, v, *ragged[:4], 0.0, True, False, scale=scale, window_size_left=left, window_size_right=right
    )[0]
    return out


def with_masks(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    """A few queries at a time, on any device and in any precision."""
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    outs = []
    for (q0, q1), (k0, k1) in zip(pairwise(ragged.queries.tolist()), pairwise(ragged.keys.tolist()), strict=True):
        window = ragged.window or k1 - k0
        for start in range(q0, q1, QUERIES_PER_MASK):
            stop = min(q1, start + QUERIES_PER_MASK)
            own = start + k1 - q1  # The first query's own key.
            keys = slice(max(k0, own - window + 1), stop + k1 - q1)
            visible = q.new_ones(stop - start, keys.stop - keys.start, dtype=torch.bool)
            visible.tril_(own - keys.start).triu_(own - keys.start - window + 1)
            tile = (q[:, :, start:stop], k[:, :, keys], v[:, :, keys])
            outs.append(scaled_dot_product_attention(*tile, visible, scale=scale, enable_gqa=True))
    return torch.cat(outs, dim=2)[0].transpose(0, 1)


@functools.cache
def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int) -> Varlen:
    flash = device.type == "cuda" and dtype == torch.bfloat16 and head_size % 8 == 0 and head_size <= 256
    if not flash or torch.cuda.get_device_capability(device) < (8, 0):
        return with_masks
    # Other packages, such as FlashAttention-4, fill the name `flash_attn` without these kernels.
    return with_flash_attn if importlib.util.find_spec("flash_attn_2_cuda") else with_torch_flash


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scale: float) -> Tensor:
    return kernel_for(q.device, q.dtype, q.shape[-1])(q, k, v, ragged, scale)

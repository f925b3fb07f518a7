"""Computes the causal attention of many sequences in one call, with the best kernel that the device has.

Each sequence's last query is aligned with its last key. Tensors are [tokens, heads, head size], and keys and values may
have fewer heads than queries. The output has the shape of the queries, and its log-sum-exp is [heads, queries].
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from counterturn.learner.tree.masked import masked_backward, masked_forward

QUERIES_PER_MASK = 512
FLASH_ATTN_SERIES = ("2.7", "2.8")
"""The releases of flash-attn whose source the calls below were checked against."""


class Ragged(NamedTuple):
    """The boundaries of the sequences that are packed into one call."""

    queries: Tensor
    """[sequences + 1], int32: where each sequence's queries begin, and where the last one's end (`cu_seqlens_q`)."""
    keys: Tensor
    """The same for the keys (`cu_seqlens_k`)."""
    most_queries: int
    most_keys: int
    lengths: list[tuple[int, int]]
    """Each sequence's numbers of queries and keys, which can be read without waiting for the device."""

    @staticmethod
    def of(queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Ragged":
        """Returns the boundaries of sequences with these numbers of queries and keys."""
        starts = [
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device) for counts in (queries, keys)
        ]
        return Ragged(starts[0], starts[1], max(queries), max(keys), list(zip(queries, keys, strict=True)))


class Scoring(NamedTuple):
    """The part of `AttentionSettings` that a kernel applies itself. Sinks are added to its result."""

    scale: float
    window: int | None = None
    softcap: float | None = None


Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(NamedTuple):
    """The two passes of one implementation. They are called apart, outside autograd."""

    name: str
    forward: Callable[[Tensor, Tensor, Tensor, Ragged, Scoring], tuple[Tensor, Tensor]]
    """Takes queries, keys and values, and returns the output and its float32 log-sum-exp."""
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Ragged, Scoring], Gradients]
    """Takes the output's gradient, the three inputs and the two results, and returns the inputs' gradients."""


def _window_arguments(scoring: Scoring) -> dict[str, int]:
    """Returns the window as both flash kernels take it: without the query's own key, and with -1 for no limit."""
    left, right = (scoring.window - 1, 0) if scoring.window else (-1, -1)
    return {"window_size_left": left, "window_size_right": right}


def _flash_attn_arguments(ragged: Ragged, scoring: Scoring) -> dict[str, object]:
    return {
        "cu_seqlens_q": ragged.queries,
        "cu_seqlens_k": ragged.keys,
        "max_seqlen_q": ragged.most_queries,
        "max_seqlen_k": ragged.most_keys,
        "dropout_p": 0.0,
        "softmax_scale": scoring.scale,
        "causal": True,
        "softcap": float(scoring.softcap or 0),
        "alibi_slopes": None,
        **_window_arguments(scoring),
    }


def _flash_attn_forward(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scoring: Scoring) -> tuple[Tensor, Tensor]:
    # Both passes are private. The public `flash_attn_varlen_func` ignores the gradient of its log-sum-exp, which sinks
    # need, and would keep every copy of the keys until the backward pass.
    from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

    out, lse, *_ = _flash_attn_varlen_forward(q, k, v, **_flash_attn_arguments(ragged, scoring))
    return out, lse


def _flash_attn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, ragged: Ragged, scoring: Scoring
) -> Gradients:
    from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

    dq, dk, dv = (torch.empty_like(tensor) for tensor in (q, k, v))
    arguments = _flash_attn_arguments(ragged, scoring)
    _flash_attn_varlen_backward(grad, q, k, v, out, lse, dq, dk, dv, deterministic=False, **arguments)
    return dq, dk, dv


def _torch_forward(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scoring: Scoring) -> tuple[Tensor, Tensor]:
    if scoring.softcap:
        raise ValueError("torch's FlashAttention has no soft cap.")
    # Both passes are private. The public `torch.nn.attention.varlen.varlen_attn` wraps them, but ignores the gradient
    # of its log-sum-exp, which sinks need. It also takes grouped heads differently in torch 2.11 and 2.13.
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        q, k, v, *ragged[:4], 0.0, True, False, scale=scoring.scale, **_window_arguments(scoring)
    )
    return out, lse


def _torch_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, ragged: Ragged, scoring: Scoring
) -> Gradients:
    seeds = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)  # Only dropout uses them.
    gradients: Gradients = torch.ops.aten._flash_attention_backward.default(
        grad, q, k, v, out, lse, *ragged[:4], 0.0, True, *seeds, scale=scoring.scale, **_window_arguments(scoring)
    )
    return gradients


def _tiles(like: Tensor, ragged: Ragged, window: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields a few queries at a time, the keys that they see, and their additive mask [queries, keys]."""
    q1 = k1 = 0
    for query_count, key_count in ragged.lengths:
        q0, q1, k0, k1 = q1, q1 + query_count, k1, k1 + key_count
        reach = window or key_count
        for start in range(q0, q1, QUERIES_PER_MASK):
            stop = min(q1, start + QUERIES_PER_MASK)
            diagonal = start + k1 - q1  # The first query's own key.
            keys = slice(max(k0, diagonal - reach + 1), stop + k1 - q1)
            visible = like.new_ones(stop - start, keys.stop - keys.start, dtype=torch.bool)
            visible.tril_(diagonal - keys.start).triu_(diagonal - keys.start - reach + 1)
            yield slice(start, stop), keys, like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)


def _masks_forward(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, scoring: Scoring) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    for queries, keys, mask in _tiles(q, ragged, scoring.window):
        tile = (q[queries], k[keys], v[keys])
        out[queries], lse[:, queries] = masked_forward(*tile, mask, scoring.scale, scoring.softcap)
    return out, lse


def _masks_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, ragged: Ragged, scoring: Scoring
) -> Gradients:
    dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (q, k, v))
    for queries, keys, mask in _tiles(q, ragged, scoring.window):
        tile = (grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries])
        shares = masked_backward(*tile, mask, scoring.scale, scoring.softcap)
        for total, share in zip((dq[queries], dk[keys], dv[keys]), shares, strict=True):
            total.add_(share)
    return dq.to(q.dtype), dk, dv


FLASH_ATTN = Kernel("flash-attn", _flash_attn_forward, _flash_attn_backward)
"""The flash-attn package's FlashAttention-2."""
TORCH_FLASH = Kernel("torch's FlashAttention", _torch_forward, _torch_backward)
"""The copy of FlashAttention-2 inside torch, which is built without soft caps."""
MASKS = Kernel("explicit masks", _masks_forward, _masks_backward)
"""Attention with explicit masks, a few queries at a time. It works on any device and in any precision."""


@functools.cache
def runs_flash(device: torch.device) -> bool:
    """Says whether FlashAttention-2 runs on the device, which needs Ampere or a later NVIDIA GPU."""
    # On AMD's GPUs, torch 2.11 lays the log-sum-exp out differently.
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def flash_attn_obstacle() -> str | None:
    """Returns why the flash-attn package is not used, or None if it is. It warns once if that is installed in vain."""
    # Other packages, such as FlashAttention-4, fill the name `flash_attn` without these kernels.
    if not importlib.util.find_spec("flash_attn_2_cuda"):
        return "flash-attn 2 is not installed"
    try:
        version = getattr(importlib.import_module("flash_attn"), "__version__", "of an unknown version")
        importlib.import_module("flash_attn.flash_attn_interface")
    except ImportError as error:  # Usually it was built for another torch.
        obstacle = f"flash-attn does not load ({error})"
    else:
        if ".".join(version.split(".")[:2]) in FLASH_ATTN_SERIES:
            return None
        obstacle = f"flash-attn {version} is installed, and {' or '.join(FLASH_ATTN_SERIES)} is needed"
    warnings.warn(f"The learner attends with torch's kernels, because {obstacle}.", stacklevel=1)
    return obstacle


def kernels_for(device: torch.device, dtype: torch.dtype, head_size: int, softcap: bool = False) -> list[Kernel]:
    """Returns the kernels that can compute such attention on the device, the fastest first."""
    if not (dtype == torch.bfloat16 and head_size % 8 == 0 and head_size <= 256 and runs_flash(device)):
        return [MASKS]
    return [*([] if flash_attn_obstacle() else [FLASH_ATTN]), *([] if softcap else [TORCH_FLASH]), MASKS]


def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int, softcap: bool = False) -> Kernel:
    """Returns the kernel that the learner uses for such attention."""
    return kernels_for(device, dtype, head_size, softcap)[0]

"""Stand-ins for both FlashAttention-2 kernels that run on a CPU, and refuse what the real ones refuse or get wrong.

The conditions are those of `mha_varlen_fwd` and `mha_varlen_bwd` in flash-attn 2.8 and in torch's copy of it. Some the
real kernels check, and others they only assume, such as true maximum lengths and a contiguous log-sum-exp. Like them,
the stand-ins round the weights to the inputs' dtype, and the backward pass trusts the output and log-sum-exp it gets.
"""

import functools
import sys
from collections import Counter
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import pytest
import torch

from counterturn.learner.tree import kernels, passes

_CALLS = Counter()


class KernelMisuse(AssertionError):
    """The real kernel would have raised, read out of bounds, or returned something wrong."""


def _need(condition, what):
    if not condition:
        raise KernelMisuse(f"FlashAttention needs {what}")


class _Arguments(NamedTuple):
    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int
    most_keys: int
    dropout: float
    causal: bool
    scale: float | None
    left: int | None
    right: int | None
    softcap: float = 0.0


def _check(q, k, v, call, *like_q):
    tensors = (q, k, v, *like_q)
    _need(q.dtype in (torch.float16, torch.bfloat16), "float16 or bfloat16")
    _need(all(tensor.dtype == q.dtype for tensor in tensors), "one dtype")
    _need(all(tensor.dim() == 3 for tensor in tensors), "tensors of three dimensions")
    _need(all(tensor.stride(2) == 1 for tensor in tensors), "a last stride of 1")
    _need(q.shape[2] % 8 == 0, "a head size that is a multiple of 8")
    _need(q.shape[2] <= 256, "a head size of at most 256")
    _need(k.shape == v.shape and k.shape[2] == q.shape[2], "one head size, and as many values as keys")
    _need(all(tensor.shape == q.shape for tensor in like_q), "outputs in the shape of the queries")
    _need(q.shape[1] % k.shape[1] == 0, "key heads that divide the query heads")
    for tensor in tensors:
        steps = [stride for stride, size in zip(tensor.stride()[:2], tensor.shape, strict=False) if size > 1]
        _need(all(step % 8 == 0 for step in (tensor.storage_offset(), *steps)), "heads aligned to 16 bytes")
    _need(call.query_starts.shape == call.key_starts.shape, "as many sequences of keys as of queries")
    for starts, most, total in ((call.query_starts, call.most_queries, q), (call.key_starts, call.most_keys, k)):
        _need(starts.dtype == torch.int32, "int32 offsets")
        _need(starts.dim() == 1 and starts.is_contiguous(), "contiguous offsets")
        _need(len(starts) > 1, "at least one sequence")
        _need(starts[0] == 0 and starts[-1] == len(total), "offsets from 0 to the number of tokens")
        _need(starts.diff().min() >= 0, "offsets in order")
        _need(type(most) is int and most == starts.diff().max(), "the true maximum lengths")
    # A query that sees no key gets an infinite log-sum-exp.
    _need((call.query_starts.diff() <= call.key_starts.diff()).all(), "a key for each query")
    _need(call.dropout == 0, "no dropout in these stand-ins")


def _sequences(q, k, call):
    """Yields each sequence's queries and keys, its masked scores [heads, queries, keys], and their slope."""
    k = _for_each_query_head(k, q)
    scale = q.shape[2] ** -0.5 if call.scale is None else call.scale
    left, right = (-1 if side is None else side for side in (call.left, 0 if call.causal else call.right))
    ranges = (pairwise(starts.tolist()) for starts in (call.query_starts, call.key_starts))
    for (q0, q1), (k0, k1) in zip(*ranges, strict=True):
        scores, slope = torch.einsum("qhd,khd->hqk", q[q0:q1].float(), k[k0:k1]) * scale, scale
        if call.softcap > 0:
            slope = scale / (scores / call.softcap).cosh() ** 2
            scores = (scores / call.softcap).tanh() * call.softcap
        behind = torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)  # The last query meets the last key.
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        yield slice(q0, q1), slice(k0, k1), scores.masked_fill(hidden, -torch.inf), slope


def _for_each_query_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1)


@torch.no_grad()
def _forward(q, k, v, call):
    _check(q, k, v, call)
    out, lse, values = torch.empty_like(q), torch.empty(q.shape[1], len(q)), _for_each_query_head(v, q)
    for queries, keys, scores, _ in _sequences(q, k, call):
        lse[:, queries] = scores.logsumexp(-1)
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(q.dtype).float(), values[keys])
    return out, lse


@torch.no_grad()
def _backward(grad, q, k, v, out, lse, call):
    _check(q, k, v, call, grad, out)
    _need(lse.dtype == torch.float32, "a float32 log-sum-exp")
    _need(lse.shape == (q.shape[1], len(q)) and lse.is_contiguous(), "a contiguous log-sum-exp [heads, queries]")
    wide_k, wide_v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    dq, dk, dv = torch.empty_like(q), q.new_empty(wide_k.shape), q.new_empty(wide_v.shape)
    for queries, keys, scores, slope in _sequences(q, k, call):
        dout = grad[queries].float()
        weights = (scores - lse[:, queries, None]).exp()
        dweights = torch.einsum("qhd,khd->hqk", dout, wide_v[keys]) - (dout * out[queries]).sum(-1).T[..., None]
        dscores = (weights * dweights * slope).to(q.dtype).float()
        dq[queries] = torch.einsum("hqk,khd->qhd", dscores, wide_k[keys])
        dk[keys] = torch.einsum("hqk,qhd->khd", dscores, q[queries].float())
        dv[keys] = torch.einsum("hqk,qhd->khd", weights.to(q.dtype).float(), dout)
    return dq, *(wide.unflatten(1, (k.shape[1], -1)).sum(2) for wide in (dk, dv))


# torch's dispatcher holds the callers of these two to the operators' real schemas.
def _torch_forward(q, k, v, *others, scale=None, window_size_left=None, window_size_right=None):
    _CALLS["torch forward"] += 1
    *arguments, debug_mask = others
    _need(not debug_mask, "dropout for a debug mask")
    out, lse = _forward(q, k, v, _Arguments(*arguments, scale, window_size_left, window_size_right))
    return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def _torch_backward(grad, q, k, v, out, lse, *others, scale=None, window_size_left=None, window_size_right=None):
    _CALLS["torch backward"] += 1
    *arguments, rng_state, _ = others
    _need(rng_state.dtype == torch.uint64 and rng_state.shape == (2,), "a random state of two uint64")
    call = _Arguments(*arguments, scale, window_size_left, window_size_right)
    return _backward(grad.contiguous(), q, k, v, out.contiguous(), lse, call)


@functools.cache
def _register_with_torch():
    """These operators have no CPU kernels to replace. The cache keeps the library, and so the registration, alive."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _torch_forward, "CPU")
    library.impl("_flash_attention_backward", _torch_backward, "CPU")
    return library


# These two have the parameters that flash-attn 2.7.0 to 2.8.3 have in common, less optional ones that are not imitated.
def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
):  # fmt: skip
    _CALLS["flash-attn forward"] += 1
    lengths, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    call = _Arguments(*lengths, dropout_p, causal, softmax_scale, *window, softcap)
    _check_package(call, alibi_slopes)
    return *_forward(q, k, v, call), q.new_empty(0), torch.empty(2, dtype=torch.int64)


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    _CALLS["flash-attn backward"] += 1
    lengths, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    call = _Arguments(*lengths, dropout_p, causal, softmax_scale, *window, softcap)
    _check_package(call, alibi_slopes)
    for place, gradient in zip((dq, dk, dv), _backward(dout, q, k, v, out, softmax_lse, call), strict=True):
        _need((place.dtype, place.shape, place.stride(2)) == (q.dtype, gradient.shape, 1), "gradients like the inputs")
        place.copy_(gradient)
    return torch.empty(q.shape[1], len(q) + 128 * (len(cu_seqlens_q) - 1))


def _check_package(call, alibi_slopes):
    _need(None not in (call.scale, call.left, call.right, call.softcap), "numbers for its scale, window and soft cap")
    _need(alibi_slopes is None, "no ALiBi in these stand-ins")


def _package():
    modules = {
        name: ModuleType(name) for name in ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn_2_cuda")
    }
    for name, module in modules.items():
        module.__spec__ = ModuleSpec(name, None)
    modules["flash_attn"].__version__ = "2.8.3"
    for function in (_flash_attn_varlen_forward, _flash_attn_varlen_backward):
        setattr(modules["flash_attn.flash_attn_interface"], function.__name__, function)
    return modules


@contextmanager
def as_on_gpu(flash_attn=False):
    """Makes a CPU attend as an H100 does, with or without the flash-attn package, and yields a count of kernel calls.

    As there, only bfloat16 takes a flash kernel. Fake tensors work without `flash_attn`: they get torch's meta kernels,
    which neither check nor count.
    """
    _register_with_torch()
    _CALLS.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "uses_blocks", lambda _: False)
        patch.setattr(kernels, "runs_flash", lambda _: True)
        patch.setattr(kernels, "flash_attn_obstacle", functools.cache(kernels.flash_attn_obstacle.__wrapped__))
        for name, module in (_package() if flash_attn else {"flash_attn_2_cuda": None}).items():
            patch.setitem(sys.modules, name, module)
        yield _CALLS

"""Computes tree attention as variable-length attention: each chain of nodes against a copy of its ancestors' KV.

A chain is a run of nodes in which each is the parent of the next. This is how a GPU attends, and how any device does
with a sliding window or a soft cap. All the copies together would be quadratic in the number of turns, so they are made
a few chains at a time, and made again for the backward pass.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.tree import kernels
from counterturn.learner.tree.cache import KeysValues
from counterturn.learner.tree.kept_attention import unless_kept
from counterturn.learner.tree.kernels import Kernel, Ragged, Scoring
from counterturn.learner.tree.layout import AttentionSettings
from counterturn.learner.tree.prefix_tree import Tree
from counterturn.learner.tree.sinks import add_sinks, sink_gradient
from counterturn.learner.vision.image_tokens import Ints

COPIES_PER_NODE = 4
"""A kernel call of several chains copies at most this many keys for each node.

The forward pass counts the tree's nodes, since a few short chains would not fill a GPU. The backward pass also holds
a gradient of every copy for each query head, so it counts only the queries, or half of the tree if that is more.
"""


class _Call(NamedTuple):
    """One kernel call: its range of the queries, the indices of the keys to copy, and where its chains lie in both."""

    queries: slice
    copied: Tensor
    ragged: Ragged


class VarlenAttention:
    """The kernel calls that compute one pass's attention. They are planned once, and shared by the layers."""

    def __init__(self, tree: Tree, nodes: Ints, rows: Ints, window: int | None, device: torch.device) -> None:
        """Plans the calls for the queries `nodes`. `rows` gives each node's index among the keys."""
        self._window = window

        def planned(counted: int) -> list[_Call]:
            calls, start = [], 0
            for call in _calls(tree, nodes, window, COPIES_PER_NODE * counted):
                queries, keys = [length for length, _ in call], [len(path) for _, path in call]
                copied = torch.from_numpy(rows[np.concatenate([path for _, path in call])]).to(device)
                calls.append(_Call(slice(start, start + sum(queries)), copied, Ragged.of(queries, keys, device)))
                start += sum(queries)
            return calls

        forward = planned(len(tree.tokens))
        differ = torch.is_grad_enabled() and len(nodes) < len(tree.tokens)
        self._calls = forward, planned(max(len(nodes), len(tree.tokens) // 2)) if differ else forward

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        settings: AttentionSettings,
        kernel: Kernel | None = None,
        earlier: Sequence[KeysValues] = (),
        kept: KeysValues | None = None,
    ) -> Tensor:
        """Returns the attention's output, in the shape of `q`. All tensors are [1, heads, tokens, head size].

        It uses the window that it was planned for, and the device's best kernel unless it is given one. The keys of
        `earlier` passes are numbered before `k`, and their gradients are added to their caches. If later passes
        continue from this one, `kept` is its own cache, which holds theirs.
        """
        kernel = kernel or kernels.kernel_for(q.device, q.dtype, q.shape[3], bool(settings.softcap))
        q, k, v = map(_by_token, (q, k, v))
        scoring = Scoring(settings.scale, self._window, settings.softcap)
        out: Tensor = _Attention.apply(q, k, v, settings.sinks, self._calls, kernel, scoring, earlier, kept)  # type: ignore[no-untyped-call]
        return out.transpose(0, 1)[None]


class _Attention(torch.autograd.Function):
    """All the calls of one layer, as one step of autograd. Tensors are [tokens, heads, head size]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        calls: tuple[list[_Call], list[_Call]],
        kernel: Kernel,
        scoring: Scoring,
        earlier: Sequence[KeysValues],
        kept: KeysValues | None,
    ) -> Tensor:
        forward_calls, ctx.calls = calls

        def compute() -> tuple[Tensor, Tensor]:
            keys, values = _after(earlier, k, v)
            results = [
                kernel.forward(q[queries], keys.index_select(0, rows), values.index_select(0, rows), ragged, scoring)
                for queries, rows, ragged in forward_calls
            ]
            out, lse = _joined([out for out, _ in results], 0), _joined([lse for _, lse in results], 1)
            return out, lse if sinks is None else add_sinks(sinks, out.transpose(0, 1), lse)

        out, lse = unless_kept(compute)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.kernel, ctx.scoring, ctx.earlier, ctx.kept = kernel, scoring, earlier, kept
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        k, v = _after(ctx.earlier, k, v)
        grad = grad.contiguous()
        # A prompt's keys get a share from every chain. Summed in bfloat16, the later shares would be rounded away.
        dk, dv = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v))

        def add_shares(queries: slice, copied: Tensor, ragged: Ragged) -> Tensor:
            inputs = (q[queries], k.index_select(0, copied), v.index_select(0, copied))
            results = (out[queries], lse[:, queries].contiguous())
            dq, *shares = ctx.kernel.backward(grad[queries], *inputs, *results, ragged, ctx.scoring)
            for total, share in zip((dk, dv), shares, strict=True):
                total.index_add_(0, copied, share.float())
            return cast(Tensor, dq)

        dq = _joined([add_shares(*call) for call in ctx.calls], 0)
        for cache in ctx.earlier:
            count = cache.k.shape[2]
            for total, share in zip(cache.gradients(), (dk, dv), strict=True):
                _by_token(total).add_(share[:count])
            dk, dv = dk[count:], dv[count:]
        if ctx.kept:
            for total, share in zip((dk, dv), ctx.kept.gradients(), strict=True):
                total.add_(_by_token(share))
        dsinks = None
        if ctx.needs_input_grad[3]:
            dsinks = sink_gradient(sinks, grad.transpose(0, 1), out.transpose(0, 1), lse)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None, None, None, None


def _by_token(tensor: Tensor) -> Tensor:
    """Maps [1, heads, tokens, head size] to [tokens, heads, head size]."""
    return tensor.squeeze(0).transpose(0, 1)


def _after(earlier: Sequence[KeysValues], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and values of the earlier passes, followed by these."""
    keys, values = [_by_token(cache.k) for cache in earlier], [_by_token(cache.v) for cache in earlier]
    return _joined([*keys, k], 0), _joined([*values, v], 0)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _calls(tree: Tree, nodes: Ints, window: int | None, most_copies: int) -> Iterator[list[tuple[int, Ints]]]:
    """Yields the chains of each kernel call, as their lengths and the nodes that they see, themselves last."""
    call: list[tuple[int, Ints]] = []
    copies = 0
    for chain in np.split(nodes, np.flatnonzero(tree.parents[nodes[1:]] != nodes[:-1]) + 1):
        path = tree.path_to(chain[-1])
        path = path[-(len(chain) + window - 1) :] if window else path
        if call and copies + len(path) > most_copies:
            yield call
            call, copies = [], 0
        call.append((len(chain), path))
        copies += len(path)
    yield call

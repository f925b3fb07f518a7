"""Computes tree attention as variable-length attention: each chain of nodes against a copy of its ancestors' KV.

A chain is a run of nodes in which each is the parent of the next. This is how a GPU attends, and how any device does
with a sliding window. All the copies together would be quadratic in the number of turns, so they are made a few chains
at a time, and made again for the backward pass.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from counterturn.learner.tree.kernels import Ragged, varlen_attention
from counterturn.learner.tree.prefix_tree import Tree
from counterturn.learner.vision.image_tokens import Ints

COPIES_PER_NODE = 4
"""One kernel call copies at most this many keys for each node of the tree."""


class VarlenAttention:
    """The kernel calls that compute one pass's attention. They are planned once, and shared by the layers."""

    def __init__(self, tree: Tree, nodes: Ints, rows: Ints, window: int | None, device: torch.device) -> None:
        """Plans the calls for the queries `nodes`. `rows` gives each node's index among the keys."""

        def offsets(lengths: list[int]) -> Tensor:
            return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)

        self._calls: list[tuple[Tensor, Ragged]] = []
        self._sizes: list[int] = []
        for call in _calls(tree, nodes, window):
            queries, keys = [length for length, _ in call], [len(path) for _, path in call]
            copied = torch.from_numpy(rows[np.concatenate([path for _, path in call])]).to(device)
            self._calls.append((copied, Ragged(offsets(queries), offsets(keys), max(queries), max(keys), window)))
            self._sizes.append(sum(queries))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Returns the attention's output, in the shape of `q`. All tensors are [1, heads, tokens, head size]."""
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))

        def call(q: Tensor, k: Tensor, v: Tensor, copied: Tensor, ragged: Ragged) -> Tensor:
            return varlen_attention(q, k.index_select(0, copied), v.index_select(0, copied), ragged, scale)

        if len(self._calls) == 1:
            return call(q, k, v, *self._calls[0]).transpose(0, 1)[None]
        outs = [
            checkpoint(call, queries, k, v, *indices, use_reentrant=False, preserve_rng_state=False)
            for queries, indices in zip(q.split_with_sizes(self._sizes), self._calls, strict=True)
        ]
        return torch.cat(outs).transpose(0, 1)[None]


def _calls(tree: Tree, nodes: Ints, window: int | None) -> Iterator[list[tuple[int, Ints]]]:
    """Yields the chains of each kernel call, as their lengths and the nodes that they see, themselves last."""
    call: list[tuple[int, Ints]] = []
    copies = 0
    for chain in np.split(nodes, np.flatnonzero(tree.parents[nodes[1:]] != nodes[:-1]) + 1):
        path = tree.path_to(chain[-1])
        path = path[-(len(chain) + window - 1) :] if window else path
        if call and copies + len(path) > COPIES_PER_NODE * len(tree.tokens):
            yield call
            call, copies = [], 0
        call.append((len(chain), path))
        copies += len(path)
    yield call

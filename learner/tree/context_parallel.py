"""Splits one pass over several ranks, as DeepSpeed-Ulysses does: by tokens outside attention, and by heads inside it.

The first rank of each context-parallel group is its leader. Only the leader has episodes, assigns credit and computes
the loss. The other ranks step like any rank without work, and get each of the leader's passes in place of their own.
"""

import math
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from counterturn.envs.core.errors import RunError
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.layout import AttentionSettings, Layout, Recurrence
from counterturn.learner.tree.passes import FILLER, Pass, ProbePass, TrainPass
from counterturn.learner.tree.walk_pass import WalkPass


class _AllToAll(torch.autograd.Function):
    """Sends slice i of a tensor [ranks, ...] to rank i, and returns what each rank sent. Gradients go back alike."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.forward(ctx, grad, ctx.group), None


class ContextGroup:
    """The `size` consecutive ranks that compute each pass together. Every rank of the learner must build one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.rank = dist.get_rank() % size
        # A rank waits here while its leader assigns credit. The driver's deadline is what ends a step that hangs.
        self._group, _ = dist.new_subgroups(size, timeout=timedelta(days=1))
        self._probes: ProbePass | None = None
        self._path: list[PassCache] = []
        """This rank's caches of the open passes of its leader's walk."""

    def leaders_pass(self, layout: Pass, others: Tensor | None) -> tuple[Pass, Tensor | None]:
        """Returns the leader's arguments on every rank. A probe pass must directly follow its training pass."""
        if self.rank and any(sequence is not FILLER for sequence in layout.sequences):
            raise RunError("Only the first rank of a context-parallel group may be given sequences to score.")
        # A probe pass continues from each rank's own KV cache, so it travels ahead, inside its training pass.
        message = [None if isinstance(layout, ProbePass) else layout, None if others is None else others.cpu()]
        dist.broadcast_object_list(message, group=self._group, group_src=0)
        if not self.rank:
            return layout, others
        shared: Any = message[0] or self._probes
        self._probes = shared.take_probes() if isinstance(shared, TrainPass) else None
        if isinstance(shared, WalkPass):
            shared.continue_from(self._path)
        return shared, message[1] if isinstance(message[1], Tensor) else None

    def part(self, values: NDArray[Any], padding: int = 0) -> NDArray[Any]:
        """Returns this rank's slice of `values` [count, ...]. All ranks' slices are padded to one length above 0."""
        length = max(1, math.ceil(len(values) / self.size))
        part = values[self.rank * length : (self.rank + 1) * length]
        return np.concatenate([part, np.full((length - len(part), *part.shape[1:]), padding, part.dtype)])

    def exchange(self, tensor: Tensor) -> Tensor:
        """Sends slice i of `tensor` [ranks, ...] to rank i, and returns what each rank sent, with gradient."""
        received: Tensor = _AllToAll.apply(tensor, self._group)  # type: ignore[no-untyped-call]
        return received

    def gather(self, part: Tensor) -> Tensor:
        """Joins the ranks' parts [length, ...] into [ranks × length, ...]. Their gradients are summed over ranks."""
        return self.exchange(part.expand(self.size, *part.shape)).flatten(0, 1)


class PassSlice(Layout):
    """One rank's share of a pass: a slice of its nodes to compute, and a slice of its tokens to score.

    It has the attributes of a `Pass` that a forward pass reads. `order` finds each scored token of the whole pass among
    the ranks' gathered scores. With `each_token`, tokens that share a node and a target are scored apart.
    """

    def __init__(self, whole: Pass, group: ContextGroup, each_token: bool) -> None:
        self._whole = whole
        self._group = group
        self.tokens = group.part(whole.tokens)
        self.rotary = group.part(whole.rotary)
        self.routes = None if whole.routes is None else group.part(whole.routes, padding=-1)
        self.image_inputs = whole.image_inputs
        read = np.flatnonzero(group.part(np.isin(np.arange(len(whole.tokens)), whole.read)))
        self.read = read if len(read) else np.zeros(1, np.int64)  # Not every MLP runs on no tokens.

        pairs = whole.inverse if each_token else np.arange(len(whole.rows))
        self.order = np.arange(len(pairs)) if each_token else whole.inverse
        self.rows = group.part(whole.rows[pairs])
        self.targets = group.part(whole.targets[pairs])
        self.masks = [whole.masks[pair] for pair in group.part(pairs)] if whole.masks else []
        self.inverse = np.arange(len(self.rows))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        ranks = self._group.size
        if q.shape[1] % ranks:
            raise RunError(f"learner.context_parallel={ranks} does not divide layer {layer}'s {q.shape[1]} heads.")
        copies = ranks // math.gcd(ranks, k.shape[1])  # Each rank needs the keys and values of its query heads.
        if copies > 1:
            k, v = (tensor.repeat_interleave(copies, 1) for tensor in (k, v))
        if settings.sinks is not None:
            settings = settings._replace(sinks=settings.sinks.chunk(ranks)[self._group.rank])
        q, k, v = (self._split_by_heads(tensor) for tensor in (q, k, v))
        return self._split_by_tokens(self._whole.attend(layer, q, k, v, settings))

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """Runs the whole recurrence on every rank, since each token needs the state after the one before."""
        outputs = self._whole.recur(layer, self._of_all_nodes(inputs[0])[None], recurrence)
        return self._in_slices(outputs[0])[self._group.rank][None]

    def with_earlier(self, hidden: Tensor) -> Tensor:
        """Takes the slice's final hidden states [tokens, width], and returns all those that `rows` may index."""
        return self._whole.with_earlier(self._of_all_nodes(hidden))

    def _of_all_nodes(self, part: Tensor) -> Tensor:
        return self._group.gather(part)[: len(self._whole.tokens)]

    def _in_slices(self, whole: Tensor) -> Tensor:
        """Maps [nodes, ...] to [ranks, tokens of a slice, ...]."""
        missing = self._group.size * len(self.tokens) - len(whole)
        padded = pad(whole, (0, 0) * (whole.dim() - 1) + (0, missing))
        return padded.reshape(self._group.size, -1, *whole.shape[1:])

    def _split_by_heads(self, tensor: Tensor) -> Tensor:
        """Maps [1, heads, tokens of a slice, head size] to [1, heads / ranks, nodes, head size]."""
        received = self._group.exchange(tensor[0].unflatten(0, (self._group.size, -1)).transpose(1, 2))
        return received.flatten(0, 1)[: len(self._whole.tokens)].transpose(0, 1)[None]

    def _split_by_tokens(self, tensor: Tensor) -> Tensor:
        """Undoes `_split_by_heads`."""
        received = self._group.exchange(self._in_slices(tensor[0].transpose(0, 1)))
        return received.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]

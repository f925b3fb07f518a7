"""Counts the work of operators, and turns it into the least time that an H100 would take."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

PEAK = 989e12
"""An H100 SXM's dense bfloat16 FLOP/s."""
PRODUCT_RATE, ATTENTION_RATE, BANDWIDTH = 650e12, 300e12, 2.5e12
"""What it sustains: FLOP/s in matrix products and in FlashAttention-2, and bytes a second in all else."""

aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.addmm_.default, aten.baddbmm.default}
PRODUCTS |= {aten.mm.out, aten.bmm.out, aten.addmm.out}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
FILLS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
FILLS |= {aten.zero_, aten.fill_}
LOOK_UPS = {aten.index_select, aten.index, aten.gather, aten.embedding}
UPDATES = {aten.index_add_, aten.index_copy_, aten.scatter_add_}


@dataclass(frozen=True)
class Work:
    products: float = 0
    """The FLOPs of matrix products."""
    attention: float = 0
    """The FLOPs of attention, whose backward pass computes the scores again and so takes 2.5 times the forward's."""
    moved: float = 0
    """The bytes that all other kernels read and write."""
    memory_bound: float = 0
    """The seconds by which narrow products, such as an adapter's, would wait for memory. `seconds` leaves them out."""
    kernels: int = 0

    def __add__(self, other):
        return Work(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def seconds(self):
        return {
            "products": self.products / PRODUCT_RATE,
            "attention": self.attention / ATTENTION_RATE,
            "pointwise": self.moved / BANDWIDTH,
        }


def product_work(left, right, itemsize):
    """Returns the work of one matrix product, from the shapes of its factors."""
    flops = 2 * math.prod(left) * right[-1]
    moved = itemsize * (math.prod(left) + math.prod(right) + math.prod(left[:-1]) * right[-1])
    return Work(products=flops, memory_bound=max(0, moved / BANDWIDTH - flops / PRODUCT_RATE), kernels=1)


def _bytes(*values):
    """A dimension that is broadcast is read once."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return sum(
        tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )


def _attention_flops(q, query_starts, key_starts):
    """Each sequence's last query sees all its keys, and each earlier one a key fewer. No window is allowed for."""
    queries, keys = (np.diff(starts.tolist()) for starts in (query_starts, key_starts))
    return 4 * q.shape[1] * q.shape[2] * int((queries * keys - queries * (queries - 1) // 2).sum())


def work_of(operator, arguments, keywords, outputs):
    """Returns the work of one operator that runs by itself, outside any compiled graph."""
    kind = operator.overloadpacket
    if kind in ALLOCATIONS or kind is aten._unsafe_view:
        return Work()
    if operator in PRODUCTS:
        return product_work(arguments[-2].shape, arguments[-1].shape, outputs.itemsize)
    if kind is aten._flash_attention_forward:
        return Work(attention=_attention_flops(arguments[0], *arguments[3:5]), kernels=1)
    if kind is aten._flash_attention_backward:
        return Work(attention=2.5 * _attention_flops(arguments[1], *arguments[6:8]), kernels=1)
    if kind in FILLS:
        moved = _bytes(outputs)
    elif kind in LOOK_UPS:
        moved = 2 * _bytes(outputs)
    elif kind in UPDATES:
        moved = 3 * _bytes(arguments[3])
    elif (
        operator.name() == "fsdp::all_gather_copy_in"
    ):  # It fills only this rank's part of the buffer that it is given.
        moved = 2 * _bytes(arguments[0])
    elif kind is aten.copy_:
        moved = _bytes(arguments)
    else:
        moved = _bytes(arguments, keywords, outputs)
    return Work(moved=moved, kernels=1)

"""Runs the experts of a mixture-of-experts layer as grouped matrix products, with any LoRA adapter.

It serves every module that follows transformers' experts interface, which stacks the experts' matrices into 3-D
parameters. transformers' own grouped products compute in the weights' type even under autocast, and peft adapts them
by building a new copy of every expert in each forward pass.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ALIGNMENT = 8
"""A grouped product needs rows of a multiple of 16 bytes, which is this many elements of bfloat16."""


def experts_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the name and the module of each stack of experts within a module."""
    for name, child in module.named_modules():
        if hasattr(child, "has_gate") and hasattr(child, "is_transposed"):
            yield name, child


def projections(experts: Any) -> tuple[str, str]:
    """Returns the names of the experts' two stacks of matrices, in the order in which they are applied."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def matrices(experts: Any, name: str) -> Tensor:
    """Returns one of the experts' stacks as [experts, inputs, outputs], whichever way it is stored."""
    stack: Tensor = getattr(experts, name)
    return stack if experts.is_transposed else stack.mT


def use_grouped_products(model: nn.Module) -> None:
    """Makes all of a model's experts run through `run_experts`. A dense model stays as it is."""
    for _, experts in experts_in(model):
        experts.forward = partial(run_experts, experts)


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Returns the weighted sum [tokens, width] of the outputs of each token's experts.

    `hidden_states` is [tokens, width], and the others are [tokens, experts per token]. An expert without tokens gets a
    gradient of zero, so all ranks reduce the same parameters. No shape depends on the routing.
    """
    device = hidden_states.device
    first, second = projections(experts)
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else experts.down_proj.dtype
    tokens, per_token = top_k_index.shape
    chosen, order, places, ends = _sorted(top_k_index, len(experts.down_proj))

    def bias(name: str) -> Tensor:
        return functional.embedding(chosen, getattr(experts, f"{name}_bias")).to(dtype)

    with torch.autocast(device.type, enabled=False):
        # Repeating and then permuting has a backward pass without atomic sums, whose order would vary.
        rows = hidden_states.to(dtype).repeat_interleave(per_token, 0).index_select(0, order)
        inner = _project(experts, first, rows, ends)
        inner = inner + bias(first) if experts.has_bias else inner
        # `_apply_gate` is the interface's name for a family's own activation.
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        # Weighting before the second product keeps the experts' narrow side for the backward pass, not the wide one.
        weights = top_k_weights.flatten().index_select(0, order)[:, None]
        out = _project(experts, second, (inner * weights).to(dtype), ends)
        out = out + (bias(second) * weights).to(dtype) if experts.has_bias else out
        by_token: Tensor = out.index_select(0, places).view(tokens, per_token, out.shape[1])
        return by_token.sum(1).to(hidden_states.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _sorted(choices: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the choices sorted by expert, the order that sorts them, its inverse, and where each expert's end."""
    chosen, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(count, device=chosen.device), right=True, out_int32=True)
    return chosen, order, order.argsort(), ends


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _project(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    out = grouped_product(rows, matrices(experts, name), ends)
    if scale := getattr(experts, "lora_scale", 0):
        low_rank = grouped_product(rows, experts.lora_A[name].mT, ends)
        out = out + grouped_product(low_rank * scale, experts.lora_B[name].mT, ends)
    return out


def grouped_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of `rows` [rows, inputs] by its matrix in `stack` [groups, inputs, outputs].

    Group g ends before row `ends[g]`. The result is [rows, outputs], in the type of `rows`.
    """
    stack = stack.to(rows.dtype)
    if not len(rows):
        return rows @ stack[0]
    _, inputs, outputs = stack.shape
    if inputs % ALIGNMENT or outputs % ALIGNMENT:  # As with an adapter of rank 4.
        rows = functional.pad(rows, (0, -inputs % ALIGNMENT))
        stack = functional.pad(stack, (0, -outputs % ALIGNMENT, 0, -inputs % ALIGNMENT))
        return functional.grouped_mm(rows.contiguous(), stack.contiguous(), offs=ends)[:, :outputs]
    return functional.grouped_mm(rows.contiguous(), stack, offs=ends)

"""Lets a model's layers ask a layout, in place of an attention mask, which tokens come before each token."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "counterturn"
"""The `attn_implementation` under which transformers hands attention to the layout."""


class Recurrence(Protocol):
    """A layer that knows the past through a state of fixed size."""

    state_size: int

    def advance(self, inputs: Tensor, lengths: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs `inputs` [rows, tokens, features] on from `states` [rows, state size].

        It returns the outputs [rows, tokens, width], and each row's state after its first `lengths` [rows] tokens.
        """


class Layout(Protocol):
    """The structure of a batch of tokens. A model loaded with `IMPLEMENTATION` takes one as the keyword `layout`."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Returns one layer's attention output. All tensors are [batch, heads, tokens, head size]."""

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """Runs one recurrent layer on `inputs` [batch, tokens, features], and returns [batch, tokens, width]."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, layout: Layout, scaling: float, **others: Any
) -> tuple[Tensor, None]:
    with torch.autocast(q.device.type, enabled=False):
        out = layout.attend(module.layer_idx, q.to(v.dtype), k.to(v.dtype), v, scaling, others.get("sliding_window"))
    return out.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)

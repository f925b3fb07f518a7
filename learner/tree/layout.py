"""How a model learns which tokens came before each token: from a layout, in place of an attention mask."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "counterturn"


class Recurrence(Protocol):
    """A layer that knows the past through a state of fixed size."""

    state_size: int

    def advance(self, inputs: Tensor, lengths: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs for `inputs` [rows, tokens, features], and `states` [rows, state size] after each row's length."""


class Layout(Protocol):
    """A model that is loaded with `IMPLEMENTATION` takes one as the keyword `layout`."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """From [batch, heads, tokens, head size] to the same shape."""

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """From [batch, tokens, features] to the recurrence's outputs."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, layout: Layout, scaling: float, **others: Any
) -> tuple[Tensor, None]:
    with torch.autocast(q.device.type, enabled=False):
        out = layout.attend(module.layer_idx, q.to(v.dtype), k.to(v.dtype), v, scaling, others.get("sliding_window"))
    return out.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)

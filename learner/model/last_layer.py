"""Skips the last layer's MLP for tokens whose outputs nobody reads, such as those of prompts and observations."""

from typing import Any

import torch
from torch import Tensor


def skip_unread_tokens(layer: Any) -> None:
    """Patches a decoder layer so that its MLP runs only on the tokens `layout.read`, and gives zeros for the rest.

    The tokens come from the layer's own argument `layout`, which activation checkpointing passes again.
    """
    whole, mlp = layer.forward, layer.mlp.forward
    rows = torch.empty(0)

    def forward(hidden: Tensor, **keywords: Any) -> Any:
        nonlocal rows
        rows = torch.from_numpy(keywords["layout"].read).to(hidden.device)
        return whole(hidden, **keywords)

    def narrow_mlp(hidden: Tensor) -> Tensor:
        out: Tensor = mlp(hidden.index_select(1, rows))
        return out.new_zeros(hidden.shape).index_copy_(1, rows, out)

    layer.forward, layer.mlp.forward = forward, narrow_mlp

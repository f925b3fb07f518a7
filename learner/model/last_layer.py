"""Skips the last layer's MLP for tokens whose outputs nobody reads, such as those of prompts and observations."""

from typing import Any

import torch
from torch import Tensor, nn


def skip_unread_tokens(layer: Any) -> None:
    """Patches a decoder layer so that its MLP runs only on the tokens `layout.read`, and gives zeros for the rest.

    The tokens come from the layer's own argument `layout`, which activation checkpointing passes again. All tokens run
    if the layer has no `mlp`, gets no layout, or gives its MLP more than one row of hidden states.
    """
    if not isinstance(getattr(layer, "mlp", None), nn.Module):
        return
    whole, mlp = layer.forward, layer.mlp.forward
    rows: Tensor | None = None

    def forward(*arguments: Any, **keywords: Any) -> Any:
        nonlocal rows
        read = getattr(keywords.get("layout"), "read", None)
        rows = None if read is None else torch.from_numpy(read)
        return whole(*arguments, **keywords)

    def narrow_mlp(hidden: Tensor, *others: Any, **keywords: Any) -> Any:
        if rows is None or others or keywords or hidden.shape[:-2] != (1,):
            return mlp(hidden, *others, **keywords)
        index = rows.to(hidden.device)
        result = mlp(hidden.index_select(1, index))
        out, *extras = result if isinstance(result, tuple) else (result,)  # gpt-oss also returns its gate weights.
        out = out.new_zeros(hidden.shape).index_copy_(1, index, out)
        return (out, *extras) if isinstance(result, tuple) else out

    layer.forward, layer.mlp.forward = forward, narrow_mlp

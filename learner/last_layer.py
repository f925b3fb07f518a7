"""Spares the last layer's MLP the tokens whose outputs nobody reads, such as those of prompts and observations."""

from typing import Any

import torch
from torch import Tensor


def skip_unread_tokens(layer: Any) -> None:
    """Hooks the layer. The tokens come from its own argument `layout`, which a recomputation passes again."""
    rows, tokens = torch.empty(0), 0

    def note(_: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
        nonlocal rows, tokens
        rows, tokens = torch.from_numpy(keywords["layout"].read).to(arguments[0].device), arguments[0].shape[1]

    def narrow(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0].index_select(1, rows)

    def widen(_: Any, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, tokens, output.shape[2]).index_copy_(1, rows, output)

    layer.register_forward_pre_hook(note, with_kwargs=True)
    layer.mlp.register_forward_pre_hook(narrow)
    layer.mlp.register_forward_hook(widen)

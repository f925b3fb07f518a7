"""Lets a model's layers ask a layout, in place of an attention mask, which tokens come before each token."""

from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from counterturn.envs.core.errors import RunError

IMPLEMENTATION = "counterturn"
"""The `attn_implementation` under which transformers hands attention to the layout."""

_KNOWN_KEYWORDS = {
    *("layout", "scaling", "sliding_window", "softcap", "s_aux", "dropout", "is_causal"),
    # Models hand these on to attention, where they change nothing.
    *("position_ids", "cache_position", "use_cache", "logits_to_keep", "num_items_in_batch", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class UnsupportedAttention(RunError):
    """A model asked attention for something that `AttentionSettings` cannot express, so a layout would be wrong."""


class AttentionSettings(NamedTuple):
    """Everything but the queries, keys and values that decides the result of a layer's causal attention."""

    scale: float
    """The factor on the products of queries and keys."""
    window: int | None = None
    """How many keys a query sees at most, its own among them."""
    softcap: float | None = None
    """Each scaled score becomes `softcap * tanh(score / softcap)`."""
    sinks: Tensor | None = None
    """[heads]: for each query head, one more score in the softmax, whose value is zero. It is not scaled or capped."""


class Recurrence(Protocol):
    """A layer that knows the past through a state of fixed size."""

    state_size: int

    def advance(self, inputs: Tensor, lengths: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs `inputs` [rows, tokens, features] on from `states` [rows, state size].

        It returns the outputs [rows, tokens, width], and each row's state after its first `lengths` [rows] tokens.
        """


class Layout(Protocol):
    """The structure of a batch of tokens. A model loaded with `IMPLEMENTATION` takes one as the keyword `layout`."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        """Returns one layer's attention output. All tensors are [batch, heads, tokens, head size].

        Keys and values may have fewer heads than queries. The output has the queries' heads and the values' head size.
        Heads are independent, so a caller may pass only some of them, with their sinks.
        """

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """Runs one recurrent layer on `inputs` [batch, tokens, features], and returns [batch, tokens, width]."""


class MaskRule(NamedTuple):
    """What a layer gets in place of a mask that is not plainly causal. The mask itself is never built."""

    window: int | None = None
    obstacle: str | None = None
    """Why a layout cannot follow it. That is no error yet, since a model may ask for a mask that no layer uses."""


def _mask_rule(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **others: Any) -> MaskRule | None:
    """Describes the mask that a model asks transformers for. Some families state their window nowhere else."""
    if "allow_is_bidirectional_skip" in others:
        return MaskRule(obstacle="is not causal")
    if use_vmap:  # transformers sets this when the model overlays a function on the mask.
        return MaskRule(obstacle="has a mask of its own making")
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return MaskRule(obstacle="is confined to chunks")
    return MaskRule(local_size) if local_size else None


def _settings(module: Any, q: Tensor, k: Tensor, mask: Any, keywords: dict[str, Any]) -> AttentionSettings:
    """Returns the settings for a layer's arguments, or raises `UnsupportedAttention` if they would leave any out."""

    def refuse(obstacle: str) -> NoReturn:
        raise UnsupportedAttention(f"The prefix tree cannot compute {type(module).__name__}, which {obstacle}.")

    if mask is not None and not isinstance(mask, MaskRule):
        refuse("has a mask of its own making")
    window, obstacle = mask or (None, None)
    if obstacle:
        refuse(obstacle)
    given = {name: value for name, value in keywords.items() if value is not None}
    if unknown := given.keys() - _KNOWN_KEYWORDS:
        refuse(f"takes {', '.join(sorted(unknown))}")
    if not given.get("is_causal", getattr(module, "is_causal", True)):
        refuse("is not causal")
    if given.get("dropout"):
        refuse("has dropout")
    if (given.get("sliding_window") or window) != window:
        refuse("has a sliding window that differs from its mask's")
    if k.shape[2] != q.shape[2]:
        refuse("has other keys than one for each token")
    if (sinks := given.get("s_aux")) is not None and sinks.shape != q.shape[1:2]:
        refuse("has other sinks than one for each head")
    if "layout" not in given:
        refuse("is not handed the model's keyword arguments")
    if getattr(module, "layer_idx", None) is None:
        refuse("does not know its layer's index")
    return AttentionSettings(given.get("scaling", q.shape[3] ** -0.5), window, given.get("softcap") or None, sinks)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    settings = _settings(module, q, k, attention_mask, keywords)
    device = q.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        out = keywords["layout"].attend(module.layer_idx, q.to(v.dtype), k.to(v.dtype), v, settings)
    out = out.transpose(1, 2).contiguous()  # Some models take a view of it.
    # This shares the memory and hides the view. The compiler would make a graph for each shape of a view's base.
    return torch.ops.aten._unsafe_view(out, out.shape), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_rule)

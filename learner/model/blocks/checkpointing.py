"""Checkpoints as many of the decoder's layers as a pass's size requires. The results are the same for any number."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from counterturn.learner.tree.kept_attention import keeping_attention


class Recomputed(NamedTuple):
    """How much of the decoder is computed again in the backward pass. Both numbers count from its first layer."""

    layers: int
    """This many layers are checkpointed."""
    attentions: int
    """This many of them repeat their attention too. The others keep its output."""


Schedule = Sequence[tuple[int, Recomputed]]
"""Rising numbers of tokens, each with what is recomputed while the graphs of at most so many tokens are alive."""


class MemoryUse(NamedTuple):
    """The settings that were fitted to a rank's memory."""

    token_budget: int
    packing_limit: int
    """Several groups share a micro-batch only up to this many tokens. One group may fill the budget."""
    schedule: Schedule

    def describe(self) -> str:
        """Returns a sentence for the log."""
        roomy = max((tokens for tokens, recomputed in self.schedule if not recomputed.layers), default=0)
        when = f"Above {roomy:,} tokens at once, it checkpoints layers" if roomy else "It checkpoints layers"
        when = when if roomy < self.token_budget else "It checkpoints no layer within that"
        return f"The learner's token budget is {self.token_budget:,}. {when}."


def fixed_schedule(checkpointing: bool) -> Schedule:
    """Returns the schedule under which every pass is recomputed whole, or none at all."""
    return [] if checkpointing else [(sys.maxsize, Recomputed(0, 0))]


class Checkpointing:
    """Wraps a decoder's layers. A pass that is larger than any in the `schedule` is recomputed whole."""

    def __init__(self, layers: Sequence[nn.Module], schedule: Schedule) -> None:
        self.schedule = schedule
        self._everything = self._now = Recomputed(len(layers), len(layers))
        for index, layer in enumerate(layers):
            layer.forward = partial(self._run, index, layer.forward)

    def begin(self, tokens: int, every_layer: bool = False) -> None:
        """Sets what the next forward pass leaves to be recomputed, from the most tokens that are alive with it."""
        needed = self.for_tokens(tokens)
        self._now = needed._replace(layers=self._everything.layers) if every_layer else needed

    def for_tokens(self, tokens: int) -> Recomputed:
        """Returns what is recomputed while the graphs of so many tokens are alive."""
        return next((recomputed for most, recomputed in self.schedule if tokens <= most), self._everything)

    def _run(self, index: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if index >= self._now.layers or not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        contexts = noop_context_fn if index < self._now.attentions else keeping_attention
        return checkpoint(
            forward, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=contexts, **keywords
        )

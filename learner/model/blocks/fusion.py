"""Runs the decoder's layers through `torch.compile`, which fuses their pointwise work into a few kernels.

Attention, recurrences, routers and the experts' products stay outside the compiled graphs, so the graphs know nothing
of a tree but its number of tokens, which is symbolic. Layers of one kind share their graphs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from counterturn.learner.tree.layout import Layout

FEWEST_TOKENS = 2
"""A call on fewer tokens runs plain, since the compiler would make graphs of their own for the sizes 0 and 1."""
MOST_VARIANTS = 64
"""How many graphs one function may have, over the kinds of layer and of pass. Beyond that, torch runs it plain."""
INDUCTOR = {"triton.mix_order_reduction": False}
"""That optimisation holds only for a range of sizes, and a tree outside the range would be compiled anew."""

Forward = Callable[..., Any]


class _AnyLayout:
    """Hides a layout's class from the compiler, which would make graphs for each kind of pass."""

    def __init__(self, layout: Layout) -> None:
        self.attend = layout.attend
        self.recur = layout.recur


class Fusion:
    """The switch between the plain and the compiled form of some modules. Nothing is compiled until it is `on`."""

    def __init__(self) -> None:
        self.on = False
        self.obstacle: str | None = None
        """Why it is off although it was wanted."""
        self.observer: Callable[[nn.Module, Forward, Tensor], None] | None = None
        """It is called before each layer, with the layer, its forward pass as a function of its input, and that."""

    def add(self, module: nn.Module) -> None:
        """Gives a module a compiled form. Its first argument must be the hidden states [batch, tokens, width]."""
        # Where two graphs fit a call, torch would take the one that it used last. A checkpointed layer might then be
        # computed again by another graph than at first, which saves other tensors.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        compiled = torch.compile(module.forward, dynamic=True, options=dict(INDUCTOR))
        module.forward = partial(self._run, module.forward, compiled)

    def add_layer(self, layer: nn.Module) -> None:
        """Gives a decoder layer a compiled form, and shows its calls to the `observer`."""
        # A checkpointed layer is computed again only up to its last saved tensor, but a graph always runs to its end.
        # With an adapter, the additions that would go unfused cost as much as this product.
        if type(last := getattr(getattr(layer, "mlp", None), "down_proj", None)) is nn.Linear:
            keep_plain(last)
        self.add(layer)
        layer.forward = partial(self._observe, layer, layer.forward)

    def _observe(self, layer: nn.Module, forward: Forward, hidden: Tensor, *others: Any, **keywords: Any) -> Any:
        if self.observer:
            self.observer(layer, lambda states: forward(states, *others, **keywords), hidden)
        return forward(hidden, *others, **keywords)

    def _run(self, plain: Forward, compiled: Forward, hidden: Tensor, *others: Any, **keywords: Any) -> Any:
        if not self.on or hidden.shape[-2] < FEWEST_TOKENS:
            return plain(hidden, *others, **keywords)
        if torch.is_grad_enabled() and not hidden.requires_grad:  # Frozen embeddings would cost one more graph.
            hidden = hidden.detach().requires_grad_()
        if "layout" in keywords:
            keywords["layout"] = _AnyLayout(keywords["layout"])
        with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS):
            return compiled(hidden, *others, **keywords)


def keep_plain(module: nn.Module) -> None:
    """Makes a module's forward pass run outside the compiled graph of whatever calls it."""
    module.forward = torch.compiler.disable(module.forward)

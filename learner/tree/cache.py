"""Keeps what later passes need of a pass, and gathers the gradients that they send back to it."""

from typing import Any

import torch
from torch import Tensor


class KeysValues:
    """One layer's keys and values of one pass, [1, heads, nodes, head size], detached."""

    def __init__(self, k: Tensor, v: Tensor) -> None:
        self.k, self.v = k.detach(), v.detach()
        self._gradients: tuple[Tensor, Tensor] | None = None

    def gradients(self) -> tuple[Tensor, Tensor]:
        """Returns the sums of their gradients, for each backward pass to add to. The pass's own comes last.

        They are in float32. A prompt gets a share from every later pass, and bfloat16 would round the last ones away.
        """
        if self._gradients is None:
            self._gradients = zero_gradients(self.k, self.v)
        return self._gradients


def zero_gradients(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns float32 zeros in the shapes of the keys and values."""
    return torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)


class PassCache:
    """What an open pass of a walk keeps of its stretch of the path, which is the positions `start` to `stop`."""

    def __init__(self, start: int, stop: int, forks: list[int]) -> None:
        self.start, self.stop = start, stop
        self.forks = forks
        """The positions that later passes continue from."""
        self.attention: dict[int, KeysValues] = {}
        self.states: dict[int, Tensor] = {}
        """[forks, state size]: each recurrent layer's states, as leaves on which later passes leave their gradient."""

    def keep_states(self, layer: int, out: Tensor, states: Tensor) -> Tensor:
        """Keeps a layer's `states`, and returns its output `out`, whose backward pass hands their gradient on."""
        if layer not in self.states:  # Activation checkpointing runs a layer again.
            self.states[layer] = states.detach().requires_grad_(states.requires_grad)
        joined: Tensor = _WithStates.apply(out, states, self, layer)  # type: ignore[no-untyped-call]
        return joined


class _WithStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, states: Tensor, cache: PassCache, layer: int) -> Tensor:
        ctx.cache, ctx.layer = cache, layer
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        return grad, ctx.cache.states[ctx.layer].grad, None, None

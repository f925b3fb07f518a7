"""Adds attention sinks to the result of a kernel that knows none.

A sink is one more key, with a learned score and the value zero. It only enlarges the softmax's denominator, so the
output shrinks by a factor that follows from the log-sum-exp. A kernel's backward pass that is given the output and the
log-sum-exp with the sinks in them then returns the right gradients for the queries, keys and values.

`sinks` is [heads], outputs and their gradients are [heads, tokens, head size], and `lse` is [heads, tokens].
"""

import torch
from torch import Tensor


def add_sinks(sinks: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Shrinks `out` in place by the sinks' share of the weight, and returns the log-sum-exp that includes them."""
    scores = sinks.float()[:, None]
    out.mul_((lse - scores).sigmoid_()[..., None])
    return torch.logaddexp(lse, scores)


def sink_gradient(sinks: Tensor, grad: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Returns the sinks' gradient, from the output's gradient and the output and log-sum-exp that include them."""
    weights = (sinks.float()[:, None] - lse).exp_()
    return -(weights * (grad.float() * out).sum(-1)).sum(-1).to(sinks.dtype)

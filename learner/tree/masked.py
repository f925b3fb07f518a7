"""Computes the attention of a few queries under an explicit mask, and its gradients, on any device.

Tensors are [tokens, heads, head size], and keys and values may have fewer heads than queries. The additive `mask` is
[queries, keys] and leaves each query a key. The log-sum-exp `lse` is [heads, queries].
"""

import torch
from torch import Tensor


def _has_fused_kernel(q: Tensor, softcap: float | None) -> bool:
    return q.device.type == "cpu" and not softcap


def masked_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the output, in the shape of `q`, and the log-sum-exp."""
    if _has_fused_kernel(q, softcap):
        # This op and its backward pass are private. No public one returns the log-sum-exp, or accepts it.
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        out, lse = kernel(*(tensor.transpose(0, 1)[None] for tensor in (q, k, v)), attn_mask=mask, scale=scale)
        return out[0].transpose(0, 1), lse[0]
    q, k, v = (_grouped(tensor, k.shape[1]) for tensor in (q, k, v))
    scores = _scores(q, k, scale, softcap).unflatten(1, (-1, len(mask))).add_(mask).flatten(1, 2)
    lse = scores.logsumexp(-1, keepdim=True)
    return _ungrouped(scores.sub_(lse).exp_() @ v, len(mask)), lse.view(-1, len(mask))


def masked_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
) -> list[Tensor]:
    """Returns the gradients of `q`, `k` and `v`. `out` and `lse` may include more keys than these, such as sinks."""
    if _has_fused_kernel(q, softcap):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        inputs = (tensor.transpose(0, 1)[None] for tensor in (grad, q, k, v, out))
        shares = kernel(*inputs, lse[None], 0.0, False, attn_mask=mask, scale=scale)
        return [share[0].transpose(0, 1) for share in shares]
    queries, keys = mask.shape
    grad, q, k, v, out = (_grouped(tensor, k.shape[1]) for tensor in (grad, q, k, v, out))
    scores = _scores(q, k, scale, softcap)
    weights = (scores.view(-1, queries, keys) + mask).sub_(lse[..., None]).exp_().view_as(scores)
    dscores = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
    if softcap:
        dscores.mul_(scores.div_(softcap).square_().neg_().add_(1))  # The slope of tanh is 1 less its square.
    dq, dk = (dscores @ k).mul_(scale), (dscores.mT @ q).mul_(scale)
    return [_ungrouped(dq, queries), _ungrouped(dk, keys), _ungrouped(weights.mT @ grad, keys)]


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = (q * scale) @ k.mT
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def _grouped(tensor: Tensor, key_heads: int) -> Tensor:
    """Returns [key heads, heads of a group * tokens, head size] in float32, so that no key needs to be repeated."""
    return tensor.transpose(0, 1).float().reshape(key_heads, -1, tensor.shape[2])


def _ungrouped(tensor: Tensor, tokens: int) -> Tensor:
    return tensor.view(-1, tokens, tensor.shape[2]).transpose(0, 1)

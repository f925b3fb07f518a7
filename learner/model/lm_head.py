"""Computes the LM head in tiles of positions and vocabulary, so that the logits of a whole batch never exist."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from counterturn.learner.model.blocks.fused_head import FusedHead
from counterturn.learner.model.families import family_of
from counterturn.learner.tree.token_masks import FORBIDDEN, TokenMasks

TILES = {"cpu": (1024, 2048), "cuda": (8192, 16384)}
"""The size of a tile on each device, in positions and in entries of the vocabulary."""


class Scores(NamedTuple):
    """What the model says about each scored token. Each tensor is [tokens], unless its shape is given."""

    logprobs: Tensor
    """The log-probabilities at the sampling temperature."""
    entropy: Tensor
    """The entropy at the sampling temperature. It is zero in a pass without gradients."""
    untempered: Tensor
    """The log-probabilities at temperature 1, without gradient."""
    others: Tensor
    """[tokens, M]: log-probabilities at the sampling temperature of other tokens, where some were asked about."""
    heads: Tensor
    """[tokens, classes]: the logits of any auxiliary heads."""


class Finish(NamedTuple):
    """What a model does to the output of its LM head's linear layer, to get its logits."""

    scale: float = 1.0
    cap: float | None = None
    """After scaling, the logits become `cap * tanh(logits / cap)`."""

    @staticmethod
    def of(model: Any) -> "Finish":
        """Reads it from the model's configuration."""
        config = model.config.get_text_config(decoder=True)
        family = family_of(config)
        return Finish(family.logit_scale(config), getattr(config, family.logit_cap, None))

    def apply_(self, logits: Tensor) -> Tensor:
        """Scales and caps `logits`, of any shape, in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Tile(NamedTuple):
    """The logits [rows, columns] of some positions for a part of the vocabulary."""

    rows: slice
    columns: slice
    logits: Tensor
    target: Tensor
    """[rows, targets]: the column of each target, or any column where `holds` is false."""
    holds: Tensor
    """[rows, targets]: whether each target is among this tile's columns."""
    forbidden: Tensor | None
    """[rows, columns]: the tokens that a grammar ruled out. `logits` is not masked yet."""


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, finish: Finish, targets: Tensor, masks: TokenMasks | None
) -> Iterator[Tile]:
    height, width = TILES[hidden.device.type]
    for top in range(0, len(hidden), height):
        for left in range(0, len(weight), width):
            rows, columns = slice(top, top + height), slice(left, left + width)
            logits = (hidden[rows] @ weight[columns].to(hidden.dtype).T).float()
            finish.apply_(logits if bias is None else logits.add_(bias[columns]))
            place = targets[rows] - left
            target = place.clamp(0, logits.shape[1] - 1)
            forbidden = masks.rows(rows).forbidden(left, left + logits.shape[1]) if masks else None
            yield Tile(rows, columns, logits, target, target == place, forbidden)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


class _Head(torch.autograd.Function):
    """A fused linear layer and log-softmax. The backward pass computes each tile's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        finish: Finish,
        targets: Tensor,
        temperature: float,
        training: bool,
        masks: TokenMasks | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        picked, mean = (hidden.new_zeros(len(hidden), size, dtype=torch.float32) for size in (targets.shape[1], 1))
        lse, plain_lse = (torch.full_like(mean, -torch.inf) for _ in range(2))
        for rows, _, logits, target, holds, forbidden in _tiles(hidden, weight, bias, finish, targets, masks):
            if forbidden is not None:
                logits.masked_fill_(forbidden, FORBIDDEN)
            picked[rows] += logits.gather(1, target) * holds
            if temperature != 1:
                plain_lse[rows] = plain_lse[rows].logaddexp(logits.logsumexp(1, keepdim=True))
                logits.div_(temperature)
            most = logits.amax(1, keepdim=True)
            weights = logits.sub_(most).exp()
            mass = weights.sum(1, keepdim=True)
            tile_lse = most + mass.log()
            if training:  # The mean logit under the distribution, which with the log-sum-exp gives the entropy.
                tile_mean = most + weights.mul_(logits).sum(1, keepdim=True) / mass
                mean[rows].lerp_(tile_mean, (tile_lse - lse[rows]).sigmoid())
            lse[rows] = lse[rows].logaddexp(tile_lse)
        untempered = (picked - (lse if temperature == 1 else plain_lse))[:, 0]
        ctx.save_for_backward(hidden, weight, bias, targets, lse, mean)
        ctx.finish = finish
        ctx.masks = masks
        ctx.temperature = temperature
        ctx.mark_non_differentiable(untempered)
        ctx.set_materialize_grads(False)
        return picked / temperature - lse, (lse - mean if training else mean.clone())[:, 0], untempered

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse, mean = ctx.saved_tensors
        scale, cap = ctx.finish
        dlogprobs = (lse.new_zeros(targets.shape) if grads[0] is None else grads[0]) / ctx.temperature
        dhidden = torch.zeros_like(hidden, dtype=torch.float32)
        dweight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        dbias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        tiles = _tiles(hidden, weight, bias, ctx.finish, targets, ctx.masks)
        for rows, columns, logits, target, holds, forbidden in tiles:
            cap_slope = (logits / cap).square_().neg_().add_(1) if cap else None
            if forbidden is not None:
                logits.masked_fill_(forbidden, FORBIDDEN)
            if ctx.temperature != 1:
                logits.div_(ctx.temperature)
            slope = -dlogprobs[rows].sum(1, keepdim=True)
            if grads[1] is not None:
                slope = slope - grads[1][rows, None] / ctx.temperature * (logits - mean[rows])
            dlogits = logits.sub_(lse[rows]).exp_().mul_(slope).scatter_add_(1, target, dlogprobs[rows] * holds)
            if forbidden is not None:
                dlogits.masked_fill_(forbidden, 0)
            if cap_slope is not None:
                dlogits.mul_(cap_slope)
            if scale != 1:
                dlogits.mul_(scale)
            if dbias is not None:
                dbias[columns] += dlogits.sum(0)
            dlogits = dlogits.to(hidden.dtype)
            _add_product(dhidden[rows], dlogits, weight[columns].to(hidden.dtype))
            if dweight is not None:
                _add_product(dweight[columns], dlogits.T, hidden[rows])
        dweight = None if dweight is None else dweight.to(weight.dtype)
        dbias = None if dbias is None else dbias.to(bias.dtype)
        return dhidden.to(hidden.dtype), dweight, dbias, None, None, None, None, None


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    others: Tensor | None = None,
    bias: Tensor | None = None,
    finish: Finish | None = None,
    masks: TokenMasks | None = None,
    fused: bool = False,
) -> Scores:
    """Scores `targets` [tokens] and `others` [tokens, M] from `hidden` [tokens, width].

    `weight` [vocabulary, width] and `bias` [vocabulary] are the LM head's, and each tile of the weight is cast to the
    dtype of `hidden`. With `masks`, each distribution is renormalised over the tokens that its row allows. With
    `fused`, a head that is one plain product and is asked only for its targets runs in compiled kernels.
    """
    asked = targets[:, None] if others is None else torch.cat([targets[:, None], others], 1)
    inputs = hidden, weight, bias, finish or Finish(), asked, temperature, torch.is_grad_enabled(), masks
    if fused and others is None and bias is None and not masks and finish in (None, Finish(1, None)):
        settings = temperature, torch.is_grad_enabled(), TILES[hidden.device.type]
        logprobs, entropy, untempered = FusedHead.apply(hidden, weight, asked, *settings)  # type: ignore[no-untyped-call]
    else:
        logprobs, entropy, untempered = _Head.apply(*inputs)  # type: ignore[no-untyped-call]
    return Scores(logprobs[:, 0], entropy, untempered, logprobs[:, 1:], entropy.new_empty(len(entropy), 0))

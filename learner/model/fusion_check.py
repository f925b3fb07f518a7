"""Holds the fused layers to the plain ones at start-up, on the model's own weights. This is what compiles them.

Each layer is compared by itself, within a plain pass in which FSDP has gathered its weights. So the comparison has no
collective, and a rank whose compiler fails stays in step with the others.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from counterturn.learner.model.blocks.fusion import Forward, Fusion
from counterturn.learner.model.lm_head import TILES, score_tokens
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

TOKENS = {"cpu": 251, "cuda": 4093}
"""The size of the tree. The compiler tunes its kernels for the first size that it sees, and would take one that equals
a width of the model for that width, so these are primes."""
HEAD_WIDTH = 32
ROUNDINGS = 4
"""A fused result may differ from the plain one by this many times what one rounding of the layer's input changes."""
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}
"""It may differ by this share of its norm besides."""
SCORE_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 1.0}
"""For the mean gap of the whole model's log-probabilities, in nats. Rounding gives 0.25 for SmolLM2 in bfloat16."""


def switch_on(
    fusion: Fusion, score: Callable[[TrainPass], Tensor], tokens: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Turns the fusion on if it agrees with the plain path on every rank, and otherwise gives it an `obstacle`.

    `score` returns a pass's log-probabilities. Every rank must call this.
    """
    sequences = _sequences(tokens)
    comparison = _LayerComparison(fusion, dtype)
    fusion.observer = comparison.compare
    with torch.no_grad():
        plain = score(TrainPass(sequences))
        fusion.observer = None
        comparison.compare(*_random_head(fusion, tokens, device, dtype))
        obstacle = _on_any_rank(comparison.obstacle)
        if not obstacle:
            fusion.on = True
            gap = (score(TrainPass(sequences)) - plain).abs().mean().item()
            agrees = gap <= SCORE_TOLERANCES[dtype]
            obstacle = _on_any_rank(None if agrees else f"its log-probabilities are {gap:.2g} from the plain ones")
    fusion.on, fusion.obstacle = not obstacle, obstacle


def _sequences(tokens: int) -> list[TokenSequence]:
    """Returns two random sequences that share a prompt, and whose tree has this many tokens."""
    ids = np.random.default_rng(0).integers(2, 64, tokens).tolist()
    third = tokens // 3
    return [
        TokenSequence.of(ids[:third], [0, *ids[third : 2 * third]]),
        TokenSequence.of(ids[:third], [1, *ids[2 * third :]]),
    ]


def _random_head(
    fusion: Fusion, tokens: int, device: torch.device, dtype: torch.dtype
) -> tuple[nn.Module, Forward, Tensor]:
    """Returns a narrow LM head of a tile and a half, in the form of a layer that adds its scores to its input."""
    vocabulary = TILES[device.type][1] * 3 // 2
    head = nn.Linear(HEAD_WIDTH, vocabulary, bias=False, device="meta").to_empty(device=device)
    head.weight.copy_(_random_like(head.weight, 4) / 4)
    targets = torch.arange(tokens, device=device) * 37 % vocabulary

    def forward(states: Tensor) -> Tensor:
        scores = score_tokens(states[0], head.weight, targets, 0.7, fused=fusion.on)
        return states + (scores.logprobs + scores.entropy + scores.untempered)[:, None]

    return head, forward, _random_like(torch.empty(1, tokens, HEAD_WIDTH, dtype=dtype, device=device), 5)


def _on_any_rank(obstacle: str | None) -> str | None:
    found = [obstacle]
    if dist.is_initialized():
        found *= dist.get_world_size()
        dist.all_gather_object(found, obstacle)
    return next(filter(None, found), None)


class _LayerComparison:
    """Compares the fused and the plain form of each layer that it is shown, until one gives an `obstacle`."""

    def __init__(self, fusion: Fusion, dtype: torch.dtype) -> None:
        self._fusion = fusion
        self._dtype = dtype
        self.obstacle: str | None = None

    def compare(self, layer: nn.Module, forward: Forward, hidden: Tensor) -> None:
        if self.obstacle:
            return
        weights = {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}
        rounded = hidden * (1 + torch.finfo(self._dtype).eps * _random_like(hidden, 1))
        with _without_zeros(list(weights.values())):
            plain, nearby = (_results(forward, states, weights) for states in (hidden, rounded))
            self._fusion.on = True
            try:
                fused = _results(forward, hidden, weights)
            except Exception as error:  # The compiler, its tools and its kernels each raise their own kinds.
                cause = str(error).strip().partition("\n")[0]
                self.obstacle = f"compiling failed ({type(error).__name__}: {cause:.300})"
                return
            finally:
                self._fusion.on = False
        # A trained model has a few huge hidden values, whose last digit outweighs much of what a layer adds.
        last_digit = 2 * torch.finfo(self._dtype).eps * hidden.abs()
        for name, expected in plain.items():
            size = _norm(expected)
            gaps = (fused[name] - expected).abs()
            gap = _norm((gaps - last_digit).clamp(min=0) if name.startswith("the output") else gaps)
            if not gap <= ROUNDINGS * _norm(nearby[name] - expected) + TOLERANCES[self._dtype] * size:
                self.obstacle = (
                    f"in {type(layer).__name__}, {name} is {gap:.2g} from the plain one, whose norm is {size:.2g}"
                )
                return


def _results(forward: Forward, hidden: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns what a layer adds to its input, with and without gradient, and the gradients of a random loss."""

    def run(states: Tensor) -> Tensor:
        torch.clear_autocast_cache()  # It may hold casts of other values, or casts that have no gradient.
        out = forward(states)
        return out if isinstance(out, Tensor) else out[0]

    results = {"the output without gradient": run(hidden) - hidden}
    with torch.enable_grad():
        inputs = {"the input": hidden.detach().requires_grad_(), **weights}
        out = run(inputs["the input"])
    with torch.autocast(hidden.device.type, enabled=False):  # As in a step's backward pass.
        gradients = torch.autograd.grad(out, list(inputs.values()), _random_like(out, 2), materialize_grads=True)
    results["the output"] = out - hidden
    return results | {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


@contextmanager
def _without_zeros(weights: list[Tensor]) -> Iterator[None]:
    """Fills the weights that are all zero with random values for a while. A new adapter would hide its faults."""
    zeros = [weight for weight in weights if not weight.any()]
    for weight in zeros:
        weight.copy_(0.02 * _random_like(weight, 3))
    try:
        yield
    finally:
        for weight in zeros:
            weight.zero_()
        torch.clear_autocast_cache()


def _random_like(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32))

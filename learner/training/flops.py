"""Counts the useful arithmetic of a training step, which is the numerator of the model FLOPs utilisation (MFU)."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from counterturn.learner.model.backbone import decoder_layers
from counterturn.learner.model.families import attends, experts_per_token, first_setting, layer_configs

WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
"""The setting that limits what a query sees, for each of the `layer_types` that has a limit."""


@dataclass(frozen=True)
class _Weights:
    """The matrix entries that one token is multiplied by, and how many of those are trained."""

    used: float = 0
    trained: float = 0

    def __add__(self, other: "_Weights") -> "_Weights":
        return _Weights(self.used + other.used, self.trained + other.trained)

    def __sub__(self, other: "_Weights") -> "_Weights":
        return _Weights(self.used - other.used, self.trained - other.trained)


@dataclass(frozen=True)
class _Attention:
    """One layer's attention."""

    width: int
    """The multiplications for one query and one key, over all heads: their product, and the weighing of the value."""
    window: int
    """The most keys that a query sees, or 0 if it sees all."""


@dataclass(frozen=True, kw_only=True)
class FlopCounts:
    """What a model's matrix products cost for each token.

    Only what a step needs counts: each distinct token once, with no recomputation. A frozen weight has no gradient
    of its own, and a token uses only its chosen experts. Pointwise work, recurrences and image encoders are left out.
    """

    per_token: _Weights
    per_scored_token: _Weights
    """The LM head and the last layer's MLP, whose outputs at other tokens nobody reads."""
    attention: tuple[_Attention, ...]

    @classmethod
    def of(cls, model: Any) -> Self:
        """Returns the counts of a model, with any adapter. It reads only shapes, so the model may be sharded."""
        config = model.config.get_text_config(decoder=True)
        layers = decoder_layers(model)
        configs = layer_configs(config, len(layers))
        head = model.get_output_embeddings()
        width = head.weight.shape[1]
        mlp = getattr(layers[-1], "mlp", None)
        last_mlp = _weights(mlp, configs[-1]) if isinstance(mlp, nn.Module) else _Weights()
        return cls(
            per_token=sum(map(_weights, layers, configs), _Weights()) - last_mlp,
            per_scored_token=_weights(head, configs[-1]) + last_mlp,
            attention=tuple(
                _attention(configs[index], index, width) for index, layer in enumerate(layers) if attends(layer)
            ),
        )

    def of_step(self, sums: Counter[str], reference: bool = False) -> float:
        """Returns the FLOPs of a step with these `StepResult.sums`, and of a `reference` model's forward pass.

        The tokens that only probes have are run forward, and the others backward too.
        """
        tokens = sums["distinct_tokens"] - sums["probe_tokens"]
        pairs = sums["attention_pairs"] - sums["probe_attention_pairs"]
        scored = sums["scored_tokens"]
        probes = self._forward(sums["probe_tokens"], sums["probe_scored_tokens"], sums["probe_attention_pairs"])
        forward = self._forward(tokens, scored, pairs)
        # The gradient of a product's input costs as much as the product, and so does that of its other factor.
        factors = self.per_token.trained * tokens + self.per_scored_token.trained * scored
        backward = forward + factors + self._attended(tokens, pairs)
        return 2 * (forward + backward + forward * reference + probes)

    def _forward(self, tokens: int, scored: int, pairs: int) -> float:
        """Returns the multiplications of a forward pass, in which queries and earlier keys form so many `pairs`."""
        return self.per_token.used * tokens + self.per_scored_token.used * scored + self._attended(tokens, pairs)

    def _attended(self, tokens: int, pairs: int) -> int:
        return sum(layer.width * min(pairs, layer.window * tokens or pairs) for layer in self.attention)


def _weights(module: nn.Module, config: Any) -> _Weights:
    kernels = {child.weight for child in module.modules() if isinstance(child, nn.Conv1d)}
    total = _Weights()
    for name, weight in module.named_parameters():
        if weight.ndim > 1 and "bias" not in name:
            is_stack = weight.ndim == 3 and weight not in kernels  # [experts, rows, columns]
            used = weight.shape[1:].numel() * experts_per_token(config) if is_stack else weight.numel()
            total += _Weights(used, used * weight.requires_grad)
    return total


def _attention(config: Any, index: int, width: int) -> _Attention:
    heads = first_setting(config, "num_attention_heads") or 1
    keys = first_setting(config, "qk_head_dim", "head_dim") or width // heads
    values = first_setting(config, "v_head_dim") or keys
    kinds = getattr(config, "layer_types", None)
    key = WINDOWS.get(kinds[index]) if kinds else "sliding_window"
    return _Attention(heads * (keys + values), first_setting(config, key) if key else 0)

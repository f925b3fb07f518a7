"""Reads what decides a model's memory from its shapes on the meta device, so that it knows no family by name."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from counterturn.learner.model.backbone import decoder_layers, vision_modules
from counterturn.learner.model.families import attends, experts_per_token, first_setting, layer_configs
from counterturn.learner.model.loading import empty_model


@dataclass(frozen=True, kw_only=True)
class LayerSizes:
    """The sizes of one decoder layer. A width is a number of values for each token."""

    weights: int
    adapter: int
    """The weights of a LoRA adapter of rank 1."""
    inner: int
    """The widths that its matrices map the hidden state to or from, summed. Only a token's chosen experts count."""
    widest: int
    """The greatest of those widths."""
    routed: int
    """The number of experts that each token goes to, which is 0 in a dense layer."""
    norms: int
    """The widths that it normalises, summed: the hidden state's and those of any attention heads."""
    queries: int
    """The width of the attention's queries, which is 0 in a layer without attention."""
    keys: int
    """The width of the attention's keys, and of its values."""
    cached: int
    """The width of what an inference engine keeps in its KV cache."""
    recurrent: int
    """The width of the recurrence's output, which is 0 in a layer without one."""


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """The sizes of a model. Tied weights count once."""

    weights: int
    """The number of the language model's weights."""
    encoder: int
    """The number of the image encoder's weights, which are not trained."""
    width: int
    vocabulary: int
    heads: int
    kv_heads: int
    """The number of parts into which tensor parallelism can divide the KV cache."""
    layers: tuple[LayerSizes, ...]

    @property
    def embeddings(self) -> int:
        """The number of weights outside the layers, nearly all of which are the embeddings and the LM head."""
        return self.weights - sum(layer.weights for layer in self.layers)

    @classmethod
    def of(cls, path: str) -> Self:
        """Returns the sizes of the model at `path`, of which it reads only the configuration."""
        model = empty_model(path)
        config = model.config.get_text_config(decoder=True)
        encoder = sum(map(_count, vision_modules(model)))
        vocabulary, width = model.get_output_embeddings().weight.shape
        layers = decoder_layers(model)
        configs = layer_configs(config, len(layers))
        heads, kv_heads = _heads(configs[0])
        return cls(
            weights=_count(model) - encoder,
            encoder=encoder,
            width=width,
            vocabulary=vocabulary,
            heads=heads,
            kv_heads=1 if first_setting(configs[0], "kv_lora_rank") else kv_heads,
            layers=tuple(_layer_sizes(*pair, width) for pair in zip(layers, configs, strict=True)),
        )


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _heads(config: Any) -> tuple[int, int]:
    """Returns the number of query heads and of key heads."""
    heads = first_setting(config, "num_attention_heads") or 1
    return heads, first_setting(config, "num_key_value_heads") or (1 if first_setting(config, "multi_query") else heads)


def _layer_sizes(layer: nn.Module, config: Any, width: int) -> LayerSizes:
    has_attention = attends(layer)
    heads, kv_heads = _heads(config)
    head_size = first_setting(config, "qk_head_dim", "head_dim") or width // heads
    queries, keys = has_attention * heads * head_size, has_attention * kv_heads * head_size
    latent = first_setting(config, "kv_lora_rank")  # Latent attention caches this in place of keys and values.

    convolutions = [module for module in layer.modules() if isinstance(module, nn.Conv1d)]
    kernels = {module.weight for module in convolutions}
    matrices = [
        weight
        for name, weight in layer.named_parameters()
        if weight.ndim > 1 and weight not in kernels and "bias" not in name
    ]
    experts = any(matrix.ndim == 3 for matrix in matrices)  # They are stacked, as [experts, rows, columns].
    routed = experts * experts_per_token(config)
    widths = [
        (routed if matrix.ndim == 3 else 1) * (matrix.shape[-1] if matrix.shape[-2] == width else matrix.shape[-2])
        for matrix in matrices
    ]
    norms = [weight.numel() for name, weight in layer.named_parameters() if "norm" in name or "ln_" in name]
    outputs = [module.in_features for name, module in layer.named_modules() if name.endswith("out_proj")]
    return LayerSizes(
        weights=_count(layer),
        adapter=sum(matrix.shape[:-2].numel() * sum(matrix.shape[-2:]) for matrix in matrices),
        inner=sum(widths),
        widest=max(widths, default=0),
        routed=routed,
        norms=sum(norms) + (queries + keys) * (head_size in norms),
        queries=queries,
        keys=keys,
        cached=has_attention * (latent + first_setting(config, "qk_rope_head_dim")) if latent else 2 * keys,
        recurrent=max(outputs, default=width) if convolutions else 0,
    )

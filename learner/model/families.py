"""Records what each family of models needs beyond the defaults. A family that is not listed needs nothing.

No entry says whether a model takes the prefix tree: `comparison.py` finds that out. So a missing or wrong entry costs
speed, and never exactness.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


def _usual_scale(config: Any) -> float:
    return (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the models of one `model_type` need."""

    image_processor: str | None = None
    """The class in transformers that prepares its images. Without one, the policy is shown only text."""
    language_only: bool = False
    """Whether only the language model is loaded from a checkpoint that has other parts too."""
    delta_net: bool = False
    """Whether its layers' `linear_attn` modules are gated DeltaNets, which can run over a tree."""
    logit_scale: Callable[[Any], float] = _usual_scale
    """Gives the factor on the LM head's output, from the language model's configuration."""
    logit_cap: str = "final_logit_softcapping"
    """The key of the configuration that may hold a soft cap on the logits."""


FAMILIES = {
    "gemma3n": Family(language_only=True),  # Its image encoder needs timm.
    "hyperclovax": Family(logit_scale=lambda config: config.logits_scaling),
    # These image processors resize with Pillow, and so give the same pixels on every machine.
    "idefics3": Family(image_processor="Idefics3ImageProcessorPil"),
    "qwen3_vl": Family(image_processor="Qwen2VLImageProcessorPil"),
    "smolvlm": Family(image_processor="SmolVLMImageProcessorPil"),
    "qwen3_5_moe_text": Family(delta_net=True),
    "qwen3_5_text": Family(delta_net=True),
    "qwen3_next": Family(delta_net=True),
}


def family_of(config: Any) -> Family:
    """Returns the entry for a configuration's `model_type`, or the defaults."""
    return FAMILIES.get(config.model_type, Family())


def is_vlm(config: Any) -> bool:
    """Says whether the policy can be shown images."""
    return family_of(config).image_processor is not None


def is_decoder(config: Any) -> bool:
    """Says whether transformers has a causal language model for a configuration, perhaps beside an image encoder."""
    known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _is_wrapper(config)
    return known and not config.is_encoder_decoder


def loaded_config(config: Any) -> Any:
    """Returns the part of a checkpoint's configuration that is loaded: all of it, or only its language model's."""
    if "text_config" not in config.sub_configs:
        return config
    text = config.get_text_config(decoder=True)
    if family_of(config).language_only:
        return text
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # It may load the language model from the whole's files.
        return text if kind.config_class is type(text) else config
    return config


def auto_class(config: Any) -> Any:
    """Returns the class of transformers that builds or loads a model with this `loaded_config`."""
    return AutoModelForImageTextToText if _is_wrapper(config) else AutoModelForCausalLM


def _is_wrapper(config: Any) -> bool:
    return "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def context_length(config: Any) -> int | None:
    """Returns the most tokens that a language model can read, or None if it has no limit, as with ALiBi or Mamba."""
    lengths = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if length and length > 0), None)


def rotary_switch(config: Any) -> int | None:
    """Returns the length beyond which LongRoPE changes the rotary embedding of a whole sequence, or None."""
    rope = getattr(config, "rope_parameters", None) or {}
    for section in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if section.get("rope_type") == "longrope":
            return int(section["original_max_position_embeddings"])
    return None


def first_setting(config: Any, *names: str) -> int:
    """Returns the first of these settings that is set, or 0. Of a setting that varies by layer, it is the largest."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return int(max(value) if isinstance(value, list | tuple) else value)


def experts_per_token(config: Any) -> int:
    """Returns how many experts each token of a mixture of experts goes to."""
    return first_setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 2


def layer_configs(config: Any, layers: int) -> list[Any]:
    """Returns a configuration for each of a language model's layers.

    Where sizes vary by layer, as in Gemma 4, the whole configuration refuses to give them.
    """
    return list(config.per_layer_config) if config.is_heterogeneous else [config] * layers


def attends(layer: Any) -> bool:
    """Says whether a decoder layer has softmax attention."""
    return any(re.search("Attention|MLA", type(module).__name__) for module in layer.modules())

"""Turns the learner's weights into those of a published checkpoint, which are the ones that vLLM's loaders know.

transformers renames some weights as it loads a model, and stacks each layer's experts into 3-D tensors.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES

from counterturn.learner.model.families import auto_class, loaded_config

GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}
"""vLLM's names for one expert of gpt-oss. It loads the published stacks at its start, but drops them in an update."""


class PublishedNames:
    """Converts weights for the model in a folder or on the Hub. Every value is kept, so their checksum is too."""

    def __init__(self, name: str, revision: str | None) -> None:
        # `AutoConfig` would give vLLM's own class for some families, once vLLM has registered it in this process.
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)
        self._family = settings["model_type"]
        whole = getattr(transformers, CONFIG_MAPPING_NAMES[self._family]).from_dict(settings)
        config = loaded_config(whole)
        with torch.device("meta"):
            self._model: Any = auto_class(config).from_config(config)
        # Where the learner loads a language model alone, vLLM keeps it under another name. Its Llama 4 finds that one.
        self._body = "model." if config is whole or self._family == "llama4" else "model.language_model."
        self._renamed: dict[str, str] = {}
        """The weights that have turned out to need no more than a name. Asking transformers walks the whole model."""

    def convert(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the published weights that each of the learner's holds, before it takes the next."""
        for name, weight in weights:
            for published, part in self._parts(name, weight).items():
                is_in_body = published.startswith("model.")
                yield published.replace("model.", self._body, 1) if is_in_body else published, part

    def _parts(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        module, _, leaf = name.rpartition(".")
        if module.endswith(".experts") and self._family == "gpt_oss":
            return {f"{module}.{index}.{GPT_OSS_EXPERTS[leaf]}": expert for index, expert in enumerate(weight)}
        if module.endswith(".experts") and self._family == "qwen3_vl_moe":  # transformers does not turn them back.
            return {name: weight.mT}
        if name in self._renamed:
            return {self._renamed[name]: weight}
        parts: dict[str, Tensor] = revert_weight_conversion(self._model, {name: weight})
        if len(parts) == 1 and next(iter(parts.values())) is weight:
            [self._renamed[name]] = parts
        return parts

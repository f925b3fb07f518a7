"""Merges a stored peft adapter into a model's weights, one weight at a time."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from counterturn.envs.data.files import read_json
from counterturn.learner.model.files import ADAPTER_CONFIG
from counterturn.learner.model.loading import load_pretrained
from counterturn.learner.model.lora import read_adapter
from counterturn.learner.model.weights.conversion import Weights
from counterturn.learner.model.weights.empty import replace_parameters
from counterturn.learner.model.weights.lazy import LazyTensor
from counterturn.learner.model.weights.pieces import open_tensors


def is_plain_lora(adapter: str) -> bool:
    """Says whether an adapter only adds low-rank products to layers of the decoder, as `with_adapter` needs.

    Others replace weights, or compute something from the base model's weights as they are loaded.
    """

    def check(name: str, revision: str | None, **_: object) -> bool:
        find = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        config, file = read_json(Path(str(find(ADAPTER_CONFIG)))), find("adapter_model.safetensors")
        if not file or config.get("peft_type") != "LORA" or config.get("layer_replication"):
            return False
        keys = open_tensors(Path(file))[0]
        factors = all(key.endswith((".lora_A.weight", ".lora_B.weight")) and "lm_head" not in key for key in keys)
        return factors and config.get("init_lora_weights", True) in (True, False, "gaussian")

    return bool(load_pretrained(check, adapter))


def with_adapter(weights: Weights, model: Any, adapter: str) -> Weights:
    """Returns the weights of a plain model on the meta device, each merged by peft with the adapter as it is read."""
    from peft.tuners.lora import LoraLayer

    # peft puts an adapter on its base layer's device, so the weights need to be on the CPU, yet take no memory.
    hollow = copy.deepcopy(model)
    replace_parameters(hollow, lambda weight: torch.zeros((), dtype=weight.dtype).expand(weight.shape))
    parameters = dict(hollow.named_parameters())
    names = {id(parameter): name for name, parameter in parameters.items()}
    layers = defaultdict(list)
    for layer in load_pretrained(partial(read_adapter, hollow), adapter).modules():
        if isinstance(layer, LoraLayer):
            base = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
            layers[names[id(base)]].append(layer)
    return weights | {
        name: LazyTensor.computed(weights[name], partial(_merged, weights[name], parameters[name], adapted))
        for name, adapted in layers.items()
    }


@torch.no_grad()
def _merged(weight: LazyTensor, parameter: nn.Parameter, layers: Sequence[Any]) -> Tensor:
    """Gives a hollow parameter its values for as long as it takes its peft layers to merge into it."""
    hollow, parameter.data = parameter.data, torch.empty(weight.shape, dtype=weight.dtype)
    weight.copy_into(parameter)
    for layer in layers:
        layer.merge()
        layer.merged_adapters.clear()
    merged, parameter.data = parameter.data, hollow
    return merged

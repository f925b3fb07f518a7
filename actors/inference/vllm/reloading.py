"""Loads new weights into the model of a vLLM worker, and reads back what it then holds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.model_loader.reload import layerwise


def reload_weights(model: Any, model_config: Any, weights: Iterator[tuple[str, Tensor]]) -> None:
    """Loads weights that have their published names. After an error too, every parameter is back in its place.

    vLLM's layerwise reload repeats what it does to a layer after loading, such as repacking it for a kernel. It puts
    the parameters on the meta device meanwhile, where a loader that writes them directly has no effect, as with
    gpt-oss's attention sinks. So the layers to which it does nothing are loaded in place.
    """
    for layer in model.modules():
        if is_deferred_attention_layer(layer) or _is_processed(layer):
            layerwise.initialize_layerwise_reload(layer)
    try:
        with torch.no_grad():
            model.load_weights(weights)
        for name, layer in model.named_modules():
            # The rest of such a layer is uninitialised, and zeros pass the checksum.
            if isinstance(layer, LinearBase | RoutedExperts) and layerwise.get_layerwise_info(layer).load_numel:
                raise ValueError(f"Only a part of {name} arrived.")
    finally:
        layerwise.finalize_layerwise_reload(model, model_config)


def _is_processed(layer: Any) -> bool:
    return hasattr(getattr(layer, "quant_method", None), "process_weights_after_loading")


class WriteRecorder(TorchFunctionMode):
    """Finds the parameters of a model that are not written while it is entered."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._unwritten = {_address(weight) for weight in model.parameters()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("copy_", "fill_", "__setitem__") and not args[0].is_meta:
            self._unwritten.discard(_address(args[0]))
        return func(*args, **kwargs or {})

    def unwritten(self) -> list[str]:
        """Returns their names."""
        return [name for name, weight in self._model.named_parameters() if _address(weight) in self._unwritten]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def held_weights(model: Any, rank: int) -> Iterator[tuple[str, Tensor]]:
    """Yields this worker's part of each parameter. Key and value heads that workers share come on the first only."""
    for name, weight in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        repeats_heads = isinstance(layer, QKVParallelLinear) and rank % layer.num_kv_head_replicas
        yield name, weight[: layer.num_heads * layer.head_size] if repeats_heads else weight


def held_down_projections(adapter: Any, layers: Mapping[str, Any]) -> Iterator[Tensor]:
    """Yields the A matrices of one of vLLM's loaded adapters, for those of the model's LoRA `layers` that it has."""
    for name, lora in adapter.loras.items():
        if name in layers:
            matrices = lora.lora_a if isinstance(lora.lora_a, list) else [lora.lora_a]
            # The experts' gate and up projections share one matrix, which vLLM lists first and third.
            distinct = matrices[:2] if isinstance(layers[name], FusedMoEWithLoRA) else matrices
            yield from (matrix for matrix in distinct if matrix is not None)

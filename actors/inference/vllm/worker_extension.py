"""What runs inside vLLM's worker process: it loads broadcast weights and sums those that the model holds.

vLLM imports this module there before it builds the model, because it names `WorkerExtension`.
"""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.layers import utils as gemm
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform

from counterturn.actors.weight_sync.broadcast import Channel, Manifest, Rendezvous, checksum
from counterturn.learner.model.backbone import TOWERS


@dataclass
class Membership:
    rendezvous: dict[str, Any]
    rank: int


@dataclass
class Update:
    manifest: Manifest


class ChannelTransfer(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = Membership
    update_info_cls = Update

    def init_transfer_engine(self, membership: Membership) -> None:
        rendezvous = Rendezvous(**membership.rendezvous)
        self._channel = Channel(
            rendezvous, membership.rank + self.parallel_config.rank, "gloo", self.model_config.dtype
        )

    def start_weight_update(self) -> None:
        layerwise.initialize_layerwise_reload(self.model)

    def receive_weights(self, update: Update) -> None:
        weights = self._channel.receive(update.manifest)
        try:
            self.model.load_weights(weights)
            self._refuse_partial_layers()
        except Exception:
            # The sender and the other replicas would wait for this one until their deadline.
            for _ in weights:
                pass
            # vLLM abandons a failed update with the model's parameters still on the meta device.
            self.finish_weight_update()
            raise

    def _refuse_partial_layers(self) -> None:
        """vLLM would leave the rest of a fused weight uninitialised, and zeros there would pass the checksum."""
        for name, layer in self.model.named_modules():
            if isinstance(layer, LinearBase) and layerwise.get_layerwise_info(layer).load_numel:
                raise ValueError(f"Only a part of {name} arrived.")

    def finish_weight_update(self) -> None:
        layerwise.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """The channel ends with the process."""


class WorkerExtension:
    """vLLM adds this to its worker's base classes."""

    model_runner: Any
    model_config: Any
    rank: int

    def held_checksum(self) -> int:
        """This worker's term of the replica's checksum."""
        weights = _counted_here(self.model_runner.get_model(), self.rank)
        return checksum(weight.to(self.model_config.dtype) for weight in weights)

    def adapter_checksum(self, identity: int) -> int:
        """Of the adapter's first matrices, in the layers that the model has."""
        manager = self.model_runner.lora_manager._adapter_manager
        loaded = (own.lora_a for name, own in manager.get_adapter(identity).loras.items() if name in manager.modules)
        parts = (part for own in loaded for part in (own if isinstance(own, list) else [own]))
        return checksum(part for part in parts if part is not None)


def _counted_here(model: Any, rank: int) -> Iterator[Tensor]:
    """The worker's shards. Of what several tensor-parallel workers hold alike, the first counts."""
    for name, weight in model.named_parameters():
        if not set(TOWERS).isdisjoint(name.split(".")):  # The learner sends no image encoder.
            continue
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        whole = "Norm" in type(layer).__name__ or isinstance(layer, ReplicatedLinear)
        whole |= isinstance(layer, LinearBase) and layer.tp_size == 1
        whole |= isinstance(layer, RowParallelLinear) and kind == "bias"
        if isinstance(layer, QKVParallelLinear) and rank % layer.num_kv_head_replicas:
            yield weight[: layer.num_heads * layer.head_size]
        elif not (whole and rank):
            yield weight


def _use_plain_linear(layer: Any, remove_weight: bool, prepare: Any = gemm.dispatch_cpu_unquantized_gemm) -> None:
    if layer.weight.ndim == 2:
        layer.cpu_linear = torch.nn.functional.linear
    else:  # A convolution, which is reordered in place.
        prepare(layer, remove_weight)


def _without_generators(bookkeeping: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(runner: Any, *arguments: Any, **keywords: Any) -> Any:
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return bookkeeping(runner, *arguments, **keywords)
        finally:
            runner.input_batch.generators = generators

    return wrapped


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


# On a CPU, vLLM would multiply by packed copies of the weights. No checksum can read those, and a tied head would keep
# its old copy after an update.
gemm.dispatch_cpu_unquantized_gemm = _use_plain_linear

# After each part of a prompt that is computed in parts, vLLM winds the request's random generator back. A CPU's cannot
# be, and the engine would die.
if current_platform.is_cpu():
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    CPUModelRunner._bookkeeping_sync = _without_generators(CPUModelRunner._bookkeeping_sync)

# It reports a tied head as not loaded, at every update. The checksum finds what is really missing.
logging.getLogger(layerwise.__name__).setLevel(logging.ERROR)

# vLLM's process would outlive a replica that is killed, and keep its device's memory.
threading.Thread(target=_exit_with_parent, daemon=True).start()

WeightTransferEngineFactory.register_engine("counterturn", ChannelTransfer)

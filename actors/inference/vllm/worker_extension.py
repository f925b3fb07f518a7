"""Runs inside vLLM's worker process, where it loads broadcast weights and checksums those that the model holds.

vLLM imports this module there before it builds the model, because it names `WorkerExtension`.
"""

import logging
import multiprocessing
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform

from counterturn.actors.weight_sync.broadcast import Channel, Manifest, Rendezvous, checksum
from counterturn.learner.model.backbone import VISION_MODULES


@dataclass
class Membership:
    """Tells a vLLM worker which process group to join, and the rank of its replica's first worker."""

    rendezvous: dict[str, Any]
    rank: int


@dataclass
class Update:
    """Tells a vLLM worker which weights are about to be broadcast."""

    manifest: Manifest


class ChannelTransfer(WeightTransferEngine):  # type: ignore[misc]
    """A weight transfer engine for vLLM that receives through a `Channel` on gloo."""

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
        """Loads the broadcast weights. If that fails, it still receives the rest, and ends vLLM's update."""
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
        """Raises if only part of a fused weight arrived. The rest is uninitialised, and zeros pass the checksum."""
        for name, layer in self.model.named_modules():
            if isinstance(layer, LinearBase) and layerwise.get_layerwise_info(layer).load_numel:
                raise ValueError(f"Only a part of {name} arrived.")

    def finish_weight_update(self) -> None:
        layerwise.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Does nothing, since the channel ends with the process."""


class WorkerExtension:
    """The methods that the engine calls by `collective_rpc`. vLLM adds this class to its worker's bases."""

    model_runner: Any
    model_config: Any
    rank: int

    def held_checksum(self) -> int:
        """Returns this worker's term of the replica's checksum."""
        weights = _counted_here(self.model_runner.get_model(), self.rank)
        return checksum(weight.to(self.model_config.dtype) for weight in weights)

    def adapter_checksum(self, identity: int) -> int:
        """Returns the checksum of an adapter's A matrices, in the layers that the model has."""
        # vLLM has no public way to read a loaded adapter's weights back.
        manager = self.model_runner.lora_manager._adapter_manager
        loaded = (lora.lora_a for name, lora in manager.get_adapter(identity).loras.items() if name in manager.modules)
        parts = (part for matrix in loaded for part in (matrix if isinstance(matrix, list) else [matrix]))
        return checksum(part for part in parts if part is not None)


def _counted_here(model: Any, rank: int) -> Iterator[Tensor]:
    """Yields this worker's shards. A weight that several tensor-parallel workers hold counts on the first only."""
    for name, weight in model.named_parameters():
        if not set(VISION_MODULES).isdisjoint(name.split(".")):  # The learner sends no image encoder.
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


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


if current_platform.is_cpu():
    from counterturn.actors.inference.vllm.cpu_patches import patch_cpu_build

    patch_cpu_build()

# vLLM reports a tied head as not loaded, at every update. The checksum finds what is really missing.
logging.getLogger(layerwise.__name__).setLevel(logging.ERROR)

# vLLM's process would outlive a replica that is killed, and keep its device's memory.
threading.Thread(target=_exit_with_parent, daemon=True).start()

WeightTransferEngineFactory.register_engine("counterturn", ChannelTransfer)

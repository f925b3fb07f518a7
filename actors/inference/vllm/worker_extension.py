"""Runs inside vLLM's worker process, where it loads broadcast weights and checksums those that the model holds.

vLLM imports this module there before it builds the model, because it names `WorkerExtension`.
"""

import logging
import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform
from vllm.utils.nccl import unpinned_nccl_env

from counterturn.actors.inference.vllm.checksums import Report, describe
from counterturn.actors.inference.vllm.names import PublishedNames
from counterturn.actors.inference.vllm.reloading import (
    WriteRecorder,
    held_down_projections,
    held_weights,
    reload_weights,
)
from counterturn.actors.weight_sync.broadcast import (
    CHECKSUMS,
    BroadcastAborted,
    Channel,
    Manifest,
    Rendezvous,
    Transport,
    checksum,
)


@dataclass
class Membership:
    """Tells a vLLM worker which process group to join, and the rank of its replica's first worker."""

    rendezvous: dict[str, Any]
    rank: int
    transport: Transport


@dataclass
class Update:
    """Tells a vLLM worker which weights are about to be broadcast."""

    manifest: Manifest


class ChannelTransfer(WeightTransferEngine):  # type: ignore[misc]
    """A weight transfer engine for vLLM that receives through a `Channel`.

    It keeps an error in `failure`, and never raises it. With tensor parallelism, vLLM would stop reading the workers'
    answers at the first error, and take the others for the answers to its next call.
    """

    init_info_cls = Membership
    update_info_cls = Update

    failure = ""
    received = 0
    """The checksum of the weights that came in the last update."""
    unwritten: list[str] | None = None
    """The parameters that the first whole update did not write."""
    _channel: Channel | None = None

    def init_transfer_engine(self, membership: Membership) -> None:
        with self._noting_failure(), unpinned_nccl_env():
            self.shutdown()
            rank = membership.rank + self.parallel_config.rank
            rendezvous = Rendezvous(**membership.rendezvous)
            self._channel = Channel(rendezvous, rank, membership.transport, self.model_config.dtype)

    def start_weight_update(self) -> None:
        """Does nothing, since `receive_weights` makes the whole update."""

    def receive_weights(self, update: Update) -> None:
        """Loads the broadcast weights. If that fails, it still receives the rest, for which the others would wait."""
        with self._noting_failure():
            weights = self._arrivals(update.manifest)
            recorder = WriteRecorder(self.model) if self.unwritten is None else None
            try:
                published = self._names.convert(weights)
                with recorder or nullcontext():
                    reload_weights(self.model, self.model_config, published)
            finally:
                for _ in weights:
                    pass
            if recorder:
                self.unwritten = recorder.unwritten()

    def finish_weight_update(self) -> None:
        """Does nothing, since `receive_weights` makes the whole update."""

    def shutdown(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    @cached_property
    def _names(self) -> PublishedNames:
        return PublishedNames(self.model_config.model, self.model_config.revision)

    def _arrivals(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        assert self._channel, "The worker has joined no broadcast."
        self.received = 0
        for name, weight in self._channel.receive(manifest):
            self.received = (self.received + checksum([weight])) % CHECKSUMS
            yield name, weight

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        self.failure = ""
        try:
            yield
        except Exception as error:
            self.failure = repr(error)
            if not isinstance(error, BroadcastAborted):
                logging.getLogger(__name__).exception("A vLLM worker failed in the weight sync.")


class WorkerExtension:
    """The methods that the engine calls by `collective_rpc`. vLLM adds this class to its worker's bases."""

    model_runner: Any
    model_config: Any
    rank: int
    weight_transfer_engine: ChannelTransfer

    def transfer_failure(self) -> str:
        """Describes the error of the last join or update, or returns an empty string."""
        return self.weight_transfer_engine.failure

    def transfer_report(self) -> Report:
        """Returns what this worker has received in the last update, and its terms of the replica's checksum."""
        transfer = self.weight_transfer_engine
        weights = held_weights(self.model_runner.get_model(), self.rank)
        terms = {name: describe(weight.to(self.model_config.dtype)) for name, weight in weights}
        return Report(received=transfer.received, terms=terms, unwritten=transfer.unwritten or [])

    def adapter_checksum(self, identity: int) -> int:
        """Returns the checksum of an adapter's A matrices, in the layers that the model has."""
        # vLLM has no public way to read a loaded adapter's weights back.
        manager = self.model_runner.lora_manager._adapter_manager
        return checksum(held_down_projections(manager.get_adapter(identity), manager.modules))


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

"""Both ends of vLLM's own NCCL weight engine. They meet by NCCL's unique id, so that no TCP store is opened."""

import base64
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from counterturn.actors.weight_sync.broadcast import CHECKSUMS, Manifest, Rendezvous, checksum

PACKING = {"buffer_size_bytes": 2**28, "num_buffers": 2}
"""Both ends must cut the stream of weights alike."""
ID_KEY = "nccl-id"


class NcclSender:
    """The learner's end of vLLM's NCCL weight transfer. It has the `send` and `close` of a `Channel`."""

    def __init__(self, rendezvous: Rendezvous, dtype: torch.dtype) -> None:
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        unique_id = bytes(NCCLLibrary().ncclGetUniqueId().internal)
        self._store = rendezvous.store()
        self._dtype = dtype
        self._store.set(ID_KEY, base64.b64encode(unique_id).decode())
        self._group = uid_init_process_group(unique_id, 0, rendezvous.size, torch.cuda.current_device())

    def close(self) -> None:
        """Destroys the NCCL communicator."""
        self._group.destroy()

    def send(self, manifest: Manifest, weights: Iterator[tuple[str, Tensor]]) -> int:
        """Broadcasts the weights in vLLM's packed buffers, and returns the checksum of what was sent."""
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

        sums = []

        def cast(item: tuple[str, Tensor]) -> Tensor:
            weight = item[1].to("cuda", self._dtype)
            sums.append(checksum([weight]))
            return weight

        torch.cuda.synchronize()  # vLLM reads the weights on streams of its own.
        packed_nccl_broadcast_producer(iterator=weights, group=self._group, src=0, post_iter_func=cast, **PACKING)
        torch.cuda.synchronize()
        return sum(sums) % CHECKSUMS


def nccl_membership(rendezvous: Rendezvous, rank: int) -> dict[str, Any]:
    """Waits for the sender's id, and returns what vLLM needs to join. Its workers take the ranks from `rank` on."""
    return {
        "nccl_unique_id_b64": rendezvous.store().get(ID_KEY).decode(),
        "rank_offset": rank,
        "world_size": rendezvous.size,
        "packed": True,
        **{f"packed_{name}": value for name, value in PACKING.items()},
    }


def nccl_update(manifest: Manifest, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the description of the coming weights that vLLM's NCCL engine needs."""
    return {
        "names": [name for name, _ in manifest],
        "shapes": [list(shape) for _, shape in manifest],
        "dtype_names": [str(dtype).removeprefix("torch.")] * len(manifest),
    }

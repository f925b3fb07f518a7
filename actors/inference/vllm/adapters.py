"""The versions of a LoRA adapter in one vLLM engine, which loads each from a folder."""

import asyncio
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from counterturn.actors.weight_sync.broadcast import CHECKSUMS, checksum
from counterturn.learner.model.lora import Lora

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def lora_arguments(lora: Lora, max_lag: int) -> dict[str, Any]:
    """Returns vLLM's engine arguments for LoRA.

    Requests in flight finish on the adapter that they began with. With room for fewer, they could evict the newest.
    """
    rank = min(size for size in VLLM_RANKS if size >= lora.rank)
    return {
        "enable_lora": True,
        "max_loras": max_lag + 1,
        "max_cpu_loras": max_lag + 2,
        "max_lora_rank": rank,
        "enable_mixed_moe_lora_format": True,  # Every family then takes peft's stacked adapters of experts.
    }


class Adapters:
    """Owns the folders of an adapter's versions. A folder stays while it is the newest or a request uses it."""

    def __init__(self, llm: Any, lora: Lora, base: str) -> None:
        self._llm = llm
        self._lora = lora
        self._base = base
        self._folder = tempfile.TemporaryDirectory(prefix="counterturn-adapters-")
        self._newest: Any = None
        self._count = 0
        self._users: Counter[Any] = Counter()

    async def add(self, weights: Mapping[str, Tensor]) -> int:
        """Serves the adapter from now on, and returns a checksum that counts only what vLLM found a layer for."""
        from vllm.lora.request import LoRARequest

        self._count += 1  # Under an id that it has seen, vLLM would serve the old adapter.
        folder = Path(self._folder.name, str(self._count))
        await asyncio.to_thread(self._lora.save, weights, self._base, folder)
        has_experts = any(weight.ndim == 3 for weight in weights.values())
        request = LoRARequest(folder.name, self._count, str(folder), is_3d_lora_weight=has_experts)
        await self._llm.add_lora(request)
        # vLLM scales the second matrix of each pair as it loads it, so only the first can be read back.
        down, *_ = await self._llm.collective_rpc("adapter_checksum", args=(self._count,))
        up = await asyncio.to_thread(checksum, [weight for name, weight in weights.items() if ".lora_B." in name])
        previous, self._newest = self._newest, request
        await self._drop_if_unused(previous)
        return int(down + up) % CHECKSUMS

    @asynccontextmanager
    async def newest(self) -> AsyncIterator[Any]:
        """Yields the `LoRARequest` of the newest adapter, or None before the first.

        Its folder stays meanwhile, since vLLM may evict an adapter and load it again.
        """
        request = self._newest
        self._users[request] += 1
        try:
            yield request
        finally:
            self._users[request] -= 1
            await self._drop_if_unused(request)

    async def _drop_if_unused(self, request: Any) -> None:
        if request and request is not self._newest and not self._users[request]:
            del self._users[request]
            await asyncio.to_thread(shutil.rmtree, request.lora_path)

    def close(self) -> None:
        """Deletes the folders."""
        self._folder.cleanup()

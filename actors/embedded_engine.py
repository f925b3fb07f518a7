"""The engine that needs nothing but transformers."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from counterturn.actors.broadcast import Channel, Manifest, Rendezvous, checksum
from counterturn.actors.decoding import Prefix, decode, prefill
from counterturn.actors.engine import EngineOptions, Reply, Request
from counterturn.learner.models import load_model
from counterturn.learner.tree import shared_length

T = TypeVar("T")

CACHE_BYTES = 2**29
"""The most keys and values in one batch, and the most that are kept between turns."""


class EmbeddedEngine:
    """Each call of `generate` is batched by itself and in its own order, so the same call gives the same bits."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._model = load_model(options.path, options.dtype).to(options.device).requires_grad_(False)
        layers = self._model.model.layers
        self._bytes_per_token = 2 * len(layers) * layers[0].self_attn.k_proj.out_features * options.dtype.itemsize
        self._version = 0
        self._prefixes: dict[str, Prefix] = {}
        self._cached_bytes = 0
        # One thread does all the work, so weights change between batches and never under one.
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(options.threads,))

    async def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return [reply for batch in self._batches(requests) for reply in await self._run(self._generate, batch)]

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._channel = await self._run(Channel, rendezvous, rank, self._options.device, self._options.dtype)

    async def receive(self, manifest: Manifest, version: int) -> int:
        return await self._run(self._receive, manifest, version)

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        batch: list[Request] = []
        longest = 0
        for request in requests:
            length = len(request.prompt) + request.max_tokens
            full = (len(batch) + 1) * max(longest, length) * self._bytes_per_token > CACHE_BYTES
            if batch and (full or _settings(request) != _settings(batch[0])):
                yield batch
                batch, longest = [], 0
            batch.append(request)
            longest = max(longest, length)
        if batch:
            yield batch

    @torch.inference_mode()
    def _generate(self, requests: list[Request]) -> list[Reply]:
        known = [self._recall(request) for request in requests]
        unknown = [request.prompt for request, prefix in zip(requests, known, strict=True) if prefix is None]
        computed = iter(prefill(self._model, unknown) if unknown else ())
        results = decode(self._model, requests, [prefix or next(computed) for prefix in known])
        for request, (_, _, prefix) in zip(requests, results, strict=True):
            self._forget(request.episode)
            self._prefixes[request.episode] = prefix
            self._cached_bytes += prefix.memory.nbytes
        while self._cached_bytes > CACHE_BYTES:
            self._forget(next(iter(self._prefixes)))
        return [
            Reply(ids=ids, logprobs=logprobs, first_version=self._version, last_version=self._version)
            for ids, logprobs, _ in results
        ]

    def _recall(self, request: Request) -> Prefix | None:
        """What is left of the episode's last turn that this prompt begins with."""
        prefix = self._forget(request.episode)
        length = shared_length(prefix.ids, request.prompt[:-1]) if prefix else 0
        return Prefix(prefix.ids[:length], prefix.memory[..., :length, :]) if prefix and length else None

    def _forget(self, episode: str) -> Prefix | None:
        prefix = self._prefixes.pop(episode, None)
        self._cached_bytes -= prefix.memory.nbytes if prefix else 0
        return prefix

    def _receive(self, manifest: Manifest, version: int) -> int:
        for name, weight in self._channel.receive(manifest):
            self._model.get_parameter(name).copy_(weight)
        self._prefixes, self._cached_bytes, self._version = {}, 0, version
        return checksum(self._model.parameters())


def _settings(request: Request) -> tuple[float, int, float]:
    return request.temperature, request.top_k, request.top_p

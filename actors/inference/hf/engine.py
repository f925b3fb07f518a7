"""The embedded engine, which needs nothing but transformers."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch

from counterturn.actors.inference.engine import EngineOptions, GenerationOutput, GenerationRequest, use_threads
from counterturn.actors.inference.hf.decoding import decode
from counterturn.actors.inference.hf.flat_decoding import decode_flat
from counterturn.actors.inference.hf.kv_cache import Prefix, prefill
from counterturn.actors.inference.hf.masking import Masking
from counterturn.actors.inference.hf.prefix_cache import PrefixCache, group_key
from counterturn.actors.inference.hf.request_queue import RequestQueue
from counterturn.actors.inference.hf.weight_layout import large_matrices, ready_to_overwrite, store_by_column
from counterturn.actors.weight_sync.broadcast import CHECKSUMS, Channel, Manifest, Rendezvous, checksum
from counterturn.learner.chat.matching import Matchers
from counterturn.learner.model.loading import load_image_processor, load_model, load_tokenizer, trained_weights
from counterturn.learner.vision.image_tokens import ImageInput, ImageInputs

T = TypeVar("T")

CACHE_BYTES = 2**29
"""The most bytes of KV cache that one batch may use, and the most that are kept between turns."""
PRODUCTS_PER_THREAD = 2 * 10**9
"""A forward pass gets a thread for so many multiplications. With fewer, waking it takes longer than it saves."""
READING_TOKENS = 16
"""Reading the weights from memory takes about as long as multiplying so many tokens by them."""


class EmbeddedEngine:
    """Generates with a transformers model in this process. It owns the weights and a prefix cache.

    A call of `generate` is batched by itself and in its own order, so the same call gives the same bits. Only requests
    that are `mergeable` share batches with those of other calls.
    """

    dead = False

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        model = load_model(options.path, options.dtype).to(options.device)
        if options.lora:
            options.lora.attach(model)
        self._trained = trained_weights(model)
        self._model = model.requires_grad_(False)
        self._matrices = large_matrices(model) if model.forward_path.tree else []
        self._by_column = False
        """Whether all of `_matrices` are stored by column. A weight sync undoes that, and the next batch redoes it."""
        self._bytes_per_token = self._bytes_per_row = 0  # The flat path holds one sequence's cache at a time.
        if model.forward_path.tree:
            with torch.inference_mode():
                (one_token,) = prefill(self._model, [[0, 0]], {})
            self._bytes_per_token = one_token.stem.nbytes
            self._bytes_per_row = one_token.states.nbytes
        self._image_processor = load_image_processor(options.path, options.images)
        self._matchers = cache(lambda: Matchers(load_tokenizer(options.path)))
        self._encoded: dict[int, ImageInput] = {}
        """The encoded images, newest last. They outlast a weight sync, since the image encoder is not trained."""
        self._size = model.num_parameters()
        self._version = 0
        self._intact = True
        """It is False from the start of a weight sync until one succeeds."""
        self._updated = asyncio.Event()
        self._cache = PrefixCache()
        # One thread does all the work, so weights change between batches and never under one.
        self._thread = ThreadPoolExecutor(1, initializer=use_threads, initargs=(1,))
        self._queue = RequestQueue(self._batches, self._compute_when_intact)

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        with self._cache.expecting(requests):
            if all(request.mergeable for request in requests):
                return await self._queue.generate(requests)
            return [reply for batch in self._batches(requests) for reply in await self._compute_when_intact(batch)]

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._channel = await asyncio.to_thread(Channel, rendezvous, rank, self._options.transport, self._options.dtype)

    async def receive(self, manifest: Manifest, version: int) -> int:
        held = await self._run(self._receive, manifest, version)
        self._updated.set()
        self._updated = asyncio.Event()
        return held

    async def sleep(self) -> None:
        """Drops the prefix cache and frees torch's cached GPU memory. The weights stay where they are."""
        await self._run(self._cache.clear)
        await self._run(torch.cuda.empty_cache)

    async def wake(self) -> None:
        pass

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _compute_when_intact(self, batch: list[GenerationRequest]) -> list[GenerationOutput]:
        """Computes a batch. After a weight sync that failed halfway, it first waits for one that succeeds."""
        while True:
            updated = self._updated
            if replies := await self._run(self._compute, batch):
                return replies
            await updated.wait()

    def _compute(self, batch: list[GenerationRequest]) -> list[GenerationOutput]:
        """Returns a batch's outputs, or none while the weights are not intact."""
        if not self._intact:
            return []
        if not self._by_column:
            store_by_column(self._matrices)
            self._by_column = True
        # The cache may have lost stems since the batch was cut, and then the batch no longer fits.
        return [reply for part in self._batches(batch) for reply in self._generate(part)]

    def _batches(self, requests: Sequence[GenerationRequest]) -> Iterator[list[GenerationRequest]]:
        """Cuts the requests, in their order, into batches that share sampling settings and fit in `CACHE_BYTES`."""
        start = 0
        while start < len(requests):
            end = start + self._count_fitting(requests[start:])
            yield list(requests[start:end])
            start = end

    def _count_fitting(self, requests: Sequence[GenerationRequest]) -> int:
        """Returns how many of the first requests make a batch, which is at least one. A shared stem counts once."""
        stems: dict[object, Prefix | None] = {}  # It holds the prefixes, so that no `id` is used twice.
        longest_stem = longest_tail = 0
        for count, request in enumerate(requests):
            prefix = self._cache.find(request)
            stems[id(prefix.stem) if prefix else tuple(request.prompt)] = prefix
            stem = prefix.stem.shape[3] if prefix else len(request.prompt) - 1
            longest_stem = max(longest_stem, stem)
            longest_tail = max(longest_tail, len(request.prompt) - stem + request.max_tokens)
            tokens = len(stems) * longest_stem + (count + 1) * longest_tail
            full = tokens * self._bytes_per_token + (count + 1) * self._bytes_per_row > CACHE_BYTES
            if count and (full or request.sampling_settings != requests[0].sampling_settings):
                return count
        return len(requests)

    @torch.inference_mode()
    def _generate(self, requests: list[GenerationRequest]) -> list[GenerationOutput]:
        if not self._model.forward_path.tree:
            self._use_threads_for(max(len(request.prompt) for request in requests))
            return [
                decode_flat(self._model, request, Masking([request], self._matchers), self._version)
                for request in requests
            ]
        known = [self._cache.take(request) for request in requests]
        unknown = [request.prompt for request, prefix in zip(requests, known, strict=True) if prefix is None]
        image_inputs = self._pictures(requests)
        self._use_threads_for(sum(map(len, unknown)))
        computed = iter(prefill(self._model, unknown, image_inputs) if unknown else ())
        prefixes = [prefix or next(computed) for prefix in known]
        masking = Masking(requests, self._matchers)

        def before_pass(tokens: int) -> None:
            unencoded = sum(image.count for image in image_inputs.values() if image.features is None)
            self._use_threads_for(tokens + unencoded)

        results = decode(self._model, requests, prefixes, image_inputs, masking, self._version, before_pass)
        for request, hit, prefix in zip(requests, known, prefixes, strict=True):
            if request.mergeable and not hit:  # The group's other episodes may bring this prompt in a later batch.
                self._cache.put(group_key(request), prefix)
        for request, (_, prefix) in zip(requests, results, strict=True):
            self._cache.put(request.episode, prefix)
        self._cache.trim(CACHE_BYTES)
        cached = (len(prefix.ids) if prefix else 0 for prefix in known)
        return [replace(reply, cached_tokens=count) for (reply, _), count in zip(results, cached, strict=True)]

    def _pictures(self, requests: list[GenerationRequest]) -> ImageInputs:
        """Returns the requests' processed images, and keeps earlier images' features as far as `CACHE_BYTES` allows."""
        if not self._image_processor:
            return {}
        images = {name: image for request in requests for name, image in request.images.items()}
        image_inputs = self._image_processor.image_inputs(images)
        kept = {}
        room = CACHE_BYTES
        for key, picture in reversed(self._encoded.items()):
            if (
                key not in image_inputs
                and picture.features is not None
                and (room := room - picture.features.nbytes) >= 0
            ):
                kept[key] = picture
        self._encoded = dict(reversed(kept.items())) | image_inputs
        return image_inputs

    def _use_threads_for(self, tokens: int) -> None:
        products = (READING_TOKENS + tokens) * self._size
        count = min(self._options.threads, 1 + products // PRODUCTS_PER_THREAD)
        if count != torch.get_num_threads():
            use_threads(count)

    def _receive(self, manifest: Manifest, version: int) -> int:
        self._intact = self._by_column = False
        ready_to_overwrite(self._trained[name] for name, _ in manifest)
        sums = {}
        dtype = self._options.dtype  # Some families, such as ERNIE, hold a few weights in float32 whatever this is.
        for name, weight in self._channel.receive(manifest, self._trained):
            # Nothing is copied where it arrived in place, and it is summed while the processor's cache holds it.
            sums[name] = checksum([self._trained[name].copy_(weight).to(dtype)])
        self._cache.clear()
        self._version = version
        self._intact = True
        missed = (weight.to(dtype) for name, weight in self._trained.items() if name not in sums)
        return (sum(sums.values()) + checksum(missed)) % CHECKSUMS

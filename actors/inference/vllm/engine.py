"""The engine on vLLM's `AsyncLLM`, which runs the model in a child process."""

import asyncio
import multiprocessing
import os
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from counterturn.actors.inference.engine import EngineOptions, GenerationOutput, GenerationRequest
from counterturn.actors.inference.vllm.adapters import Adapters
from counterturn.actors.inference.vllm.checksums import HeldChecksum
from counterturn.actors.inference.vllm.images import ImagePrompts
from counterturn.actors.inference.vllm.launch import start_llm
from counterturn.actors.inference.vllm.names import PublishedNames
from counterturn.actors.inference.vllm.watchdog import Watchdog
from counterturn.actors.weight_sync.broadcast import BroadcastAborted, Channel, Manifest, Rendezvous
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.files import adapter_base, split_revision
from counterturn.learner.model.loading import load_image_processor
from counterturn.learner.training.export import write_merged

ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # A replica is on one host. Without these, vLLM finds its address through a public DNS server's and listens on it.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # A fork would inherit the locks of this process's other threads.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}

CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The scheduler and the model then share one child. A second is there only to bind threads, and is slow to start.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Even an eager engine compiles part of its sampler, which is slow and needs a C++ compiler.
    "TORCH_COMPILE_DISABLE": "1",
}

NO_FORCED_GRAMMAR = (
    "vLLM cannot score given tokens under a grammar, and a credit method asks for the frozen policy's "
    "log-probabilities of a constrained reply. Set credit.cvt.pccc.paired=true, or rollout.engine=embedded."
)


class VllmEngine:
    """An `Engine` that owns one `AsyncLLM` and its child processes. Requests in flight go on across a weight sync.

    vLLM reads its settings from this process's environment, some on import, so the constructor first changes that.
    """

    def __init__(self, options: EngineOptions) -> None:
        on_cpu = options.device == "cpu"
        for name, value in (ENVIRONMENT | CPU_ENVIRONMENT if on_cpu else ENVIRONMENT).items():
            os.environ.setdefault(name, value)
        os.environ["OMP_NUM_THREADS"] = str(options.threads)

        name, revision = split_revision(options.path)
        if adapter_base(options.path):  # vLLM starts from whole weights only.
            self._merged = tempfile.TemporaryDirectory(prefix="counterturn-")
            name, revision = self._merged.name, None
            write_merged(options.path, options.dtype, Path(name))
        image_processor = load_image_processor(options.path, options.images)
        self._options = options
        others = set(multiprocessing.active_children())
        self._llm = start_llm(options, name, revision, sees_images=image_processor is not None)
        self._children = set(multiprocessing.active_children()) - others
        self._workers = [
            process for child in self._children for process in psutil.Process(child.pid).children(recursive=True)
        ]
        # The engine's core answers `is_paused` between two of its steps, also while it is paused or asleep.
        processes = [*(psutil.Process(child.pid) for child in self._children), *self._workers]
        self._watchdog = Watchdog(self._llm.is_paused, processes, options.patience)
        self._adapters = Adapters(self._llm, options.lora, options.path) if options.lora else None
        self._adapter_names = PublishedNames(name, revision) if options.lora else None
        self._checksum = HeldChecksum()
        self._images = ImagePrompts(self._llm, image_processor, options.dtype) if image_processor else None
        self._version = 0
        self._updates = 0
        self._serving = asyncio.Event()
        self._serving.set()

    @property
    def dead(self) -> bool:
        return bool(self._llm.errored)

    async def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        return await asyncio.gather(*map(self._reply, requests))

    async def _reply(self, request: GenerationRequest) -> GenerationOutput:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        if request.forced and request.grammar:
            raise RunError(NO_FORCED_GRAMMAR)
        sampling = SamplingParams(
            max_tokens=1 if request.forced else request.max_tokens,
            stop_token_ids=list(request.stops),
            ignore_eos=True,
            seed=request.seed,
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            logprobs=None if request.forced else request.top_logprobs,  # beside the sampled token
            # The last forced token stays out of the prompt, which might otherwise leave no room for a reply.
            logprob_token_ids=list(request.forced[-1:]) or None,
            prompt_logprobs=0 if request.forced else None,
            structured_outputs=StructuredOutputsParams(grammar=request.grammar) if request.grammar else None,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=len(request.prompt) if request.routes_from is None else request.routes_from,
        )
        await self._serving.wait()
        first_version, output = self._version, await self._output(request, sampling)
        if request.images and output.outputs[0].finish_reason == "error":  # The engine has dropped an image's pixels.
            output = await self._output(request, sampling, resend=True)
        [completion] = output.outputs
        # A reply that takes its grammar past one of llguidance's limits ends in an error, and counts as cut.
        if completion.finish_reason not in ("stop", "length") and not (request.grammar and completion.token_ids):
            raise RuntimeError(f"vLLM ended a reply in episode {request.episode} with {completion.finish_reason!r}.")
        last_version = first_version if self._adapters else self._version
        reply = GenerationOutput(
            ids=list(completion.token_ids),
            logprobs=[],
            first_version=first_version,
            last_version=last_version,
            cached_tokens=output.num_cached_tokens,
            routed_experts=None if request.routes_from is None else completion.routed_experts,
        )
        return _forced(reply, request, output) if request.forced else _drawn(reply, request, completion.logprobs)

    async def _output(self, request: GenerationRequest, sampling: Any, resend: bool = False) -> Any:
        from vllm.inputs import tokens_input

        # A version's number can come again with other weights, so the salt also counts updates.
        salt = f"{self._version}.{self._updates}"
        whole = replace(request, prompt=[*request.prompt, *request.forced[:-1]])
        async with self._adapters.newest() if self._adapters else nullcontext() as adapter:
            if self._images and min(whole.prompt) < 0:
                prompt = await self._images.prompt(whole, salt, resend)
            else:
                prompt = tokens_input(whole.prompt, cache_salt=salt)
            [output] = [
                item async for item in self._llm.generate(prompt, sampling, uuid.uuid4().hex, lora_request=adapter)
            ]
        return output

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        if self._adapters:
            self._channel = await asyncio.to_thread(Channel, rendezvous, rank, "gloo", self._options.dtype)
            return
        rendezvous.require_folder()
        membership = {"rendezvous": asdict(rendezvous), "rank": rank, "transport": self._options.transport}
        with self._watchdog.excused():
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(membership))
        await self._require_no_failure()

    async def receive(self, manifest: Manifest, version: int) -> int:
        if self._adapters and self._adapter_names:
            weights = self._adapter_names.convert(self._channel.receive(manifest))
            held = await self._adapters.add(await asyncio.to_thread(dict, weights))
        else:
            held = await self._load(manifest)
        self._version = version
        self._updates += 1
        if not self._adapters:
            await self._llm.resume_generation()
            self._serving.set()
        return held

    async def _load(self, manifest: Manifest) -> int:
        """Pauses generation, loads the broadcast weights, and returns their checksum. The caller resumes it."""
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        self._serving.clear()
        # Clearing the cache would make every request in flight compute its context again.
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        await self._llm.start_weight_update()
        with self._watchdog.excused():
            await self._llm.update_weights(WeightTransferUpdateRequest({"manifest": manifest}))
        await self._llm.finish_weight_update()
        await self._require_no_failure()
        return self._checksum.after_update(await self._llm.collective_rpc("transfer_report"), manifest)

    async def _require_no_failure(self) -> None:
        """Raises the error that a worker has met as it joined or received a broadcast, if any has."""
        failures = [failure for failure in await self._llm.collective_rpc("transfer_failure") if failure]
        for failure in failures:
            if failure != repr(BroadcastAborted()):
                raise RuntimeError(f"A vLLM worker failed in the weight sync: {failure}")
        if failures:
            raise BroadcastAborted

    async def sleep(self) -> None:
        """Puts vLLM to sleep at level 1, which keeps the weights in host memory: a sync may bring only an adapter."""
        await self._llm.sleep(level=1)

    async def wake(self) -> None:
        await self._llm.wake_up()

    async def close(self) -> None:
        self._watchdog.close()
        await asyncio.to_thread(self._llm.shutdown)
        # vLLM kills a child that is slow to stop, and that child's workers, but does not wait for their end.
        for child in self._children:
            await asyncio.to_thread(child.join)
        # The limit is for a container with no init, where a killed worker stays a zombie.
        await asyncio.to_thread(psutil.wait_procs, self._workers, timeout=10)
        if self._adapters:
            self._adapters.close()


def _drawn(reply: GenerationOutput, request: GenerationRequest, flat: Any) -> GenerationOutput:
    """Adds a sampled reply's log-probabilities. Each position in `flat` has the sampled token, then the likeliest."""
    places = [
        slice(start + 1, start + 1 + request.top_logprobs) for start in flat.start_indices if request.top_logprobs
    ]
    return replace(
        reply,
        # At temperature 0 the token was certain, though vLLM reports its chance at 1.
        logprobs=[flat.logprobs[start] if request.temperature else 0.0 for start in flat.start_indices],
        top_ids=[flat.token_ids[span] for span in places],
        top_logprobs=[flat.logprobs[span] for span in places],
    )


def _forced(reply: GenerationOutput, request: GenerationRequest, output: Any) -> GenerationOutput:
    """Returns the forced tokens with their log-probabilities: from the prompt's, and for the last from the output's."""
    places = [*map(output.prompt_logprobs.__getitem__, range(len(request.prompt), len(output.prompt_logprobs)))]
    pairs = zip([*places, output.outputs[0].logprobs[0]], request.forced, strict=True)
    return replace(reply, ids=list(request.forced), logprobs=[place[token].logprob for place, token in pairs])

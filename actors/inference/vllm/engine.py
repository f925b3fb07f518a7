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
from transformers import AutoConfig

from counterturn.actors.inference.engine import EngineOptions, GenerationOutput, GenerationRequest
from counterturn.actors.inference.vllm.adapters import Adapters, lora_arguments
from counterturn.actors.inference.vllm.images import ImagePrompts, image_arguments
from counterturn.actors.inference.vllm.watchdog import Watchdog
from counterturn.actors.weight_sync.broadcast import CHECKSUMS, Channel, Manifest, Rendezvous
from counterturn.actors.weight_sync.vllm_nccl import nccl_membership, nccl_update
from counterturn.envs.core.errors import InputError
from counterturn.learner.losses.policy import MAX_TOP
from counterturn.learner.model.files import adapter_base, split_revision
from counterturn.learner.model.loading import load_image_processor, write_merged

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

RECURRENT_REQUESTS = 128
"""How many requests run at once on a model with recurrent layers. On a GPU, vLLM refuses to start unless its cache
holds a recurrent state for each, and its default of 1,024 on an H100 would take 16 GiB with Qwen3.5-9B."""


class VllmEngine:
    """An `Engine` that owns one `AsyncLLM` and its child processes. Requests in flight go on across a weight sync.

    vLLM reads its settings from this process's environment, so the constructor changes that.
    """

    def __init__(self, options: EngineOptions) -> None:
        on_cpu = options.device == "cpu"
        for name, value in (ENVIRONMENT | CPU_ENVIRONMENT if on_cpu else ENVIRONMENT).items():
            os.environ.setdefault(name, value)
        os.environ["OMP_NUM_THREADS"] = str(options.threads)

        # vLLM reads some of those settings on import.
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        if current_platform.device_type != options.device:
            found = current_platform.device_type or "no device"
            raise InputError(f"The engine is to run on {options.device}, but the installed vLLM finds {found}.")
        name, revision = split_revision(options.path)
        if adapter_base(options.path):  # vLLM starts from whole weights only.
            self._merged = tempfile.TemporaryDirectory(prefix="counterturn-")
            name, revision = self._merged.name, None
            write_merged(options.path, options.dtype, Path(name))
        config = AutoConfig.from_pretrained(name, revision=revision)
        if on_cpu:
            _import_architectures(config.architectures or ())
        image_processor = load_image_processor(options.path, options.images)
        # Where the learner loads a language model alone, vLLM keeps it under another name.
        text_only = hasattr(config, "vision_config") and not image_processor
        self._options = options
        self._body = "model.language_model." if text_only else "model."
        recurrent = "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())
        arguments = AsyncEngineArgs(
            model=name,
            revision=revision,
            tokenizer_revision=revision,
            dtype=str(options.dtype).removeprefix("torch."),
            max_model_len=options.max_context,
            max_num_seqs=RECURRENT_REQUESTS if recurrent else None,
            skip_tokenizer_init=not image_processor,  # It sizes its buffers for images with the whole processor.
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            enforce_eager=on_cpu,
            max_logprobs=MAX_TOP,
            language_model_only=text_only,
            **(image_arguments(options.images) if image_processor else {}),
            tensor_parallel_size=options.tensor_parallel,
            distributed_executor_backend="mp" if options.tensor_parallel > 1 else None,
            gpu_memory_utilization=options.gpu_memory,
            enable_sleep_mode=options.sleeps and not on_cpu,
            weight_transfer_config=WeightTransferConfig(
                backend="nccl" if options.transport == "vllm" else "counterturn"
            ),
            worker_extension_cls="counterturn.actors.inference.vllm.worker_extension.WorkerExtension",
            disable_log_stats=True,
            use_tqdm_on_load=False,
            **(lora_arguments(options.lora, options.max_lag) if options.lora else {}),
        )
        others = set(multiprocessing.active_children())
        # This context sizes batches for throughput on the device that is found.
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)
        self._children = set(multiprocessing.active_children()) - others
        self._workers = [
            process for child in self._children for process in psutil.Process(child.pid).children(recursive=True)
        ]
        # The engine's core answers `is_paused` between two of its steps, also while it is paused or asleep.
        processes = [*(psutil.Process(child.pid) for child in self._children), *self._workers]
        self._watchdog = Watchdog(self._llm.is_paused, processes, options.patience)
        self._adapters = Adapters(self._llm, options.lora, options.path) if options.lora else None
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
        from vllm.sampling_params import RequestOutputKind, SamplingParams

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
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        await self._serving.wait()
        first_version, output = self._version, await self._output(request, sampling)
        if request.images and output.outputs[0].finish_reason == "error":  # The engine has dropped an image's pixels.
            output = await self._output(request, sampling, resend=True)
        [completion] = output.outputs
        if completion.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a reply in episode {request.episode} with {completion.finish_reason!r}.")
        last_version = first_version if self._adapters else self._version
        reply = GenerationOutput(
            ids=list(completion.token_ids),
            logprobs=[],
            first_version=first_version,
            last_version=last_version,
            cached_tokens=output.num_cached_tokens,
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
        if self._options.transport == "vllm":
            await self._llm.shutdown_weight_transfer_engine()  # An earlier group would keep its buffers on the GPU.
            membership = await asyncio.to_thread(nccl_membership, rendezvous, rank)
        else:
            membership = {"rendezvous": asdict(rendezvous), "rank": rank}
        with self._watchdog.excused():
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(membership))

    async def receive(self, manifest: Manifest, version: int) -> int:
        manifest = [(name.replace("model.", self._body, 1), shape) for name, shape in manifest]
        if self._adapters:
            held = await self._adapters.add(await asyncio.to_thread(dict, self._channel.receive(manifest)))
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

        over_channel = self._options.transport != "vllm"
        update = {"manifest": manifest} if over_channel else nccl_update(manifest, self._options.dtype)
        self._serving.clear()
        # Clearing the cache would make every request in flight compute its context again.
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        await self._llm.start_weight_update()
        with self._watchdog.excused():
            await self._llm.update_weights(WeightTransferUpdateRequest(update))
        await self._llm.finish_weight_update()
        return int(sum(await self._llm.collective_rpc("held_checksum"))) % CHECKSUMS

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


def _import_architectures(names: Sequence[str]) -> None:
    """Registers the model's class in this process.

    vLLM would otherwise inspect it in one more process, to keep CUDA out of this one, and that is slow to start.
    """
    from vllm import ModelRegistry

    for name in names:
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())

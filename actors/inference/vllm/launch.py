"""Chooses vLLM's engine arguments, and starts its `AsyncLLM`."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig

from counterturn.actors.inference.engine import EngineOptions
from counterturn.actors.inference.vllm.adapters import lora_arguments
from counterturn.actors.inference.vllm.images import image_arguments
from counterturn.envs.core.errors import InputError
from counterturn.learner.options.loss import MAX_TOP

RECURRENT_REQUESTS = 128
"""How many requests run at once on a model with recurrent layers. On a GPU, vLLM refuses to start unless its cache
holds a recurrent state for each, and its default of 1,024 on an H100 would take 16 GiB with Qwen3.5-9B."""


def start_llm(options: EngineOptions, name: str, revision: str | None, sees_images: bool) -> Any:
    """Starts vLLM on the model `name`. It reports the experts of each token if the options ask, and it can."""
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    if current_platform.device_type != options.device:
        found = current_platform.device_type or "no device"
        raise InputError(f"The engine is to run on {options.device}, but the installed vLLM finds {found}.")
    arguments = _arguments(options, name, revision, sees_images)
    context = UsageContext.LLM_CLASS  # It sizes batches for throughput on the device that is found.

    def configure(**more: Any) -> Any:
        return AsyncEngineArgs(**arguments, **more).create_engine_config(context)

    def start(config: Any) -> Any:
        return AsyncLLM.from_vllm_config(config, usage_context=context, disable_log_stats=True)

    config = configure()
    if config.model_config.is_moe and options.lora and options.device == "cpu":
        raise InputError("vLLM has no CPU kernel for LoRA on a mixture of experts. Set rollout.engine=embedded.")
    if options.routed_experts and config.model_config.is_moe and config.use_v2_model_runner:
        try:
            return start(configure(enable_return_routed_experts=True))
        except (RuntimeError, ValueError) as error:  # Only its workers know whether their kernels can report them.
            logging.getLogger(__name__).warning(
                f"vLLM did not start with enable_return_routed_experts, and is started without: {error}"
            )
    return start(config)


def _arguments(options: EngineOptions, name: str, revision: str | None, sees_images: bool) -> dict[str, Any]:
    from vllm.config import StructuredOutputsConfig, WeightTransferConfig

    on_cpu = options.device == "cpu"
    config = AutoConfig.from_pretrained(name, revision=revision)
    if on_cpu:
        _import_architectures(config.architectures or ())
    recurrent = "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())
    return dict(
        model=name,
        revision=revision,
        tokenizer_revision=revision,
        dtype=str(options.dtype).removeprefix("torch."),
        max_model_len=options.max_context,
        max_num_seqs=RECURRENT_REQUESTS if recurrent else None,
        # It sizes its buffers for images with the whole processor.
        skip_tokenizer_init=not (sees_images or options.grammars),
        # The learner computes a grammar's masks again, with this library and transformers' tokenizer.
        structured_outputs_config=StructuredOutputsConfig(backend="guidance"),
        tokenizer_mode="hf" if options.grammars else "auto",
        generation_config="vllm",
        logprobs_mode="processed_logprobs",
        enable_prefix_caching=True,
        enforce_eager=on_cpu,
        max_logprobs=MAX_TOP,
        language_model_only=hasattr(config, "vision_config") and not sees_images,
        **(image_arguments(options.images) if sees_images else {}),
        tensor_parallel_size=options.tensor_parallel,
        distributed_executor_backend="mp" if options.tensor_parallel > 1 else None,
        gpu_memory_utilization=options.gpu_memory,
        enable_sleep_mode=options.sleeps and not on_cpu,
        weight_transfer_config=WeightTransferConfig(backend="counterturn"),
        worker_extension_cls="counterturn.actors.inference.vllm.worker_extension.WorkerExtension",
        disable_log_stats=True,
        use_tqdm_on_load=False,
        **(lora_arguments(options.lora, options.max_lag) if options.lora else {}),
    )


def _import_architectures(names: Sequence[str]) -> None:
    """Registers the model's class in this process.

    vLLM would otherwise inspect it in one more process, to keep CUDA out of this one, and that is slow to start.
    """
    from vllm import ModelRegistry

    for name in names:
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())

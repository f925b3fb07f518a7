"""Patches vLLM's CPU build, inside its worker process. A worker on a GPU never imports this module.

The patches replace internals of vLLM, which has no setting for any of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers import utils as gemm
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.worker.cpu_model_runner import CPUModelRunner


def patch_cpu_build() -> None:
    """Applies the patches. It must run once, before vLLM builds the model."""
    # vLLM would multiply by packed copies of the weights. No checksum can read those, and a tied head would keep its
    # old copy after an update.
    gemm.dispatch_cpu_unquantized_gemm = _use_plain_linear

    # vLLM packs the experts for their kernel only at its start. After an update, the kernel would read plain weights
    # as packed ones, which no checksum can show.
    UnquantizedFusedMoEMethod.process_weights_after_loading = _prepare_experts

    # After each chunk of a chunked prefill, vLLM winds the request's random generator back. A CPU's generator cannot
    # be wound back, and the engine would die.
    CPUModelRunner._bookkeeping_sync = _without_generators(CPUModelRunner._bookkeeping_sync)


def _use_plain_linear(layer: Any, remove_weight: bool, prepare: Any = gemm.dispatch_cpu_unquantized_gemm) -> None:
    if layer.weight.ndim == 2:
        layer.cpu_linear = torch.nn.functional.linear
    else:  # A convolution, which is reordered in place.
        prepare(layer, remove_weight)


def _prepare_experts(
    method: Any, layer: Any, prepare: Any = UnquantizedFusedMoEMethod.process_weights_after_loading
) -> None:
    is_update = method.moe_kernel is not None
    prepare(method, layer)
    if is_update:
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _without_generators(bookkeeping: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(runner: Any, *arguments: Any, **keywords: Any) -> Any:
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return bookkeeping(runner, *arguments, **keywords)
        finally:
            runner.input_batch.generators = generators

    return wrapped

"""Patches vLLM's CPU build, inside its worker process. A worker on a GPU never imports this module.

Both patches replace internals of vLLM, which has no setting for either.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers import utils as gemm
from vllm.v1.worker.cpu_model_runner import CPUModelRunner


def patch_cpu_build() -> None:
    """Applies the patches. It must run once, before vLLM builds the model."""
    # vLLM would multiply by packed copies of the weights. No checksum can read those, and a tied head would keep its
    # old copy after an update.
    gemm.dispatch_cpu_unquantized_gemm = _use_plain_linear

    # After each chunk of a chunked prefill, vLLM winds the request's random generator back. A CPU's generator cannot
    # be wound back, and the engine would die.
    CPUModelRunner._bookkeeping_sync = _without_generators(CPUModelRunner._bookkeeping_sync)


def _use_plain_linear(layer: Any, remove_weight: bool, prepare: Any = gemm.dispatch_cpu_unquantized_gemm) -> None:
    if layer.weight.ndim == 2:
        layer.cpu_linear = torch.nn.functional.linear
    else:  # A convolution, which is reordered in place.
        prepare(layer, remove_weight)


def _without_generators(bookkeeping: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(runner: Any, *arguments: Any, **keywords: Any) -> Any:
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return bookkeeping(runner, *arguments, **keywords)
        finally:
            runner.input_batch.generators = generators

    return wrapped

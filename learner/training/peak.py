"""Finds how many FLOPs a second a rank's device can do, which is the denominator of the model FLOPs utilisation."""

import re
import time
from collections.abc import Callable
from functools import cache

import psutil
import torch

BFLOAT16_TERAFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "H[128]00|GH200": 989,
    "H20": 148,
    "A[18]00": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10": 125,
}
"""NVIDIA's figures for dense products, by the first pattern that matches whole words of a GPU's name."""
MEASURED_SECONDS = 0.02
CPU_SIZE = 512
GPU_SIZE = 4096


def peak_flops(device: str, dtype: torch.dtype, threads: int) -> float:
    """Returns a GPU's published FLOPs a second in this type, or else the measured speed of a matrix product."""
    if device == "cpu":
        return _core_flops(dtype) * min(threads, psutil.cpu_count(logical=False) or threads)
    return published_flops(torch.cuda.get_device_name(), dtype) or _gpu_flops(dtype)


def published_flops(name: str, dtype: torch.dtype) -> float | None:
    """Returns the FLOPs a second of the GPU with this name, or None if they are not listed, as for a MIG slice."""
    if dtype != torch.bfloat16 or "MIG" in name:
        return None
    return next((1e12 * rate for gpu, rate in BFLOAT16_TERAFLOPS.items() if re.search(rf"\b({gpu})\b", name)), None)


@cache
def _core_flops(dtype: torch.dtype) -> float:
    """Measures one core in processor time, which the other processes of a run that is starting do not disturb."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _product_flops(torch.ones(CPU_SIZE, CPU_SIZE, dtype=dtype), time.thread_time)
    finally:
        torch.set_num_threads(threads)


def _gpu_flops(dtype: torch.dtype) -> float:
    def clock() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    return _product_flops(torch.ones(GPU_SIZE, GPU_SIZE, dtype=dtype, device="cuda"), clock)


def _product_flops(square: torch.Tensor, clock: Callable[[], float]) -> float:
    out = square @ square  # The first product also prepares the library.
    began = clock()
    products = 0
    while (seconds := clock() - began) < MEASURED_SECONDS or not products:
        torch.mm(square, square, out=out)
        products += 1
    return 2 * square.numel() * len(square) * products / seconds

"""Asks this machine or a cluster's nodes how much memory their GPUs have, which Ray does not report."""

import subprocess
from contextlib import suppress

import torch

from counterturn.cluster.planning.memory_fit import PlanMemory
from counterturn.cluster.planning.plan import Plan
from counterturn.envs.core.errors import InputError

ANSWER_SECONDS = 60
"""How long the nodes get to answer. The GPUs of one that does not are left out."""


def require_gpu_memory(plan: Plan) -> list[str]:
    """Raises `InputError` if the plan will not fit the GPUs that are there, and returns warnings if it may not.

    A resumed run only gets warnings. The estimate is of the worst case, and such a run must keep most of its keys.
    """
    sizes = gpu_sizes(plan)
    try:
        return PlanMemory(plan).require_fit(sizes) if sizes else []
    except InputError as error:
        if not plan.resumed:
            raise
        return [str(error)]


def gpu_sizes(plan: Plan) -> list[int]:
    """Returns the bytes of each GPU that the plan might be placed on, as far as they can be found."""
    if plan.placement.device != "cuda":
        return []
    if plan.on_cluster:
        return _cluster_sizes()
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def _cluster_sizes() -> list[int]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # It is defined here so that Ray sends its code, and a node need not import torch to run it.
    def ask_driver() -> list[int]:
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        try:
            answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=ANSWER_SECONDS).stdout
        except (OSError, subprocess.SubprocessError):
            return []
        return [int(line) * 2**20 for line in answer.split() if line.isdigit()]

    nodes = ray.nodes() if ray.is_initialized() else []
    # The task reserves nothing, so it also runs on a node whose GPUs are busy.
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(ask_driver)
    calls = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for node in nodes
        if node["Alive"] and node["Resources"].get("GPU")
    ]
    sizes: list[int] = []
    for call in ray.wait(calls, num_returns=len(calls), timeout=ANSWER_SECONDS)[0] if calls else ():
        with suppress(ray.exceptions.RayError):  # The node has gone since.
            sizes += ray.get(call)
    return sizes

"""Which devices the learner and the replicas take, and how weights travel between them."""

from dataclasses import dataclass

import torch

from counterturn.actors.broadcast import Transport
from counterturn.cluster.options import Recipe
from counterturn.envs.errors import require

GPU_MEMORY = {False: 0.85, True: 0.4}
"""vLLM's share of a GPU of its own, where an update needs the rest, and of one that holds the learner too."""


@dataclass(frozen=True, kw_only=True)
class Placement:
    device: str
    shared: bool
    """Whether one rank and one replica take turns on one device."""
    max_lag: int
    rank_gpus: float
    replica_gpus: float
    gpu_memory: float
    transport: Transport
    receivers: int
    """Processes of each replica that join the weight broadcast."""


def choose_device(recipe: Recipe, gpus: int, needed_for: str) -> str:
    present = torch.cuda.device_count()
    if recipe.device == "cpu" or (recipe.device == "auto" and not present):
        return "cpu"
    require(
        gpus <= present,
        f"This needs {gpus} GPUs ({needed_for}), and the machine has {present}. Set device=cpu to use none.",
    )
    return "cuda"


def place(recipe: Recipe, *, training: bool) -> Placement:
    rollout, ranks = recipe.rollout, recipe.learner.ranks if training else 0
    single = ranks == rollout.replicas == rollout.tensor_parallel == 1
    require(
        single or not (training and rollout.share_gpu),
        "rollout.share_gpu=true needs learner.ranks, rollout.replicas and rollout.tensor_parallel to be 1.",
    )
    one_gpu = recipe.device != "cpu" and torch.cuda.device_count() == 1
    shared = single and (one_gpu if rollout.share_gpu is None else rollout.share_gpu)
    gpus = 1 if shared else ranks + rollout.replicas * rollout.tensor_parallel
    needs = f"{ranks} learner ranks, and {rollout.replicas} replicas of {rollout.tensor_parallel}"
    device = choose_device(recipe, gpus, "for learner and replica to share" if shared else needs)

    vllm, share = rollout.engine == "vllm", 0 if device == "cpu" else 0.5 if shared else 1
    # NCCL refuses two ranks on one device. An adapter goes to the replica's own process, which writes it for vLLM.
    reloads = vllm and recipe.learner.lora is not None
    return Placement(
        device=device,
        shared=shared,
        max_lag=0 if shared else rollout.max_lag,
        rank_gpus=share,
        replica_gpus=share * rollout.tensor_parallel,
        gpu_memory=rollout.gpu_memory or GPU_MEMORY[shared],
        transport="gloo" if device == "cpu" or shared or reloads else "vllm" if vllm else "nccl",
        receivers=1 if reloads else rollout.tensor_parallel,
    )

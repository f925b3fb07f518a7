"""Hosts a replica or a learner rank in a worker, for the checks of vLLM, its sleep and the weight broadcast."""

import math
import time
from contextlib import suppress
from typing import Any

import torch

from counterturn.actors.inference.actor import Replica
from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.learner.actor import LearnerActor, LearnerActorOptions
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.weight_sync.broadcast import BroadcastAborted, Manifest, Rendezvous, Transport
from counterturn.cluster.planning.placement import GPU_MEMORY
from counterturn.cluster.training.self_check import TOLERANCES
from counterturn.learner.doctor.report import Failed, Figures, require_within
from counterturn.learner.doctor.workload import (
    compute_dtype,
    random_model,
    random_sequences,
    reference_logprobs,
    reference_model,
)
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.tree.prefix_tree import TokenSequence

MODEL_SIZES = {"cpu": (256, 2), "cuda": (2048, 4)}
"""The model's width and layers. On a GPU it has 400 MB of weights, so that their broadcast shows a bandwidth."""
MAX_CONTEXT = 512
REPLY_TOKENS = 32
VLLM_BYTES = 8 * 2**30
"""The GPU memory for vLLM. With its usual share, a model this small would get millions of blocks of KV cache."""
LEAST_FREED = 0.25
"""The share of vLLM's memory that its sleep must free. Its CUDA context, graphs and workspace stay."""

REPLICA = Replica()
RANK = LearnerActor()


def memory_share(device: str) -> float:
    """Returns the share of the GPU that vLLM is to take, which leaves room for a learner beside it."""
    if device == "cpu":
        return GPU_MEMORY[True]
    return min(GPU_MEMORY[True], VLLM_BYTES / torch.cuda.get_device_properties(0).total_memory)


async def start_replica(device: str, kind: str, transport: Transport, sleeps: bool) -> float:
    """Starts an engine on a random model, unless one is running, and returns the seconds that this took."""
    options = EngineOptions(
        path=random_model(*MODEL_SIZES[device]),
        device=device,
        dtype=compute_dtype(device),
        max_context=MAX_CONTEXT,
        threads=torch.get_num_threads(),
        transport=transport,
        gpu_memory=memory_share(device),
        sleeps=sleeps,
    )
    began = time.perf_counter()
    await REPLICA.start(kind, options, False)
    return time.perf_counter() - began


async def check_sampling(device: str) -> float:
    """Holds the replica's log-probabilities to plain transformers', and returns their mean absolute difference."""
    prompts = [sequence.ids.tolist() for sequence in random_sequences(0)[:2]]
    replies = await REPLICA.generate(
        [
            GenerationRequest(episode=str(seed), prompt=prompt, max_tokens=REPLY_TOKENS, stops=(), seed=seed)
            for seed, prompt in enumerate(prompts)
        ]
    )
    sequences = [TokenSequence.of(prompt, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
    with torch.no_grad():
        exact = reference_logprobs(reference_model(random_model(*MODEL_SIZES[device])), sequences)
    gap = (torch.tensor([value for reply in replies for value in reply.logprobs]) - exact).abs().mean().item()
    require_within(gap, TOLERANCES[compute_dtype(device)][0], "The engine's mean log-probability of a token")
    return gap


async def check_sleep(device: str) -> Figures:
    """Has the replica sleep and wake. It must free its memory, and afterwards compute what it did before."""
    free, total = torch.cuda.mem_get_info()
    began = time.perf_counter()
    await REPLICA.sleep()
    freed, taken = (torch.cuda.mem_get_info()[0] - free) / 2**30, memory_share(device) * total / 2**30
    if freed < LEAST_FREED * taken:
        raise Failed(f"Asleep, vLLM freed {freed:.1f} of its {taken:.1f} GiB.")
    await REPLICA.wake()
    values = {"freed_gib": freed, "gib": taken, "seconds": time.perf_counter() - began}
    await check_sampling(device)
    return Figures("frees {freed_gib:.1f} of {gib:.1f} GiB, and is awake again after {seconds:.1f} s", values)


def start_rank(device: str, alone: Rendezvous) -> tuple[Manifest, int]:
    """Starts a learner of one rank on other weights than a replica's. Returns their manifest and their bytes."""
    options = LearnerActorOptions(
        model=ModelOptions(path=random_model(*MODEL_SIZES[device], seed=1)),
        learner=LearnerOptions(),
        loss=LossOptions(),
        methods={},
        temperature=1.0,
        device=device,
        threads=torch.get_num_threads(),
        seed=0,
    )
    manifest = RANK.start(options, 0, alone)
    return manifest, sum(math.prod(shape) for _, shape in manifest) * compute_dtype(device).itemsize


def on_rank(device: str, method: str, *arguments: Any) -> Any:
    """Calls a method of the worker's `LearnerActor`."""
    return getattr(RANK, method)(*arguments)


async def on_replica(device: str, method: str, *arguments: Any) -> Any:
    """Calls a method of the worker's `Replica`."""
    return await getattr(REPLICA, method)(*arguments)


def send_aborted(device: str, manifest: Manifest) -> None:
    """Has the rank begin a broadcast that no replica takes part in, and which has been aborted. It must leave it."""
    with suppress(BroadcastAborted):
        RANK.send(manifest)
        raise Failed("The learner finished a broadcast that no replica took part in.")


async def receive_aborted(device: str, manifest: Manifest) -> None:
    """Has the replica wait for a broadcast that the rank has left, and which has been aborted. It must leave it too."""
    with suppress(BroadcastAborted):
        await REPLICA.receive(manifest, 0)
        raise Failed("The replica finished a broadcast that the learner had left.")


async def close_replica(device: str) -> None:
    """Shuts the worker's engine down, if it has one."""
    with suppress(ActorDied):
        REPLICA.check()
        await REPLICA.close()

"""Checks the learner as a whole: its gradient in bfloat16, its steps, and FSDP2 over all the devices."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.infopo import InfoPO
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.learner.chat.renderer import Chat, set_context
from counterturn.learner.doctor.report import Failed, Figures, Skipped, require_within
from counterturn.learner.doctor.workload import (
    MODEL_TOLERANCES,
    compute_dtype,
    random_model,
    random_sequences,
    reference_logprobs,
    reference_model,
    relative_error,
    seconds_per_call,
)
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions, PolicyOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.distributed import join_ranks
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.sequences import action_sequences
from counterturn.learner.training.step import Learner
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

PRODUCT_SIZES = {"cpu": 128, "cuda": 8192}
"""The side of the matrices whose product is timed."""
ALL_REDUCE_BYTES = {"cpu": 2**23, "cuda": 2**28}
STEPS = 3
LEAST_GAIN = 0.05
"""By how many nats a token the steps must favour rewarded actions. A sound learner gains over 1."""


def check_bfloat16(device: str) -> Figures:
    """Holds the policy's log-probabilities and gradient in bfloat16 to those in float32, and times a matrix product."""
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Failed(
            f"The {torch.cuda.get_device_name()} has no bfloat16.",
            "Use an Ampere or newer GPU. On this one, set model.dtype=float32, which is slow.",
        )
    sequences = random_sequences(0)
    policy = Policy.load(random_model(), device, torch.bfloat16, PolicyOptions(compile=False))
    if policy.flat:  # The checks would then say nothing about the prefix tree.
        reason = policy.model.forward_path.reason
        raise Failed(f"Qwen3 does not take the prefix tree here: {reason}", "Install with deploy/constraints.txt.")
    reference = reference_model(random_model())
    found, exact = policy(TrainPass(sequences)).logprobs, reference_logprobs(reference, sequences)
    found.sum().backward()
    exact.sum().backward()
    tolerance = MODEL_TOLERANCES[torch.bfloat16]
    require_within(relative_error([found - exact.mean().item()], [exact - exact.mean()]), tolerance, "The forward pass")
    require_within(error := _gradient_error(policy, reference), tolerance, "The gradient")

    matrix = torch.randn(size := PRODUCT_SIZES[device], size, device=device, dtype=torch.bfloat16)
    speed = 2 * size**3 / seconds_per_call(lambda: matrix @ matrix.T, device, 20) / 1e12
    text = "gradient within {error:.1e} of float32's" + "; {tflops:.0f} TFLOP/s" * (device == "cuda")
    return Figures(text, {"error": error, "tflops": speed})


def check_learner(device: str) -> Figures:
    """Trains all weights, and then an adapter, on made-up episodes. The rewarded ones must become likelier."""
    path = random_model()
    chat = Chat.load(ModelOptions(path=path))
    group = _made_up_group(chat, reference_model(path))
    gains = {}
    for name, lora_rank in (("all_weights", 0), ("lora", 8)):
        options = LearnerOptions(lr=1e-3, lora_rank=lora_rank, activation_checkpointing=True, compile=False)
        policy = Policy.load(path, device, compute_dtype(device), options)
        learner = Learner(policy, chat, CreditPipeline({"infopo": InfoPO()}), options, LossOptions())
        before = _preference(policy, group)
        for step in range(1, STEPS + 1):
            if learner.step([group], step, STEPS).skipped_updates:
                raise Failed(f"The gradient of step {step} is not finite.")
        gains[name] = _preference(policy, group) - before
        if not gains[name] >= LEAST_GAIN:
            trained = "an adapter" if lora_rank else "all weights"
            raise Failed(f"{STEPS} steps on {trained} favoured the rewarded actions by {gains[name]:.2g} nats a token.")
    text = f"{STEPS} steps favour rewarded actions by " + "{all_weights:.2f} nats a token, and by {lora:.2f} with LoRA"
    return Figures(text, gains)


def check_fusion(device: str) -> Figures:
    """Compiles a model's layers as a run does at its start, which holds them to the plain ones."""
    options = PolicyOptions(lora_rank=8)
    if not options.compiles(device, tree=True):
        raise Skipped("By default the layers are fused only on a GPU.")
    began = time.perf_counter()
    if obstacle := Policy.load(random_model(), device, compute_dtype(device), options).fusion.obstacle:
        raise Failed(f"The layers cannot be fused, because {obstacle}.")
    return Figures(
        "compiled in {seconds:.0f} s, and equal to the plain layers", {"seconds": time.perf_counter() - began}
    )


def check_fsdp(device: str, rank: int, ranks: int, store_file: str, seconds: float) -> Figures:
    """Times an all-reduce, and holds the gradient of a sharded policy to that of one plain model. All ranks call it."""
    path = random_model()  # Within a process group, transformers would write it on rank 0 alone.
    store = dist.FileStore(store_file, ranks)  # type: ignore[attr-defined]
    store.set_timeout(timedelta(seconds=seconds))
    join_ranks(store, rank, ranks, device, seconds)
    bandwidth = _bus_bandwidth(device, rank, ranks)

    dtype = compute_dtype(device)
    # One rank alone uses FSDP only to offload.
    options = PolicyOptions(ranks=ranks, cpu_offload=ranks == 1, activation_checkpointing=True, compile=False)
    policy, reference = Policy.load(path, device, dtype, options), reference_model(path)
    policy(TrainPass(random_sequences(rank % 2))).logprobs.sum().backward()
    for seed in range(2):  # FSDP averages over the ranks.
        share = len(range(seed, ranks, 2)) / ranks
        (share * reference_logprobs(reference, random_sequences(seed)).sum()).backward()
    require_within(error := _gradient_error(policy, reference), MODEL_TOLERANCES[dtype], "The sharded gradient")
    dist.destroy_process_group()

    backend = "NCCL" if device == "cuda" else "gloo"
    if ranks == 1:
        return Figures(f"1 offloaded rank on {backend}: " + "gradient within {error:.1e}", {"error": error})
    text = f"{ranks} ranks on {backend}: " + "gradient within {error:.1e}; all-reduce at {gb_per_s:.2f} GB/s"
    return Figures(text, {"error": error, "gb_per_s": bandwidth})


def _bus_bandwidth(device: str, rank: int, ranks: int) -> float:
    """Checks the sum of an all-reduce exactly, and returns the GB/s on each link, as NCCL's own tests count them."""
    values = torch.full([ALL_REDUCE_BYTES[device] // 4], rank + 1.0, device=device)
    dist.all_reduce(values)
    if wrong := int((values != ranks * (ranks + 1) / 2).sum()):
        raise Failed(f"An all-reduce got {wrong:,} of {len(values):,} sums wrong.")
    seconds = seconds_per_call(lambda: dist.all_reduce(values), device, 3)
    return 2 * (ranks - 1) / ranks * values.nbytes / seconds / 1e9


def _gradient_error(policy: Policy, reference: Any) -> float:
    """Returns the relative error of the policy's whole gradient. If it is sharded, every rank must call this."""

    def whole(gradient: Tensor) -> Tensor:
        return (gradient.full_tensor() if isinstance(gradient, DTensor) else gradient).cpu().flatten()

    names = [name for name, _ in reference.named_parameters()]
    ours, theirs = ([whole(model.get_parameter(name).grad) for name in names] for model in (policy.model, reference))
    return relative_error([torch.cat(ours)], [torch.cat(theirs)])


@torch.no_grad()
def _made_up_group(chat: Chat, sampler: Any) -> Group:
    """Returns four episodes of two random actions each, of which every other one is rewarded."""
    generator = np.random.default_rng(0)
    letters = chat.encode("abcdefghijklmnopqrstuvwxyz")
    prompt = [{"role": "user", "content": "Guess the word."}]
    group = Group(episodes=[Episode(prompt=prompt, reward=index % 2) for index in range(4)])
    for episode in group.episodes:
        tokens: list[int] = []
        for answer in ("No.", "Yes."):
            context = chat.next_context(episode, tokens)
            action = [*generator.choice(letters, 8).tolist(), chat.stops[0]]
            logprobs = reference_logprobs(sampler, [TokenSequence.of(context, action)]).tolist()
            turn = Turn(message=chat.message(action), action=action, logprobs=logprobs)
            turn.observation = [{"role": "user", "content": answer}]
            set_context(turn, context, tokens)
            episode.turns.append(turn)
            tokens = context + action
    return group


def _preference(policy: Policy, group: Group) -> float:
    """Returns the mean log-probability of the rewarded episodes' action tokens, less that of the others'."""

    def mean(episodes: Sequence[Episode]) -> float:
        scores = score_sequences(policy, list(action_sequences(episodes)), LearnerOptions.token_budget)
        return torch.cat([scored.logprobs for scored in scores]).mean().item()

    return mean(group.episodes[1::2]) - mean(group.episodes[::2])

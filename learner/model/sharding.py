"""Loads the model under training, and shards it over the learner's ranks with FSDP2."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from counterturn.envs.core.errors import require
from counterturn.learner.model.backbone import language_model, vision_modules
from counterturn.learner.model.loading import load_model
from counterturn.learner.model.lora import Lora


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    """The settings for how the learner holds and runs the model."""

    ranks: int = 1
    """This many processes train. Above 1, the model is sharded with FSDP2."""
    lora_rank: int = 0
    """Above 0, only a LoRA adapter of this rank is trained. It is at most 512."""
    lora_alpha: int = 32
    """The adapter is scaled by alpha / rank."""
    activation_checkpointing: bool = False
    """If true, each layer is computed again in the backward pass, to save memory."""
    cpu_offload: bool = False
    """If true, the weights, the gradients and the optimiser's state are kept in the host's memory."""
    compile: bool = False
    """If true, the layers run through `torch.compile`, except for their attention."""

    def __post_init__(self) -> None:
        require(self.ranks >= 1, "learner.ranks must be at least 1.")
        require(0 <= self.lora_rank <= 512, "learner.lora_rank must be between 0 and 512.")
        require(self.lora_alpha >= 1, "learner.lora_alpha must be at least 1.")

    @property
    def lora(self) -> Lora | None:
        """The adapter to train, or None if all weights are trained."""
        return Lora(self.lora_rank, self.lora_alpha) if self.lora_rank else None

    @property
    def sharded(self) -> bool:
        """Whether FSDP holds the weights, which needs a process group even of one."""
        return self.ranks > 1 or self.cpu_offload


def model_to_train(path: str, dtype: torch.dtype, options: PolicyOptions, seed: int) -> Any:
    """Returns the model with any adapter attached, ready for `place`."""
    model = load_model(path, dtype if options.lora else torch.float32)
    if options.lora:
        options.lora.attach(model, seed)
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    return model


def place(policy: Any, options: PolicyOptions) -> None:
    """Moves a `Policy` to its device, and shards it if the options say so."""
    device = policy.device
    if not options.sharded:
        policy.to(device)
        return
    mesh = init_device_mesh(device.type, (options.ranks,))
    precision = MixedPrecisionPolicy(param_dtype=policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if options.cpu_offload else OffloadPolicy()
    # Each rank has the whole image encoder, so that it can run for one rank's images and not for another's.
    whole = {weight for encoder in vision_modules(policy.model) for weight in encoder.to(device).parameters()}
    for module in (*language_model(policy.model).layers, policy):  # FSDP moves each to the device, with its buffers.
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=whole)


def gathered_weights(model: Any, frozen: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields each trained weight, unsharded, one at a time. With `frozen`, it yields all weights."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or frozen:
            weight = parameter.detach()
            yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight

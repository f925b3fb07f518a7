"""Builds the model under training on the meta device, shards it with FSDP2, and reads only this rank's shards."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from counterturn.learner.model.backbone import decoder_layers, vision_modules
from counterturn.learner.model.loading import empty_model, model_arguments, prepare_model
from counterturn.learner.model.lora import Lora
from counterturn.learner.model.weights.empty import complete_empty, replace_parameters, set_buffer
from counterturn.learner.model.weights.lazy import LazyTensor
from counterturn.learner.model.weights.pretrained import pretrained_weights
from counterturn.learner.options.learner import PolicyOptions


def model_to_train(path: str, dtype: torch.dtype, options: PolicyOptions, seed: int) -> Any:
    """Returns the model on the meta device with any adapter attached, ready for `place`.

    No weight is read yet. The model's `starting_weights` yields each one's name with a lazy tensor, once.
    """
    model = _plain_model(path, dtype, options)
    weights = pretrained_weights(model, path)
    _prepare(model, path, options, seed)
    model.starting_weights = _starting_weights(model, weights, Lora.of(options), seed)
    return model


def empty_model_to_train(path: str, dtype: torch.dtype, options: PolicyOptions, seed: int = 0) -> Any:
    """Returns what `model_to_train` does, from the configuration alone. `place` leaves its weights unfilled."""
    model = _plain_model(path, dtype, options)
    _prepare(model, path, options, seed)
    return model


def _plain_model(path: str, dtype: torch.dtype, options: PolicyOptions) -> Any:
    model = empty_model(path, dtype=dtype if options.lora else torch.float32, **model_arguments(path))
    complete_empty(model)
    return model


def _prepare(model: Any, path: str, options: PolicyOptions, seed: int) -> None:
    prepare_model(model, path)
    if lora := Lora.of(options):
        lora.attach(model, seed)
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data


def _starting_weights(
    model: Any, pretrained: Mapping[str, LazyTensor], lora: Lora | None, seed: int
) -> Iterator[tuple[str, LazyTensor]]:
    for name in stored_tensors(model):
        if plain_name := Lora.plain_name(name):
            yield name, pretrained[plain_name]
    for name, values in lora.initial_weights(model, seed) if lora else ():
        yield name, LazyTensor.of(values)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters, and the buffers that belong in a model's files, by name. Tied ones come once."""
    persistent = model.state_dict(keep_vars=True)
    return dict(model.named_parameters()) | {name: each for name, each in model.named_buffers() if name in persistent}


def place(policy: Any, options: PolicyOptions) -> None:
    """Puts a `Policy` on its device, sharded if the options say so, and reads this rank's part of its weights."""
    if options.sharded:
        _shard(policy, options)
    else:
        replace_parameters(policy, lambda weight: torch.empty(weight.shape, dtype=weight.dtype, device=policy.device))
        policy.to(policy.device)
    targets = stored_tensors(policy.model)
    for name, weight in vars(policy.model).pop("starting_weights", ()):
        weight.copy_into(targets[name])


def _shard(policy: Any, options: PolicyOptions) -> None:
    """Shards the policy, and gives memory to this rank's shards. Whatever had values keeps them."""
    device = policy.device
    mesh = init_device_mesh(device.type, (options.ranks,))
    precision = MixedPrecisionPolicy(param_dtype=policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if options.cpu_offload else OffloadPolicy()
    values = {name: weight.detach() for name, weight in policy.named_parameters() if not weight.is_meta}
    buffers = dict(policy.named_buffers(remove_duplicate=False))

    # Each rank has the whole image encoder, so that it can run for one rank's images and not for another's.
    encoders = list(vision_modules(policy.model))
    whole = {weight for encoder in encoders for weight in encoder.parameters()}
    # A parameter can be in only one of FSDP's units, so layers that share some, as Zamba's do, stay in the root's.
    users = Counter(weight for layer in decoder_layers(policy.model) for weight in layer.parameters())
    layers = [layer for layer in decoder_layers(policy.model) if all(users[each] == 1 for each in layer.parameters())]
    for module in (*layers, policy):
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=whole)
    if not policy.flat:
        # FSDP prefetches in the order of the forward passes, which it forgets at the first backward pass of a walk.
        for earlier, later in pairwise([*layers, policy]):
            later.set_modules_to_backward_prefetch([earlier])
    # A sequence's length may decide which weights it reaches, as in DeepSeek-V4, and all ranks must reduce the same.
    if policy.flat and hasattr(policy, "set_reduce_scatter_unused_params"):  # torch 2.11 lacks it.
        policy.set_reduce_scatter_unused_params(True)

    policy.to_empty(device="cpu" if options.cpu_offload else device)
    for encoder in encoders:
        encoder.to(device)
    for name, buffer in buffers.items():
        set_buffer(policy, name, buffer.to(device))
    for name, value in values.items():
        LazyTensor.of(value).copy_into(policy.get_parameter(name))


def gathered_weights(model: Any, frozen: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields each trained weight, unsharded, one at a time. With `frozen`, it yields all weights."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or frozen:
            weight = parameter.detach()
            yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight

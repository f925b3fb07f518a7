"""Takes a model from the meta device, where its weights have no memory, to the point where they can be filled."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def complete_empty(model: Any) -> None:
    """Does to a model on the meta device what `from_pretrained` does besides reading weights.

    Its buffers are computed on the CPU, what its family keeps in float32 gets that type, and dropout is turned off.
    """
    for name, buffer in model.named_buffers(remove_duplicate=False):
        set_buffer(model, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    # transformers has no public name for this list.
    for pattern in getattr(model, "_keep_in_fp32_modules_strict", None) or ():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.float()
    model.eval()


def set_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    """Replaces the buffer of this dotted name."""
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, buffer)


def replace_parameters(module: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replaces each parameter on the meta device by what `make` gives for it. Unlike `to_empty`, it keeps ties."""
    made = {
        parameter: nn.Parameter(make(parameter), parameter.requires_grad)
        for parameter in module.parameters()
        if parameter.is_meta
    }
    for child in module.modules():
        for name, parameter in list(child.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(child, name, made.get(parameter, parameter))

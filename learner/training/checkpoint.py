"""Saves and loads the weights and the optimiser, from any number of ranks, as safetensors."""

import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from counterturn.envs.core.errors import InputError, RunError
from counterturn.learner.model.loading import trained_weights
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.optimizer import Optimizer

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # torch warns so whenever a lone rank saves.


def _tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    """Returns the weights and Adam's state by name. It creates any missing state, so that it can be saved or filled."""
    tensors = {}
    for name, parameter in optimizer.parameters.items():
        state = optimizer.adam.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        tensors[f"weight/{name}"] = parameter.detach()
        tensors |= {f"{key}/{name}": value.view(1) if key == "step" else value for key, value in state.items()}
    return tensors


def save_checkpoint(optimizer: Optimizer, folder: Path) -> None:
    """Writes this rank's shards of the trained weights and of the optimiser's state. Every rank must call it."""
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        save(_tensors(optimizer), storage_writer=writer, no_dist=not dist.is_initialized())
    except CheckpointException as error:
        raise RunError(f"Cannot write a checkpoint in {folder.parent}: {_cause(error)}.") from None


def load_checkpoint(optimizer: Optimizer, folder: Path) -> None:
    """Loads the trained weights and the optimiser's state in place, whatever number of ranks saved them."""
    _load(_tensors(optimizer), folder)


def load_weights(policy: Policy, folder: Path) -> None:
    """Loads only a checkpoint's weights into the policy."""
    _load({f"weight/{name}": weight.detach() for name, weight in trained_weights(policy).items()}, folder)


def _load(tensors: dict[str, Tensor], folder: Path) -> None:
    try:
        load(tensors, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=not dist.is_initialized())
    except (CheckpointException, SafetensorError) as error:
        raise InputError(f"Cannot read the checkpoint {folder}: {_cause(error)}.") from None


def _cause(error: BaseException) -> str:
    """Returns the first line of the first rank's error.

    A `CheckpointException` holds each rank's error. It is not an `Exception`, so it would kill its actor if it escaped.
    """
    first = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    return str(first).strip().partition("\n")[0].rstrip(".")

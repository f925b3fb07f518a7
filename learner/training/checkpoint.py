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

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of every checkpoint of a single rank.


def _tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    """Weights and Adam's state by name. State that no update has made yet is made here, to be saved or filled."""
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
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        save(_tensors(optimizer), storage_writer=writer, no_dist=not dist.is_initialized())
    except CheckpointException as error:
        raise RunError(f"Cannot write a checkpoint in {folder.parent}: {_cause(error)}.") from None


def load_checkpoint(optimizer: Optimizer, folder: Path) -> None:
    _load(_tensors(optimizer), folder)


def load_weights(policy: Policy, folder: Path) -> None:
    """A checkpoint's weights alone."""
    _load({f"weight/{name}": own.detach() for name, own in trained_weights(policy).items()}, folder)


def _load(tensors: dict[str, Tensor], folder: Path) -> None:
    try:
        load(tensors, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=not dist.is_initialized())
    except (CheckpointException, SafetensorError) as error:
        raise InputError(f"Cannot read the checkpoint {folder}: {_cause(error)}.") from None


def _cause(error: BaseException) -> str:
    """A `CheckpointException` holds each rank's error, and is no `Exception`, so it would kill its actor."""
    first = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    return str(first).strip().partition("\n")[0].rstrip(".")

"""Saves and loads the weights and the optimiser, from any number of ranks, as safetensors."""

import copy
import shutil
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from transformers import GenerationConfig

from counterturn.envs.errors import InputError, RunError
from counterturn.learner.chat import Chat
from counterturn.learner.optimizer import Optimizer
from counterturn.learner.peers import own_rank
from counterturn.learner.policy import Policy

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
    trained = ((name, own) for name, own in policy.named_parameters() if own.requires_grad)
    _load({f"weight/{name}": own.detach() for name, own in trained}, folder)


def _load(tensors: dict[str, Tensor], folder: Path) -> None:
    try:
        load(tensors, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=not dist.is_initialized())
    except (CheckpointException, SafetensorError) as error:
        raise InputError(f"Cannot read the checkpoint {folder}: {_cause(error)}.") from None


def _cause(error: BaseException) -> str:
    """A `CheckpointException` holds each rank's error, and is no `Exception`, so it would kill its actor."""
    first = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    return str(first).strip().partition("\n")[0].rstrip(".")


def export_model(policy: Policy, chat: Chat, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Writes a plain Hugging Face folder from rank 0, with any adapter merged in. Every rank must call it."""
    if weights := _on_rank_0(policy, frozen=True):
        plain = policy.lora.merged(weights) if policy.lora else weights.items()
        try:
            save_file({name: own.to(dtype) for name, own in plain}, folder / "model.safetensors", {"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"Cannot write the model in {folder.parent}: {_cause(error)}.") from None
        config = copy.deepcopy(policy.model.config)
        config.dtype, config.architectures = dtype, [type(policy.model).__name__]
        config.save_pretrained(folder)
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # It is written for its owner alone.
        GenerationConfig(eos_token_id=list(chat.stops), do_sample=True).save_pretrained(folder)
        chat.tokenizer.save_pretrained(folder)
        if chat.sight:
            chat.sight.save(folder)


def export_adapter(policy: Policy, folder: Path) -> None:
    """Writes a peft folder from rank 0. Every rank must call it."""
    if policy.lora and (weights := _on_rank_0(policy, frozen=False)):
        policy.lora.save(weights, policy.model.name_or_path, folder)


def _on_rank_0(policy: Policy, frozen: bool) -> dict[str, Tensor]:
    return {name: weight.cpu() for name, weight in policy.whole_weights(frozen) if own_rank() == 0}

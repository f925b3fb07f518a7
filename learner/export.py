"""Writes a policy in the forms that other programs load. Every rank must call these, and rank 0 writes."""

import copy
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig

from counterturn.learner.chat import Chat
from counterturn.learner.peers import own_rank
from counterturn.learner.policy import Policy
from counterturn.learner.tensor_files import write_tensors


def export_model(policy: Policy, chat: Chat, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """A plain Hugging Face folder, with any adapter merged in."""
    if weights := _on_rank_0(policy, frozen=True):
        plain = policy.lora.merged(weights) if policy.lora else weights.items()
        write_tensors({name: own.to(dtype) for name, own in plain}, folder / "model.safetensors")
        config = copy.deepcopy(policy.model.config)
        config.dtype, config.architectures = dtype, [type(policy.model).__name__]
        config.save_pretrained(folder)
        GenerationConfig(eos_token_id=list(chat.stops), do_sample=True).save_pretrained(folder)
        chat.tokenizer.save_pretrained(folder)
        if chat.sight:
            chat.sight.save(folder)


def export_adapter(policy: Policy, folder: Path) -> None:
    """A peft folder."""
    if policy.lora and (weights := _on_rank_0(policy, frozen=False)):
        policy.lora.save(weights, policy.model.name_or_path, folder)


def _on_rank_0(policy: Policy, frozen: bool) -> dict[str, Tensor]:
    return {name: weight.cpu() for name, weight in policy.whole_weights(frozen) if own_rank() == 0}

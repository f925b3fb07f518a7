"""Writes a policy in the forms that other programs load. Every rank must call these, and rank 0 writes.

The configuration and the tokenizer are the starting model's own files. If transformers wrote them anew, they would be
in the format of its current version, which earlier versions refuse or silently misread.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.files import CONFIG, GENERATION_CONFIG, PROCESSOR_FILES
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.tensor_files import write_tensors
from counterturn.learner.training.distributed import current_rank

KEY_PREFIX = "counterturn_"
"""The keys of a model's configuration that training may change begin with this."""


def export_model(policy: Policy, chat: Chat, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Writes a plain Hugging Face folder, with any adapter merged in."""
    if weights := _on_rank_0(policy, frozen=True):
        plain = policy.lora.merged(weights) if policy.lora else weights.items()
        write_tensors({name: weight.to(dtype) for name, weight in plain}, folder / "model.safetensors")
        _write_json(_config(policy.model, str(dtype).removeprefix("torch.")), folder / CONFIG)
        _write_settings(policy, chat, folder)


def export_adapter(policy: Policy, chat: Chat, folder: Path) -> None:
    """Writes a peft folder, with the tokenizer."""
    if policy.lora and (weights := _on_rank_0(policy, frozen=False)):
        policy.lora.save(weights, policy.model.starting_path, folder)
        _write_settings(policy, chat, folder)


def _config(model: Any, dtype: str) -> dict[str, Any]:
    """Returns the starting model's `config.json`, with the exported dtype, architecture and Counterturn's keys."""
    config: dict[str, Any] = json.loads(model.starting_files[CONFIG])
    if config["model_type"] != model.config.model_type:  # Only the language model was loaded.
        config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)
    config |= {key: value for key, value in vars(model.config).items() if key.startswith(KEY_PREFIX)}
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: dtype for key in ("dtype", "torch_dtype") if key in section}
    return config | {"architectures": [type(model).__name__], "dtype": dtype}


def _write_settings(policy: Policy, chat: Chat, folder: Path) -> None:
    """Writes the tokenizer, the image processor, and the settings with which the policy sampled in training."""
    for name, content in policy.model.starting_files.items():
        if name in PROCESSOR_FILES and chat.image_processor:
            _write_json(_with_image_settings(name, json.loads(content), chat.image_processor.settings), folder / name)
        elif name not in (CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    GenerationConfig(eos_token_id=list(chat.stops), do_sample=True).save_pretrained(folder)


def _with_image_settings(name: str, table: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a processor's file with the run's `model.images` in it."""
    section = table if name == PROCESSOR_FILES[0] else table.get("image_processor", {})
    section |= settings
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):  # Qwen's older names.
        if section.get(key) and edge in settings.get("size", {}):
            section[key] = settings["size"][edge]
    return table


def _write_json(table: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n")


def _on_rank_0(policy: Policy, frozen: bool) -> dict[str, Tensor]:
    """Gathers the weights to rank 0's CPU, with the frozen ones if asked. Other ranks get an empty dictionary."""
    return {name: weight.cpu() for name, weight in policy.full_weights(frozen) if current_rank() == 0}

"""Writes a policy in the forms that other programs load. Every rank must call these, and rank 0 writes.

The configuration and the tokenizer are the starting model's own files. If transformers wrote them anew, they would be
in the format of its current version, which earlier versions refuse or silently misread.
"""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from counterturn.learner.chat.renderer import Chat
from counterturn.learner.chat.template_source import RESPONSE_KEYS
from counterturn.learner.model.files import CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, TEMPLATES, settings_files
from counterturn.learner.model.loading import empty_model, trained_weights
from counterturn.learner.model.lora import Adapted, Lora, adapted_weights
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.sharding import model_to_train, stored_tensors
from counterturn.learner.model.weights.conversion import Weights, to_stored_layout
from counterturn.learner.model.weights.empty import complete_empty
from counterturn.learner.model.weights.lazy import LazyTensor, gathered
from counterturn.learner.model.weights.pieces import file_pieces, write_pieces
from counterturn.learner.model.weights.pretrained import pretrained_weights
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.training.checkpoint import saved_tensors
from counterturn.learner.training.distributed import current_rank, rank_count

FILE_BYTES = 5 * 10**9
"""A larger model is split into files of at most this size, with an index."""
KEY_PREFIX = "counterturn_"
"""The keys of a model's configuration that training may change begin with this."""


def export_model(policy: Policy, chat: Chat, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Writes a plain Hugging Face folder, with any adapter merged in. The weights pass through rank 0 in pieces."""
    policy.release()
    weights = {name: gathered(tensor, policy.device) for name, tensor in stored_tensors(policy.model).items()}
    _export(policy.model, policy.lora, weights, chat, folder, dtype)


def export_checkpoint(checkpoint: Path, path: str, options: PolicyOptions, chat: Chat, folder: Path) -> None:
    """Writes what `export_model` would for a checkpoint of a run that began at `path`, straight from file to file."""
    model = model_to_train(path, torch.float32, options, seed=0)
    trained = trained_weights(model)
    saved = saved_tensors({f"weight/model.{name}": weight for name, weight in trained.items()}, checkpoint)
    weights = dict(model.starting_weights) | dict(zip(trained, saved.values(), strict=True))
    _export(model, Lora.of(options), weights, chat, folder, torch.float32)


def export_adapter(policy: Policy, chat: Chat, folder: Path) -> None:
    """Writes a peft folder, with the tokenizer."""
    if policy.lora:
        weights = {name: weight.cpu() for name, weight in policy.full_weights() if current_rank() == 0}
        if weights:
            policy.lora.save(weights, policy.model.starting_path, folder, policy.model)
            _write_settings(policy.model, chat, folder)


def write_merged(path: str, dtype: torch.dtype, folder: Path) -> None:
    """Writes the adapter at `path`, merged into its base model, as a plain Hugging Face folder. It needs no ranks."""
    complete_empty(model := empty_model(path, dtype=dtype))
    weights = pretrained_weights(model, path)
    model.starting_files = {name: file.read_bytes() for name, file in settings_files(path).items()}
    for name, content in model.starting_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    _write_model(model, {name: weights[name] for name in stored_tensors(model)}, folder, dtype)


def _export(model: Any, lora: Lora | None, weights: Weights, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    """Writes a model's folder from its `weights`, named as in the model. Buffers keep their type."""
    buffers = dict(model.named_buffers())
    plain = _merged(model, lora, weights) if lora else weights
    _write_model(
        model, {name: each if name in buffers else each.to(dtype) for name, each in plain.items()}, folder, dtype
    )
    if current_rank() == 0:
        _write_settings(model, chat, folder)


def _write_model(model: Any, weights: Weights, folder: Path, dtype: torch.dtype) -> None:
    """Writes a plain model's weights and its configuration."""
    files = _split_into_files(to_stored_layout(weights, model, keep_prefixes=not _is_language_part(model)))
    contents = {name: file_pieces(tensors) for name, tensors in files.items()}
    try:
        for name, pieces in contents.items() if current_rank() == 0 else ():
            write_pieces(pieces, folder / name)
    finally:  # Reading a piece is a collective, so every rank reads them all, also after a failed write.
        for _ in itertools.chain(*contents.values()) if rank_count() > 1 else ():
            pass
    if current_rank() == 0:
        if len(files) > 1:
            size = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values())
            places = {name: file for file, tensors in files.items() for name in tensors}
            _write_json({"metadata": {"total_size": size}, "weight_map": places}, folder / SAFE_WEIGHTS_INDEX_NAME)
        _write_json(_config(model, str(dtype).removeprefix("torch.")), folder / CONFIG)


def _merged(model: Any, lora: Lora, weights: Weights) -> Weights:
    """Returns the weights of the plain model that computes what the adapted one does."""

    def merged(adapted: Adapted) -> LazyTensor:
        weight, down, up = weights[adapted.weight], weights[adapted.down], weights[adapted.up]

        def read(start: int, stop: int) -> Tensor:
            if len(weight.shape) == 3:  # Each expert has its own pair of factors.
                factors = down.read(start, stop), up.read(start, stop)
            elif adapted.transposed:
                factors = down.whole()[:, start:stop], up.whole()
            else:
                factors = down.whole(), up.read(start, stop)
            return lora.merge(adapted, weight.read(start, stop), *factors)

        return replace(weight, dtype=torch.float32, read=read)

    weights = weights | {adapted.weight: merged(adapted) for adapted in adapted_weights(model)}
    return {plain_name: weight for name, weight in weights.items() if (plain_name := lora.plain_name(name))}


def _split_into_files(weights: Weights) -> dict[str, Weights]:
    """Returns the weights of each file, under the names that transformers gives such files."""
    parts: list[Weights] = []
    size = 0
    for name, weight in weights.items():
        if not parts or size + weight.nbytes > FILE_BYTES:
            parts.append({})
            size = 0
        parts[-1][name] = weight
        size += weight.nbytes
    if len(parts) == 1:
        return {SAFE_WEIGHTS_NAME: weights}
    return {f"model-{number:05d}-of-{len(parts):05d}.safetensors": part for number, part in enumerate(parts, 1)}


def _is_language_part(model: Any) -> bool:
    """Says whether only the language model was loaded of a starting model that has more."""
    return bool(json.loads(model.starting_files[CONFIG])["model_type"] != model.config.model_type)


def _config(model: Any, dtype: str) -> dict[str, Any]:
    """Returns the starting model's `config.json`, with the exported dtype, architecture and Counterturn's keys."""
    config: dict[str, Any] = json.loads(model.starting_files[CONFIG])
    if _is_language_part(model):
        config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)
    config |= {key: value for key, value in vars(model.config).items() if key.startswith(KEY_PREFIX)}
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: dtype for key in ("dtype", "torch_dtype") if key in section}
    return config | {"architectures": [type(model).__name__], "dtype": dtype}


def _write_settings(model: Any, chat: Chat, folder: Path) -> None:
    """Writes the tokenizer, the image processor, and the settings with which the policy sampled in training."""
    for name, content in _with_template(model.starting_files, chat).items():
        if name in PROCESSOR_FILES and chat.image_processor:
            _write_json(_with_image_settings(name, json.loads(content), chat.image_processor.settings), folder / name)
        elif name not in (CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    GenerationConfig(eos_token_id=list(chat.stops), do_sample=True).save_pretrained(folder)


def _with_template(files: dict[str, bytes], chat: Chat) -> dict[str, bytes]:
    """Returns a model's files with the template that the recipe supplies, if any, wherever its own was."""
    if not (supplied := chat.supplied_template):
        return files
    named = supplied if isinstance(supplied, dict) else {"default": supplied}
    files = {name: content for name, content in files.items() if not name.startswith(("chat_template.", TEMPLATES))}
    for name, text in named.items():
        files["chat_template.jinja" if name == "default" else f"{TEMPLATES}/{Path(name).name}.jinja"] = text.encode()
    for name in files.keys() & {"tokenizer_config.json", "processor_config.json"}:
        table = {key: value for key, value in json.loads(files[name]).items() if key not in RESPONSE_KEYS}
        if "chat_template" in table:  # Earlier versions of transformers look only here.
            listed = [{"name": key, "template": text} for key, text in named.items()]
            table["chat_template"] = listed if isinstance(supplied, dict) else supplied
        if name == "tokenizer_config.json":
            table |= {key: value for key in RESPONSE_KEYS if (value := getattr(chat.tokenizer, key, None))}
        files[name] = (json.dumps(table, indent=2) + "\n").encode()
    return files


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

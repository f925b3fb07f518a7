"""Loads Hugging Face models, each for the path on which it is computed exactly."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from counterturn.envs.core.errors import InputError, require
from counterturn.learner.model.backbone import vision_modules
from counterturn.learner.model.comparison import ForwardPath, choose_path
from counterturn.learner.model.delta_net import follow_layouts
from counterturn.learner.model.experts import use_grouped_products
from counterturn.learner.model.families import auto_class, family_of, is_decoder, is_vlm, loaded_config
from counterturn.learner.model.files import (
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    holder_of,
    layers_of,
    settings_files,
    split_revision,
)
from counterturn.learner.model.lora import merge_adapter
from counterturn.learner.vision.processor import ImageProcessor

DEQUANTISE = (
    "Give a bfloat16 copy as model.path. For MXFP4, as gpt-oss has, load it in transformers with "
    "quantization_config=Mxfp4Config(dequantize=True), and write it with save_pretrained."
)


def load_pretrained(loader: Callable[..., Any], path: str, **arguments: Any) -> Any:
    """Calls one of transformers' `from_pretrained` on a folder, a name or `NAME@REVISION`."""
    require(path, "No model is named. Set model.path to a Hugging Face model's folder or name.")
    transformers.logging.disable_progress_bar()
    name, revision = split_revision(path)
    try:
        return loader(name, revision=revision, trust_remote_code=False, **arguments)
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        if not Path(path).exists():
            reason = f"there is no such folder, and the Hugging Face Hub gave no such model ({reason})"
        raise InputError(f"Cannot load the model {path}: {reason}") from error


def whole_config(path: str) -> Any:
    """Returns a model's configuration with any vision part. For a name, each call asks the Hugging Face Hub."""
    return load_pretrained(AutoConfig.from_pretrained, layers_of(path)[0])


def load_config(path: str) -> Any:
    """Returns the configuration of the language model, which in a vision-language model is only a part."""
    config = whole_config(path)
    return config.get_text_config(decoder=True) if "text_config" in config.sub_configs else config


def load_image_processor(path: str, settings: Mapping[str, Any], tokenizer: Any = None) -> ImageProcessor | None:
    """Returns the model's image processor with these `model.images` settings, or None for a text model."""
    config = whole_config(path)
    if not (kind := family_of(config).image_processor):
        require(not settings, f"model.images is set, and the model {path} does not see images.")
        return None
    tokenizer = tokenizer or load_tokenizer(path)
    files = settings_files(path)
    folder = next((str(files[name].parent) for name in PROCESSOR_FILES if name in files), path)
    return ImageProcessor(kind, folder, config, tokenizer.convert_ids_to_tokens(config.image_token_id), settings)


def empty_model(path: str, **arguments: Any) -> Any:
    """Returns the model on the meta device, where its weights have shapes and take no memory."""
    config = loaded_config(whole_config(path))
    with torch.device("meta"):
        return auto_class(config).from_config(config, **arguments)


def load_tokenizer(path: str) -> Any:
    """Returns the model's tokenizer."""
    holder = holder_of(path, "tokenizer_config.json")
    return load_pretrained(AutoTokenizer.from_pretrained, holder, config=whole_config(path))


def load_stops(path: str) -> list[int]:
    """Returns the end tokens in a model's generation settings. The file is optional, and nothing else is read."""
    with suppress(InputError):
        stops = load_pretrained(GenerationConfig.from_pretrained, holder_of(path, GENERATION_CONFIG)).eos_token_id
        return [stops] if isinstance(stops, int) else list(stops or ())
    return []


def is_quantised(config: Any) -> bool:
    """Says whether the checkpoint with this whole configuration holds quantised weights."""
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))


def forward_path(path: str) -> ForwardPath:
    """Returns how a model is run, on the prefix tree or flat, and why. It raises `InputError` if it cannot be."""
    return _forward_path(whole_config(path), path)


def _forward_path(config: Any, path: str) -> ForwardPath:
    refusal = f"Cannot run the model {path}:"
    require(not is_quantised(config), f"{refusal} its weights are quantised. {DEQUANTISE}")
    require(is_decoder(config), f"{refusal} transformers has no causal language model of type {config.model_type}.")
    try:
        chosen = choose_path(loaded_config(config))
    except InputError as error:
        raise InputError(f"{refusal} {error}.") from None
    require(chosen.tree or not is_vlm(config), f"{refusal} images need the prefix tree, and {chosen.reason}.")
    return chosen


def load_plain_model(path: str, dtype: torch.dtype) -> Any:
    """Loads any causal language model, with its own attention."""
    return _load(path, dtype)


def _load(path: str, dtype: torch.dtype, **arguments: Any) -> Any:
    """Loads a model and merges its adapters. It is put in evaluation mode, so that the learner has no dropout.

    Dropout would make its log-probabilities differ from the sampler's.
    """
    kind = auto_class(config := loaded_config(whole_config(path)))
    base, *adapters = layers_of(path)
    arguments |= {"config": config, "dtype": dtype, "output_loading_info": True}
    model, report = load_pretrained(kind.from_pretrained, base, **arguments)
    missing = sorted(report["missing_keys"])
    require(not missing, f"The model {path} lacks {len(missing)} weights, such as {', '.join(missing[:2])}.")
    for adapter in adapters:
        model = load_pretrained(partial(merge_adapter, model), adapter)
    for parameter in model.parameters():  # They may be mapped from the model's file, and would change with it.
        parameter.data = parameter.data.clone()
    return model.eval()


def load_model(path: str, dtype: torch.dtype) -> Any:
    """Loads a model for its `forward_path`. On the tree, its forward pass takes a `layout` in place of a mask.

    For its export, it keeps `path` as `starting_path`, and the content of its other files as `starting_files`.
    """
    arguments = model_arguments(path)
    model = _load(path, dtype, **arguments)
    # `from_pretrained` thaws what a family declares frozen, such as a router's bias. The learner does not train that.
    for name, weight in empty_model(path, **arguments).named_parameters():
        model.get_parameter(name).requires_grad_(weight.requires_grad)
    return prepare_model(model, path)


def model_arguments(path: str) -> dict[str, Any]:
    """Returns what `from_pretrained` or `from_config` needs to build a model for `prepare_model`."""
    config = whole_config(path)
    return _forward_path(config, path).arguments(loaded_config(config))


def prepare_model(model: Any, path: str) -> Any:
    """Readies a model that was built with `model_arguments` for its path. Its weights may be on the meta device."""
    for module in vision_modules(model):
        module.requires_grad_(False)
    model.forward_path = forward_path(path)
    if model.forward_path.grouped:
        use_grouped_products(model)
    if model.forward_path.tree:
        follow_layouts(model)
    model.starting_path = path
    model.starting_files = {name: file.read_bytes() for name, file in settings_files(path).items()}
    return model


def trained_weights(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Returns the parameters that need a gradient, by name. Tied ones come once."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}

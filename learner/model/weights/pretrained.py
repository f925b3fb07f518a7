"""Finds the weights that `from_pretrained` would give a model, without reading them."""

import logging
import pickle
import zipfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from counterturn.envs.core.errors import require
from counterturn.learner.model.files import layers_of
from counterturn.learner.model.loading import load_plain_model, load_pretrained
from counterturn.learner.model.weights.adapters import is_plain_lora, with_adapter
from counterturn.learner.model.weights.conversion import Weights, to_model_layout
from counterturn.learner.model.weights.lazy import LazyTensor
from counterturn.learner.model.weights.pieces import open_tensors

logger = logging.getLogger(__name__)

WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
"""The files that may hold or list a model's weights, in transformers' order of preference."""


def pretrained_weights(model: Any, path: str) -> Weights:
    """Returns a lazy tensor for each entry of the `state_dict` of a plain model, with any adapters merged in.

    `model` is on the meta device. As in transformers, weights that it ties are untied if the files' copies differ.
    """
    base, *adapters = layers_of(path)
    weights: Weights = load_pretrained(partial(_open, model), base)
    if all(map(is_plain_lora, adapters)):
        weights = _fitted(weights, model, path)
        for adapter in adapters:
            weights = with_adapter(weights, model, adapter)
        return weights
    logger.warning(f"The adapter {path} is more than plain LoRA, so each rank loads the whole model to merge it.")
    merged = load_plain_model(path, model.config.dtype).state_dict()
    return _fitted({name: LazyTensor.of(tensor) for name, tensor in merged.items()}, model, path)


def _open(model: Any, name: str, revision: str | None, **_: object) -> Weights:
    """Opens a model's weight files, which it downloads if need be, and returns their tensors in the model's layout."""
    explicit = getattr(model.config, "transformers_weights", None)
    find = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    found = next(filter(None, map(find, [explicit] if explicit else WEIGHT_FILES)), None)
    if not found:
        raise OSError(f"it has no file named {explicit or f'{SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}'}.")
    try:
        files = get_checkpoint_shard_files(name, found, revision=revision)[0] if found.endswith(".json") else [found]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{found} is not an index of weight files.") from None
    stored: Weights = {}
    for file in map(Path, files):
        stored |= open_tensors(file)[0] if file.suffix == ".safetensors" else _open_pickle(file)
    return to_model_layout(stored, model)


def _open_pickle(file: Path) -> Weights:
    """Maps one of torch's own files into memory, so that only the rows that are read are loaded."""
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{file} is damaged, or holds more than tensors. {error}") from None
    return {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}


def _fitted(weights: Weights, model: Any, path: str) -> Weights:
    """Returns the weights in the model's types, with tied ones under each name. Refuses files that do not fit it."""
    expected = model.state_dict(keep_vars=True)
    names_of = defaultdict(list)
    for name, tensor in expected.items():
        names_of[id(tensor)].append(name)
        require(
            name not in weights or weights[name].shape == tensor.shape,
            f"Cannot load the model {path}: its files give {name} the shape {tuple(weights.get(name, tensor).shape)}, "
            f"and its configuration {tuple(tensor.shape)}.",
        )
    fitted = {name: weights[name].to(tensor.dtype) for name, tensor in expected.items() if name in weights}
    for names in names_of.values():
        if stored := [fitted[name] for name in names if name in fitted]:
            for name in names:
                if not _equal(fitted.setdefault(name, stored[0]), stored[0]):
                    owner, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(owner), attribute, nn.Parameter(stored[0].meta()))
    missing = sorted(expected.keys() - fitted.keys())
    require(not missing, f"The model {path} lacks {len(missing)} weights, such as {', '.join(missing[:2])}.")
    return fitted


def _equal(one: LazyTensor, other: LazyTensor) -> bool:
    return one is other or all(torch.equal(one.read(*span), other.read(*span)) for span in one.spans(0, one.rows))

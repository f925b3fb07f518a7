"""Runs a model's language layers on tokens, of which some may be the marks of images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from counterturn.envs.core.errors import RunError
from counterturn.learner.tree.layout import Layout
from counterturn.learner.vision.image_tokens import ImageInput, Ints, Pictures, read_marks

TOWERS = ("visual", "vision_model", "connector")
"""The children of a model's base that turn pixels into features. They are not trained."""


def vision_modules(model: Any) -> Iterator[nn.Module]:
    return (module for name, module in model.model.named_children() if name in TOWERS)


def language_model(model: Any) -> Any:
    return model.get_decoder()


def last_hidden(model: Any, tokens: Ints, positions: Ints, pictures: Pictures, layout: Layout) -> Tensor:
    """[batch, tokens, width]. `positions` counts every token as one, less the `savings` of earlier images."""
    body = language_model(model)
    device = body.norm.weight.device
    if pictures and (tokens < 0).any():
        inputs = _with_images(model, tokens, positions, pictures, device)
    else:
        inputs = {
            "input_ids": torch.from_numpy(tokens).to(device),
            "position_ids": torch.from_numpy(positions).to(device),
        }
    hidden: Tensor = body(**inputs, use_cache=False, layout=layout).last_hidden_state
    return hidden


def _with_images(model: Any, tokens: Ints, positions: Ints, pictures: Pictures, device: torch.device) -> dict[str, Any]:
    seen = tokens < 0
    keys, numbers = read_marks(tokens[seen])
    runs = np.flatnonzero(np.diff(keys, prepend=-1))
    shown = [(pictures[key], own) for key, own in zip(keys[runs].tolist(), np.split(numbers, runs[1:]), strict=True)]
    first, *deeper = torch.cat([_features(model, picture, device)[:, own] for picture, own in shown], 1).to(device)

    mask = torch.from_numpy(seen).to(device)
    embedded = language_model(model).embed_tokens(torch.from_numpy(tokens.clip(min=0)).to(device))
    inputs = {"inputs_embeds": embedded.masked_scatter(mask[..., None], first.to(embedded.dtype))}
    if deeper:  # Qwen3-VL adds features from within its encoder to its first layers' outputs.
        inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}

    if any(picture.grid for picture, _ in shown):  # Time, row and column, each from the image's first position.
        columns = np.concatenate([np.full(len(own), picture.grid[1]) for picture, own in shown if picture.grid])
        start, positions = positions[seen] - numbers, np.stack([positions] * 3)
        positions[:, seen] = start, start + numbers // columns, start + numbers % columns
    return inputs | {"position_ids": torch.from_numpy(positions).to(device)}


@torch.no_grad()
def _features(model: Any, picture: ImageInput, device: torch.device) -> Tensor:
    """They wait in the host's memory, since a group's may be larger than a GPU has to spare."""
    if picture.features is None:
        out = model.model.get_image_features(**{key: own.to(device) for key, own in picture.pixels().items()})
        levels = [out.pooler_output, *(getattr(out, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat(list(level)) for level in levels]).cpu()
        if features.shape[1] != picture.count:
            raise RunError(
                f"The image {picture.name} has {picture.count} tokens in the context, and the model's encoder gives "
                f"{features.shape[1]}. Check model.images."
            )
        picture.features = features
    return picture.features

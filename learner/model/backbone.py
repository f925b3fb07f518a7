"""Runs a model's language layers on token ids, of which some may be image token ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from counterturn.envs.core.errors import RunError
from counterturn.learner.model.lm_head import Finish, Scores, score_tokens
from counterturn.learner.tree.context_parallel import PassSlice
from counterturn.learner.tree.layout import Layout
from counterturn.learner.tree.passes import Pass
from counterturn.learner.tree.token_masks import TokenMasks
from counterturn.learner.vision.image_tokens import ImageInput, ImageInputs, Ints, unpack_image_ids


def vision_modules(model: Any) -> Iterator[nn.Module]:
    """Yields the parts beside the language model, such as an image encoder and its connector. They are not trained."""
    body, head = language_model(model), model.get_output_embeddings()

    def beside(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if child is not body and child is not head:
                yield from beside(child) if body in child.modules() else [child]

    return beside(model) if "text_config" in model.config.sub_configs else iter(())


def language_model(model: Any) -> Any:
    """Returns the decoder: the embeddings, the layers and the final norm, without the LM head."""
    body = model.get_decoder()
    if body is model or not isinstance(body, PreTrainedModel):  # transformers goes by names, which some use otherwise.
        return next(child for child in model.children() if isinstance(child, PreTrainedModel))
    return body


def decoder_layers(model: Any) -> list[Any]:
    """Returns the decoder's layers in order, whatever the model calls them."""
    stacks = (module for module in language_model(model).modules() if isinstance(module, nn.ModuleList))
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


def tree_scores(
    model: Any,
    layout: Pass | PassSlice,
    dtype: torch.dtype,
    temperature: float = 1.0,
    others: Tensor | None = None,
    heads: nn.Module | None = None,
    fused: bool = False,
) -> Scores:
    """Returns the scores [scored tokens] of a pass's sequences, in order, computed in `dtype`.

    `others` [scored tokens, M] names more tokens to score at the same positions. `heads` reads the hidden states.
    """
    head = model.get_output_embeddings()
    device = head.weight.device
    rows, targets, inverse = (
        torch.from_numpy(array).to(device) for array in (layout.rows, layout.targets, layout.inverse)
    )
    masks = TokenMasks.unpacked(layout.masks, len(head.weight), device)
    if others is not None:  # Two sequences may ask about different tokens at the same node.
        masks = masks.rows(inverse) if masks else None
        rows, targets, inverse = rows[inverse], targets[inverse], torch.arange(len(inverse), device=device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        states = last_hidden(model, layout.tokens[None], layout.rotary[None], layout.image_inputs, layout)
    hidden = layout.with_earlier(states[0]).index_select(0, rows)
    finish = Finish.of(model)
    scores = score_tokens(hidden.to(dtype), head.weight, targets, temperature, others, head.bias, finish, masks, fused)
    scores = scores._replace(heads=heads(hidden)) if heads else scores
    return Scores(*(values.index_select(0, inverse) for values in scores))


def last_hidden(model: Any, tokens: Ints, positions: Ints, image_inputs: ImageInputs, layout: Layout) -> Tensor:
    """Returns the final hidden states [batch, tokens, width] for `tokens` and `positions` [batch, tokens].

    `positions` counts every token as one, less the `savings` of earlier images.
    """
    body = language_model(model)
    device = body.get_input_embeddings().weight.device
    if image_inputs and (tokens < 0).any():
        inputs = _with_images(model, tokens, positions, image_inputs, device)
    else:
        inputs = {
            "input_ids": torch.from_numpy(tokens).to(device),
            "position_ids": torch.from_numpy(positions).to(device),
        }
    hidden: Tensor = body(**inputs, use_cache=False, layout=layout).last_hidden_state
    return hidden


def _with_images(
    model: Any, tokens: Ints, positions: Ints, image_inputs: ImageInputs, device: torch.device
) -> dict[str, Any]:
    """Returns the decoder's arguments, with the images' features in place of the embeddings of their tokens."""
    is_image = tokens < 0
    keys, numbers = unpack_image_ids(tokens[is_image])
    runs = np.flatnonzero(np.diff(keys, prepend=-1))
    shown = [
        (image_inputs[key], indices)
        for key, indices in zip(keys[runs].tolist(), np.split(numbers, runs[1:]), strict=True)
    ]
    first, *deeper = torch.cat([_features(model, image, device)[:, indices] for image, indices in shown], 1).to(device)

    mask = torch.from_numpy(is_image).to(device)
    embedded = model.get_input_embeddings()(torch.from_numpy(tokens.clip(min=0)).to(device))
    inputs = {"inputs_embeds": embedded.masked_scatter(mask[..., None], first.to(embedded.dtype))}
    if deeper:  # Qwen3-VL adds features from within its encoder to its first layers' outputs.
        inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}

    if any(image.grid for image, _ in shown):  # Time, row and column, each from the image's first position.
        columns = np.concatenate([np.full(len(indices), image.grid[1]) for image, indices in shown if image.grid])
        start, positions = positions[is_image] - numbers, np.stack([positions] * 3)
        positions[:, is_image] = start, start + numbers // columns, start + numbers % columns
    return inputs | {"position_ids": torch.from_numpy(positions).to(device)}


@torch.no_grad()
def _features(model: Any, image: ImageInput, device: torch.device) -> Tensor:
    """Returns an image's features [levels, tokens, width], and runs the encoder only the first time.

    They are kept in the host's memory, since a group's features may be more than a GPU has to spare.
    """
    if image.features is None:
        out = model.model.get_image_features(**{key: indices.to(device) for key, indices in image.pixels().items()})
        levels = [out.pooler_output, *(getattr(out, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat(list(level)) for level in levels]).cpu()
        if features.shape[1] != image.count:
            raise RunError(
                f"The image {image.name} has {image.count} tokens in the context, and the model's encoder gives "
                f"{features.shape[1]}. Check model.images."
            )
        image.features = features
    return image.features

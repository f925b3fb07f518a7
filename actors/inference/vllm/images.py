"""Hands vLLM a prompt's images as the learner's own pixels, at the positions of the prompt's negative ids.

vLLM's processor would resize them in another way, and would take a sampled placeholder token for an image.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from counterturn.actors.inference.engine import GenerationRequest
from counterturn.learner.vision.image_tokens import unpack_image_ids
from counterturn.learner.vision.processor import ImageProcessor, ProcessedImage


def image_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns vLLM's engine arguments for images. By default, vLLM would normalise Qwen-VL's pixels a second time."""
    return {"limit_mm_per_prompt": {"video": 0}, "mm_processor_kwargs": dict(settings), "mm_device_do_normalize": False}


class ImagePrompts:
    """Builds vLLM's multimodal prompts, and sends an image's pixels only if the engine does not hold them."""

    def __init__(self, llm: Any, image_processor: ImageProcessor, dtype: torch.dtype) -> None:
        self._processor = image_processor
        self._dtype = dtype
        self._sent = llm.renderer.mm_processor_cache
        """vLLM's own account of the pixels that its engine still holds."""
        self._preparing = asyncio.Lock()

    async def prompt(self, request: GenerationRequest, salt: str, resend: bool) -> Any:
        """Returns vLLM's input for a request with images. With `resend`, it holds the pixels of cached ones too."""
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        ids = np.array(request.prompt)
        image_inputs = self._processor.image_inputs(request.images)
        places = np.flatnonzero(ids < 0)
        keys, numbers = unpack_image_ids(ids[places])
        shown = [image_inputs[key] for key in keys[numbers == 0].tolist()]
        ranges = []
        for span in np.split(places, np.flatnonzero(numbers == 0)[1:]):
            embedded = torch.from_numpy(ids[span[0] : span[-1] + 1] < 0)  # Text stands between an image's tiles.
            ranges.append(PlaceholderRange(int(span[0]), len(embedded), None if embedded.all() else embedded))
        return mm_input(
            np.where(ids < 0, self._processor.token, ids).tolist(),
            MultiModalKwargsItems(image=[await self._item(picture, resend) for picture in shown]),
            {"image": [picture.name for picture in shown]},
            {"image": ranges},
            cache_salt=salt,
        )

    async def _item(self, picture: ProcessedImage, resend: bool) -> Any:
        """Returns an image's fields for vLLM, or None if the engine already holds them."""
        async with self._preparing:  # A group's episodes ask for the same page at once.
            if self._sent and self._sent.is_cached_item(picture.name) and not resend:
                self._sent.touch_sender_cache_item(picture.name)
                return None
            item = await asyncio.to_thread(self._fields, picture)
            if self._sent:
                self._sent.get_and_update_item((item, []), picture.name)
            return item

    def _fields(self, picture: ProcessedImage) -> Any:
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        fields = picture.pixels()
        if picture.grid is None:  # One image's tiles.
            fields = {name: value[0] for name, value in fields.items()}
            fields["num_patches"] = torch.tensor([len(fields["pixel_values"])])
        fields["pixel_values"] = fields["pixel_values"].to(self._dtype)
        rows = MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(fields["pixel_values"])]))
        kinds = {
            name: rows if name.startswith("pixel_") else MultiModalFieldConfig.batched("image", keep_on_cpu=True)
            for name in fields
        }
        return MultiModalKwargsItems.from_hf_inputs(fields, kinds)["image"][0]

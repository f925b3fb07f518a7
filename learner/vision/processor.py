"""Prepares images for a vision-language model: their tokens in the context, and the pixels for its encoder."""

import io
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import transformers
from torch import Tensor

from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.images import NAME, Images, names_in, size_of
from counterturn.envs.core.protocol import Message
from counterturn.learner.control_tokens import BREAK
from counterturn.learner.vision.image_tokens import NUMBER_BITS, by_key, image_token_ids, key_of, keys_in

SETTINGS = ("size", "do_image_splitting")
"""What `model.images` may set. Other settings belong to the weights, or would make tokens and features disagree."""
NAMED = f"{uuid.uuid4().hex}image"
"""In a rendered text, this and an image's name stand in place of the template's placeholder."""
AROUND = "<fake_token_around_image>"
NOT_A_VLM = (
    "The environment shows images, and the model does not see them. "
    "Use a Qwen3-VL or SmolVLM model, or the environment's text mode."
)


@dataclass(eq=False)
class ProcessedImage:
    """The `ImageInput` of one image file. Its pixels are computed on demand, and its features are kept."""

    name: str
    count: int
    grid: tuple[int, int] | None
    file: bytes = field(repr=False)
    processor: Any = field(repr=False)
    features: Tensor | None = None

    def pixels(self) -> dict[str, Any]:
        """Returns the arguments of the model's image encoder. Transparent parts become white."""
        from PIL import Image

        image: Image.Image = Image.open(io.BytesIO(self.file))
        image = (image.point(lambda value: value / 257) if image.mode.startswith("I") else image).convert("RGBA")
        opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return dict(self.processor([opaque], return_tensors="pt"))


class ImageProcessor:
    """Lays out a vision-language model's images as tokens, and gives their pixels to its encoder."""

    def __init__(self, name: str, path: str, config: Any, placeholder: str, settings: Mapping[str, Any]) -> None:
        """`name` is that of the image processor's class in transformers."""
        kind = getattr(transformers, name)
        self._by_patches = hasattr(kind, "merge_size")
        """Whether an image is one grid of merged patches, as Qwen's are, and not cut into tiles."""
        known = [key for key in SETTINGS if key in kind.valid_kwargs.__annotations__]
        for key in settings.keys() - set(known):
            raise InputError(f"Unknown key model.images.{key}. {suggest(key, known)}")
        self._config = config
        self.placeholder = placeholder
        self.token: int = config.image_token_id
        self._shown: WeakValueDictionary[str, ProcessedImage] = WeakValueDictionary()
        try:
            size = dict(kind.from_pretrained(path).size) | settings.get("size", {})
            self._processor = kind.from_pretrained(path, **{**settings, "size": size})
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot set up the image processor of {path} with model.images: {error}") from error
        self.settings = {**settings, "size": size} if settings else {}
        """The run's changes to the image processor, which an export keeps."""
        require(
            all(isinstance(edge, int) and edge > 0 for edge in size.values()), "model.images.size holds whole numbers."
        )
        if self._by_patches:
            require(
                size["shortest_edge"] <= size["longest_edge"],
                f"model.images.size.longest_edge is in pixels, and is below shortest_edge={size['shortest_edge']}.",
            )
        else:  # Otherwise transformers' count of the tiles differs from the tiles that it cuts.
            tile = self._processor.max_image_size["longest_edge"]
            require(size["longest_edge"] % tile == 0, f"model.images.size.longest_edge must be a multiple of {tile}.")

    def image_inputs(self, images: Images) -> dict[int, ProcessedImage]:
        """Returns the processed images by key. While anyone holds one it is the same object, and so is encoded once."""
        return by_key(self._processed(name, file) for name, file in images.items())

    def with_parts(self, message: Message) -> Message:
        """Returns the message with its content as a list of text and image parts, as the chat template expects."""
        images = [{"type": "image"}] * len(names_in([message]))
        text = message["content"]
        parts = [{"type": "text", "text": text}] * bool(text or not (images or message.get("tool_calls"))) + images
        return {key: value for key, value in message.items() if key != "images"} | {"content": parts}

    def named(self, rendered: str, messages: Iterable[Message]) -> str:
        """Replaces each placeholder in a rendered conversation by `NAMED` and the name of its image."""
        first, *rest = rendered.split(self.placeholder)
        names = names_in(messages)
        require(len(names) == len(rest), "The model's chat template leaves out the images of some of these messages.")
        return first + "".join(f"{NAMED}{name}{after}" for name, after in zip(names, rest, strict=True))

    def spelled(self, text: str) -> tuple[str, list[str]]:
        """Expands each image of a `named` text into its tokens, and returns that text and the images' names."""
        names: list[str] = []

        def spell(found: re.Match[str]) -> str:
            names.append(found[1])
            return self._layout(found[1])[0]

        text = text.replace(self.placeholder, f"{self.placeholder[0]}{BREAK}{self.placeholder[1:]}")
        return re.sub(f"{NAMED}({NAME.pattern})", spell, text), names

    def with_image_ids(self, ids: Sequence[int], names: Sequence[str]) -> list[int]:
        """Returns the ids with image token ids in place of the placeholders, which must be those of these images."""
        if not names:
            return list(ids)
        array = np.array(ids)
        image_ids = np.concatenate([image_token_ids(name, self._layout(name)[1]) for name in names])
        require(
            (array == self.token).sum() == len(image_ids),
            "The episodes were played with other model.images settings, which gave their images other tokens.",
        )
        array[array == self.token] = image_ids
        return list(array.tolist())

    def episode_with_image_ids(self, episode: Episode) -> Episode:
        """Returns a copy of the episode whose contexts have image token ids in place of placeholders."""
        for name in {name for turn in episode.turns for name in turn.images} - episode.images.keys():
            raise InputError(f"An episode shows the image {name}, and its file is not with it.")
        turns = [replace(turn, suffix=self.with_image_ids(turn.suffix, turn.images)) for turn in episode.turns]
        return replace(episode, turns=turns)

    def restore_placeholders(self, turn: Turn, images: Iterable[str]) -> None:
        """Turns a turn's image token ids back into the placeholders that the record holds, and notes their images."""
        names = {key_of(name): name for name in images}
        turn.images = [names[key] for key in keys_in(turn.suffix)]
        turn.suffix = [self.token if token < 0 else token for token in turn.suffix]

    def _processed(self, name: str, file: bytes) -> ProcessedImage:
        return self._shown.setdefault(name, ProcessedImage(name, *self._layout(name)[1:], file, self._processor))

    def _layout(self, name: str) -> tuple[str, int, tuple[int, int] | None]:
        """Returns the text that stands for an image, the number of placeholders in it, and their grid."""
        width, height = size_of(name)
        layout = self._patches(height, width) if self._by_patches else self._tiles(height, width)
        require(layout[1] < 2**NUMBER_BITS, f"The image {name} would take {layout[1]} tokens.")
        return layout

    def _patches(self, height: int, width: int) -> tuple[str, int, tuple[int, int]]:
        """Returns Qwen3-VL's layout, which has one placeholder for each merged patch."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = self._processor.patch_size * self._processor.merge_size
        size = self._processor.size
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        rows, columns = height // side, width // side
        return self.placeholder * rows * columns, rows * columns, (rows, columns)

    def _tiles(self, height: int, width: int) -> tuple[str, int, None]:
        """Returns SmolVLM's layout, which has rows of tiles, and then the whole image as one more tile."""
        vision = self._config.vision_config
        each = (vision.image_size // vision.patch_size // self._config.scale_factor) ** 2
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, {})
        tile = self.placeholder * each
        lines = ["".join(f"{AROUND}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        text = "\n".join([*lines, *[""] * bool(lines), f"{AROUND}<global-img>{tile}{AROUND}"])
        return text, each * (rows * columns + 1), None

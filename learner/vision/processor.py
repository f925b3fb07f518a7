"""What an image is to a vision-language model before its encoder runs: tokens in the context, and pixels."""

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
from counterturn.learner.vision.image_tokens import NUMBER_BITS, by_key, key_of, keys_in, marks_of

PROCESSORS = {
    "idefics3": "Idefics3ImageProcessorPil",
    "smolvlm": "SmolVLMImageProcessorPil",
    "qwen3_vl": "Qwen2VLImageProcessorPil",
}
"""By architecture. These resize with Pillow, and so give the same pixels on every machine."""
SETTINGS = ("size", "do_image_splitting")
"""The others belong to the model's weights, or would part its tokens from its features."""
NAMED = f"{uuid.uuid4().hex}image"
"""In a rendered text, this and an image's name stand in place of the template's placeholder."""
AROUND = "<fake_token_around_image>"
CANNOT_SEE = (
    "The environment shows images, and the model does not see them. "
    "Use a Qwen3-VL or SmolVLM model, or the environment's text mode."
)


@dataclass(eq=False)
class ProcessedImage:
    """A `Picture`."""

    name: str
    count: int
    grid: tuple[int, int] | None
    file: bytes = field(repr=False)
    processor: Any = field(repr=False)
    features: Tensor | None = None

    def pixels(self) -> dict[str, Any]:
        """The arguments of the model's image encoder."""
        from PIL import Image

        image: Image.Image = Image.open(io.BytesIO(self.file))
        image = (image.point(lambda value: value / 257) if image.mode.startswith("I") else image).convert("RGBA")
        opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return dict(self.processor([opaque], return_tensors="pt"))


class ImageProcessor:
    """Lays out a vision-language model's images as tokens, and gives their pixels to its encoder."""

    def __init__(self, path: str, config: Any, placeholder: str, settings: Mapping[str, Any]) -> None:
        kind = getattr(transformers, PROCESSORS[config.model_type])
        known = [key for key in SETTINGS if key in kind.valid_kwargs.__annotations__]
        for key in settings.keys() - set(known):
            raise InputError(f"Unknown key model.images.{key}. {suggest(key, known)}")
        self._config, self.placeholder = config, placeholder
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
            all(isinstance(own, int) and own > 0 for own in size.values()), "model.images.size holds whole numbers."
        )
        if config.model_type == "qwen3_vl":
            require(
                size["shortest_edge"] <= size["longest_edge"],
                f"model.images.size.longest_edge is in pixels, and is below shortest_edge={size['shortest_edge']}.",
            )
        else:  # Otherwise transformers' count of the tiles differs from the tiles that it cuts.
            tile = self._processor.max_image_size["longest_edge"]
            require(size["longest_edge"] % tile == 0, f"model.images.size.longest_edge must be a multiple of {tile}.")

    def pictures(self, images: Images) -> dict[int, ProcessedImage]:
        """For as long as somebody holds a picture it is the same object, and so is encoded once."""
        return by_key(self._picture(name, file) for name, file in images.items())

    def with_parts(self, message: Message) -> Message:
        """As the chat template wants it."""
        images, text = [{"type": "image"}] * len(names_in([message])), message["content"]
        parts = [{"type": "text", "text": text}] * bool(text or not (images or message.get("tool_calls"))) + images
        return {key: own for key, own in message.items() if key != "images"} | {"content": parts}

    def named(self, rendered: str, messages: Iterable[Message]) -> str:
        first, *rest = rendered.split(self.placeholder)
        names = names_in(messages)
        require(len(names) == len(rest), "The model's chat template leaves out the images of some of these messages.")
        return first + "".join(f"{NAMED}{name}{after}" for name, after in zip(names, rest, strict=True))

    def spelled(self, text: str) -> tuple[str, list[str]]:
        """A `named` text with each image's tokens written out, and the names."""
        names: list[str] = []

        def spell(found: re.Match[str]) -> str:
            names.append(found[1])
            return self._layout(found[1])[0]

        text = text.replace(self.placeholder, f"{self.placeholder[0]}{BREAK}{self.placeholder[1:]}")
        return re.sub(f"{NAMED}({NAME.pattern})", spell, text), names

    def marked(self, ids: Sequence[int], names: Sequence[str]) -> list[int]:
        """Ids whose placeholders are those of these images, with marks in their place."""
        if not names:
            return list(ids)
        array, marks = np.array(ids), np.concatenate([marks_of(name, self._layout(name)[1]) for name in names])
        require(
            (array == self.token).sum() == len(marks),
            "The episodes were played with other model.images settings, which gave their images other tokens.",
        )
        array[array == self.token] = marks
        return list(array.tolist())

    def marked_episode(self, episode: Episode) -> Episode:
        for name in {name for turn in episode.turns for name in turn.images} - episode.images.keys():
            raise InputError(f"An episode shows the image {name}, and its file is not with it.")
        turns = [replace(turn, suffix=self.marked(turn.suffix, turn.images)) for turn in episode.turns]
        return replace(episode, turns=turns)

    def unmark(self, turn: Turn, images: Iterable[str]) -> None:
        """The record holds the model's own ids."""
        names = {key_of(name): name for name in images}
        turn.images = [names[key] for key in keys_in(turn.suffix)]
        turn.suffix = [self.token if token < 0 else token for token in turn.suffix]

    def _picture(self, name: str, file: bytes) -> ProcessedImage:
        return self._shown.setdefault(name, ProcessedImage(name, *self._layout(name)[1:], file, self._processor))

    def _layout(self, name: str) -> tuple[str, int, tuple[int, int] | None]:
        """An image's text, how many placeholders that has, and their grid."""
        width, height = size_of(name)
        layout = self._patches(height, width) if self._config.model_type == "qwen3_vl" else self._tiles(height, width)
        require(layout[1] < 2**NUMBER_BITS, f"The image {name} would take {layout[1]} tokens.")
        return layout

    def _patches(self, height: int, width: int) -> tuple[str, int, tuple[int, int]]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self._processor.patch_size * self._processor.merge_size, self._processor.size
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        rows, columns = height // side, width // side
        return self.placeholder * rows * columns, rows * columns, (rows, columns)

    def _tiles(self, height: int, width: int) -> tuple[str, int, None]:
        """Rows of tiles, and then the whole image as one more."""
        vision = self._config.vision_config
        each = (vision.image_size // vision.patch_size // self._config.scale_factor) ** 2
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, {})
        tile = self.placeholder * each
        lines = ["".join(f"{AROUND}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        text = "\n".join([*lines, *[""] * bool(lines), f"{AROUND}<global-img>{tile}{AROUND}"])
        return text, each * (rows * columns + 1), None

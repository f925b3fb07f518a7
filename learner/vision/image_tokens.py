"""Defines image token ids, which stand for an image's placeholder tokens and differ from one image to the next.

A model uses the same placeholder id for every image. Whatever compares token sequences (the prefix tree, a KV cache,
the record's shared prefix) is given image token ids instead, and so never takes two images for one. An image token id
is negative. It packs a key of its image with the token's number within that image.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from counterturn.envs.core.errors import RunError
from counterturn.envs.core.images import Images

Ints = NDArray[np.int64]
NUMBER_BITS = 18
"""The low bits of an image token id, which hold the token's number within its image."""


class ImageInput(Protocol):
    """An image, processed for one model."""

    name: str
    count: int
    """The number of its placeholder tokens."""
    grid: tuple[int, int] | None
    """The rows and columns of those tokens, for a model whose positions have two dimensions."""
    features: Tensor | None
    """[levels, tokens, width]: the image encoder's output, once it has run."""

    def pixels(self) -> dict[str, Any]:
        """Returns the arguments of the model's image encoder."""


ImageInputs = Mapping[int, ImageInput]
"""Processed images, by `key_of` their names."""
P = TypeVar("P", bound=ImageInput)


def key_of(name: str) -> int:
    """Returns an image's key, which is the first 44 bits of the hash in its name."""
    return int(name[:11], 16)


def image_token_ids(name: str, count: int) -> Ints:
    """Returns the `count` image token ids of the image with this name."""
    return ~(key_of(name) << NUMBER_BITS | np.arange(count))


def unpack_image_ids(image_ids: Ints) -> tuple[Ints, Ints]:
    """Unpacks image token ids [tokens] into their images' keys and their numbers within those, both [tokens]."""
    return ~image_ids >> NUMBER_BITS, ~image_ids & (2**NUMBER_BITS - 1)


def keys_in(ids: Sequence[int] | Ints) -> list[int]:
    """Returns the keys of the images that begin in the ids, in order."""
    array = np.asarray(ids, np.int64)
    keys, numbers = unpack_image_ids(array[array < 0])
    return list(keys[numbers == 0].tolist())


def images_in(ids: Sequence[int], images: Images) -> Images:
    """Returns only the images that the ids show, so that a request carries no others."""
    shown = set(keys_in(ids)) if images else ()
    return {name: image for name, image in images.items() if key_of(name) in shown}


def by_key(image_inputs: Iterable[P]) -> dict[int, P]:
    """Returns the images by key. It raises `RunError` if two different images have the same key."""
    found: dict[int, P] = {}
    for image in image_inputs:
        if (other := found.setdefault(key_of(image.name), image)).name != image.name:
            raise RunError(f"The hashes of the images {other.name} and {image.name} begin alike.")
    return found


def position_savings(ids: Ints, image_inputs: ImageInputs) -> Ints:
    """Returns, for each of `ids` [tokens], by how much it lowers the rotary positions of all later tokens.

    With two-dimensional positions, an image takes only as many positions as its longer side has tokens. The difference
    stands at the image's last token, and all other tokens have 0.
    """
    saved = np.zeros_like(ids)
    for image in image_inputs.values():
        if image.grid:
            saved[ids == image_token_ids(image.name, 1)[0] - (image.count - 1)] = image.count - max(image.grid)
    return saved

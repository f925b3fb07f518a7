"""Marks: ids that stand for an image's placeholder tokens, and differ from one image to the next.

A model sees the same placeholder for every image. Whatever compares token sequences (the prefix tree, a cache, the
record's shared prefix) is given marks in their place, and so never takes two images for one. A mark is negative, and
holds a key of its image and its own number there.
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


class ImageInput(Protocol):
    """An image as one model sees it."""

    name: str
    count: int
    """Of its placeholder tokens."""
    grid: tuple[int, int] | None
    """Their rows and columns, for a model whose positions have two dimensions."""
    features: Tensor | None
    """[levels, tokens, width], once it has been encoded."""

    def pixels(self) -> dict[str, Any]: ...


Pictures = Mapping[int, ImageInput]
"""By key."""
P = TypeVar("P", bound=ImageInput)


def key_of(name: str) -> int:
    return int(name[:11], 16)


def marks_of(name: str, count: int) -> Ints:
    return ~(key_of(name) << NUMBER_BITS | np.arange(count))


def read_marks(marks: Ints) -> tuple[Ints, Ints]:
    """Each one's key and number."""
    return ~marks >> NUMBER_BITS, ~marks & (2**NUMBER_BITS - 1)


def keys_in(ids: Sequence[int] | Ints) -> list[int]:
    """Of the images that begin in the ids, in order."""
    array = np.asarray(ids, np.int64)
    keys, numbers = read_marks(array[array < 0])
    return list(keys[numbers == 0].tolist())


def images_in(ids: Sequence[int], images: Images) -> Images:
    """Those that the ids show, so that a request carries no others."""
    shown = set(keys_in(ids)) if images else ()
    return {name: image for name, image in images.items() if key_of(name) in shown}


def by_key(pictures: Iterable[P]) -> dict[int, P]:
    found: dict[int, P] = {}
    for picture in pictures:
        if (other := found.setdefault(key_of(picture.name), picture)).name != picture.name:
            raise RunError(f"The hashes of the images {other.name} and {picture.name} begin alike.")
    return found


def savings(ids: Ints, pictures: Pictures) -> Ints:
    """How many positions each token takes off those that follow it.

    In two dimensions an image takes only as many positions as its longer side has tokens.
    """
    saved = np.zeros_like(ids)
    for picture in pictures.values():
        if picture.grid:
            saved[ids == marks_of(picture.name, 1)[0] - (picture.count - 1)] = picture.count - max(picture.grid)
    return saved

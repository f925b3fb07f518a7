"""Measures how similar two screenshots are."""

import io
import statistics
from typing import TYPE_CHECKING

from counterturn.envs.core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

CELLS = (8, 32, 128)
"""Colours are averaged over squares with these sides, in pixels. The larger ones forgive a small shift."""


def require_pillow() -> None:
    """Raises `InputError` with the install command unless Pillow is installed."""
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise InputError("env.track=frontend needs Pillow. Install it: pip install 'counterturn[colbench]'") from None


def is_blank(png: bytes) -> bool:
    """Returns whether nothing in the screenshot stands out from its background."""
    return not any(_foreground(_decode(png), CELLS[0])[1])


def similarity(png: bytes, reference: bytes) -> float:
    """Returns the similarity of two screenshots, from 0 to 1. A blank page gets 0.

    It is the overlap of what stands out from each background, times the closeness of the two backgrounds, averaged over
    the `CELLS`.
    """
    images = (_decode(png), _decode(reference))
    scores = []
    for cell in CELLS:
        (ground, marks), (wanted_ground, wanted) = (_foreground(image, cell) for image in images)
        if total := sum(map(abs, marks + wanted)):
            overlap = 1 - sum(abs(a - b) for a, b in zip(marks, wanted, strict=True)) / total
            distance = statistics.fmean(abs(a - b) for a, b in zip(ground, wanted_ground, strict=True))
            scores.append(overlap * (1 - distance / 255))
    return statistics.fmean(scores or [0.0])


def _decode(png: bytes) -> "Image":
    from PIL import Image

    return Image.open(io.BytesIO(png), formats=["PNG"]).convert("RGB")


def _foreground(image: "Image", cell: int) -> tuple[list[int], list[int]]:
    """Returns the background, which is the median colour, and each cell's difference from it by channel."""
    ground = [statistics.median_low(channel.tobytes()) for channel in image.reduce(CELLS[0]).split()]
    channels = zip(image.reduce(cell).split(), ground, strict=True)
    return ground, [value - level for channel, level in channels for value in channel.tobytes()]

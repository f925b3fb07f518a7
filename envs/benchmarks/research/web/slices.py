"""Cuts a page's screenshot into the images that the policy is shown."""

import io

from PIL import Image, ImageChops

MARGIN = 16
"""This many pixels of a page's blank end are kept."""
LOWEST = 128
"""A page is never cropped to fewer pixels than this."""


def spans(height: int, slice_height: int, overlap: int) -> list[tuple[int, int]]:
    """Returns each slice's top and bottom. No slice lies wholly within the one before it."""
    tops = range(0, max(1, height - overlap), slice_height - overlap)
    return [(top, min(top + slice_height, height)) for top in tops]


def slices(screenshot: bytes, slice_height: int, overlap: int, scale: float) -> list[bytes]:
    """Returns a screenshot as scaled, overlapping PNG slices.

    The blank end of the page is cropped first: a short page fills only the top of the window, and the rest would cost
    tokens.
    """
    page = Image.open(io.BytesIO(screenshot)).convert("RGB")
    files = []
    last_row = page.crop((0, page.height - 1, page.width, page.height)).resize(page.size, Image.Resampling.NEAREST)
    content = ImageChops.difference(page, last_row).getbbox()
    height = min(page.height, max(LOWEST, content[3] + MARGIN if content else 0))
    for top, bottom in spans(height, slice_height, overlap):
        # A processor refuses a sliver, which the last slice could be without an overlap.
        piece = page.crop((0, max(0, min(top, bottom - MARGIN)), page.width, bottom))
        file = io.BytesIO()
        size = (max(1, round(piece.width * scale)), max(1, round(piece.height * scale)))
        piece.resize(size, Image.Resampling.LANCZOS).save(file, "PNG", compress_level=3)
        files.append(file.getvalue())
    return files

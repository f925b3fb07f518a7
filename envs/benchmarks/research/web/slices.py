"""Cuts a page's screenshot into the images that the policy is shown."""

import io

from PIL import Image, ImageChops

MARGIN, LOWEST = 16, 128
"""Pixels: what is kept of the blank end of a page, and the least height."""


def spans(height: int, slice_height: int, overlap: int) -> list[tuple[int, int]]:
    """Each slice's top and bottom. None lies wholly within the one before."""
    tops = range(0, max(1, height - overlap), slice_height - overlap)
    return [(top, min(top + slice_height, height)) for top in tops]


def slices(screenshot: bytes, slice_height: int, overlap: int, scale: float) -> list[bytes]:
    """PNG files. A short page fills only the top of the window, and the blank rest would cost tokens."""
    page, files = Image.open(io.BytesIO(screenshot)).convert("RGB"), []
    last_row = page.crop((0, page.height - 1, page.width, page.height)).resize(page.size, Image.Resampling.NEAREST)
    content = ImageChops.difference(page, last_row).getbbox()
    height = min(page.height, max(LOWEST, content[3] + MARGIN if content else 0))
    for top, bottom in spans(height, slice_height, overlap):
        # A processor refuses a sliver, which the last slice could be without an overlap.
        piece, file = page.crop((0, max(0, min(top, bottom - MARGIN)), page.width, bottom)), io.BytesIO()
        size = (max(1, round(piece.width * scale)), max(1, round(piece.height * scale)))
        piece.resize(size, Image.Resampling.LANCZOS).save(file, "PNG", compress_level=3)
        files.append(file.getvalue())
    return files

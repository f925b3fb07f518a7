"""The keys that say how a page is fetched and shown."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from counterturn.envs.errors import require

RANGES = {"width": (64, 2560), "max_height": (128, 30_000), "slice_height": (128, 12_000), "scale": (0.1, 1)}
"""Within these, every slice has a size and a shape that a model's processor takes."""


@dataclass(kw_only=True)
class FetchOptions:
    mode: Literal["text", "snapshot"] = "text"
    """Snapshots need a vision-language policy and Chromium."""
    max_characters: int = 20_000
    """Of a page in text mode."""
    width: int = 1280
    max_height: int = 20_000
    slice_height: int = 4480
    overlap: int = 112
    """These four are in pixels, before scaling."""
    scale: float = 0.7
    page_seconds: float = 30.0
    """For the download of a page, and again for rendering it."""
    page_bytes: int = 20_000_000
    """For a page with all its parts, after decompression."""
    renders: int = 4
    """Pages that a process renders at once."""
    chromium: str = "chromium"
    chromium_sandbox: bool = True
    cache: Path | None = None
    """By default counterturn/research in the user's cache folder."""
    cache_bytes: int = 20_000_000_000
    retry_seconds: float = 600.0
    """How long a failed fetch, a page with parts missing or an empty search keeps giving the same observation."""

    def check_fetching(self) -> None:
        for key in ("max_characters", "page_seconds", "page_bytes", "renders", "cache_bytes"):
            require(getattr(self, key) > 0, f"env.{key} must be above 0.")
        for key, (least, most) in RANGES.items():
            require(least <= getattr(self, key) <= most, f"env.{key} must be between {least} and {most}.")
        require(0 <= self.overlap < self.slice_height, "env.overlap must be at least 0, and below env.slice_height.")
        require(
            self.mode == "text" or shutil.which(self.chromium),
            f"env.mode=snapshot needs a browser, and there is no program {self.chromium}. "
            "Install it with apt-get install chromium, or set env.chromium.",
        )

    def cache_folder(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return self.cache or home / "counterturn" / "research"

    def appearance(self) -> tuple[object, ...]:
        """Whatever changes how a page comes out."""
        sizes = (self.width, self.max_height, self.slice_height, self.overlap, self.scale) * (self.mode == "snapshot")
        return self.mode, self.max_characters, float(self.page_seconds), self.page_bytes, *sizes

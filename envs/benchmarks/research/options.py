"""The keys that say how a page is fetched and shown."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from counterturn.envs.core.errors import require

RANGES = {"width": (64, 2560), "max_height": (128, 30_000), "slice_height": (128, 12_000), "scale": (0.1, 1)}
"""Within these, every slice has a size and a shape that a model's processor takes."""


@dataclass(kw_only=True)
class FetchOptions:
    mode: Literal["text", "snapshot"] = "text"
    """Snapshots need a vision-language policy and Chromium."""
    max_characters: int = 20_000
    """Of a page in text mode."""
    width: int = 1280
    """Of a snapshot, in pixels before scaling."""
    max_height: int = 20_000
    """The pixels of a page's height that are rendered."""
    slice_height: int = 4480
    """A snapshot is cut into slices of so many pixels."""
    overlap: int = 112
    """Pixels that two slices share."""
    scale: float = 0.7
    """Each slice is scaled by this."""
    page_seconds: float = 30.0
    """For a page's download, and again for its rendering. Its parts have the first half of that."""
    page_bytes: int = 20_000_000
    """For a page with all its parts, after decompression."""
    renders: int = 4
    """Pages that a sandbox renders at once. Waiting for a turn counts toward `rollout.step_deadline`."""
    chromium: str = "chromium"
    """The browser's name on PATH, or its path."""
    chromium_sandbox: bool = True
    """A container without user namespaces needs false."""
    cache: Path | None = None
    """The cache's folder: by default `counterturn/research` in `$XDG_CACHE_HOME` or `~/.cache`."""
    cache_bytes: int = 20_000_000_000
    """The cache's size."""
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

"""Defines the recipe keys that say how a page is fetched and shown."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from counterturn.envs.core.errors import require

RANGES = {"width": (64, 2560), "max_height": (128, 30_000), "slice_height": (128, 12_000), "scale": (0.1, 1)}
"""Within these ranges, every slice has a size and a shape that a model's image processor accepts."""


@dataclass(kw_only=True)
class FetchOptions:
    """Holds the `env.*` keys for downloading, rendering and caching pages. The `Research` environment inherits them."""

    mode: Literal["text", "snapshot"] = "text"
    """Chooses whether pages are shown as text or as screenshots.

    `snapshot` needs a vision-language policy and Chromium.
    """
    max_characters: int = 20_000
    """In text mode, a page is cut at this many characters."""
    width: int = 1280
    """Sets a snapshot's width, in pixels before scaling."""
    max_height: int = 20_000
    """Only this many pixels from the top of a page are rendered."""
    slice_height: int = 4480
    """A snapshot is cut into slices that are this many pixels high."""
    overlap: int = 112
    """Neighbouring slices overlap by this many pixels."""
    scale: float = 0.7
    """Each slice is scaled by this factor."""
    page_seconds: float = 30.0
    """Limits the time for a page's download, and again for its rendering.

    Its parts, such as images and scripts, must load in the first half of the rendering time.
    """
    page_bytes: int = 20_000_000
    """Limits the size of a page with all its parts, after decompression."""
    renders: int = 4
    """Sets how many pages a sandbox renders at once. Time in the queue counts toward `rollout.step_deadline`."""
    chromium: str = "chromium"
    """Gives the browser's name on PATH, or its path."""
    chromium_sandbox: bool = True
    """Turns on Chromium's own sandbox. Set it to false in a container without user namespaces."""
    cache: Path | None = None
    """Names the cache's folder, by default `counterturn/research` in `$XDG_CACHE_HOME` or `~/.cache`."""
    cache_bytes: int = 20_000_000_000
    """Limits the cache's size. The least recently used entries are removed first."""
    retry_seconds: float = 600.0
    """A failed fetch, a page with parts missing or an empty search is cached for this long, and then tried again."""

    def check_fetching(self) -> None:
        """Raises `InputError` if a key is out of range, or if snapshots are asked for and there is no browser."""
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
        """Returns the cache's folder, with the default applied."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return self.cache or home / "counterturn" / "research"

    def appearance(self) -> tuple[object, ...]:
        """Returns the settings that change how a page comes out, which are part of its cache key."""
        sizes = (self.width, self.max_height, self.slice_height, self.overlap, self.scale) * (self.mode == "snapshot")
        return self.mode, self.max_characters, float(self.page_seconds), self.page_bytes, *sizes

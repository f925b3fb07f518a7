"""Imports in the fork server what libraries import on first use, which every episode would otherwise import again."""

import importlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

from counterturn.envs.hosting.tracebacks import is_users_file

ON_FIRST_CALL = {
    "openai": ("openai.resources.chat", "openai.resources.responses"),
    "anthropic": ("anthropic.resources.messages",),
    "httpx": ("httpcore",),
    "httpx2": ("httpcore2",),
    "anyio": ("anyio._backends._asyncio",),
}
"""What these packages import for their first request. The first episodes start together, before any has reported."""
CLIENTS = {*ON_FIRST_CALL, "httpcore", "httpcore2", "h11", "pydantic", "aiohttp", "requests", "urllib3"}
"""These are preloaded even if the agent's file does not import them. An unknown package may not survive a fork."""


class Preloader:
    """Owns the pipe on which episodes report the modules that they had to import."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._known: set[str] = set()

    def preload(self) -> None:
        """Imports what has been reported so far. The fork server calls it before each fork."""
        names = (
            [] if self._known else [name for user in ON_FIRST_CALL.keys() & sys.modules for name in ON_FIRST_CALL[user]]
        )
        with suppress(BlockingIOError):
            names += os.read(self._reading, 2**20).decode().split()
        _import(name for name in names if name not in self._known)
        self._known.update(names, sys.modules)

    def report(self) -> None:
        """Reports the libraries' modules that this episode has imported. What does not fit is left to a later one."""
        with suppress(BlockingIOError):
            for name, module in list(sys.modules.items()):
                package = name.partition(".")[0]
                if name in self._known or not (package in self._known or package in CLIENTS):
                    continue
                if (file := getattr(module, "__dict__", {}).get("__file__")) and not is_users_file(str(file)):
                    os.write(self._writing, f"{name}\n".encode())


def _import(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # An episode that needs it will import it, and show the error.
            importlib.import_module(name)

"""Commits a checkpoint as soon as the learner's ranks have written their files."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from counterturn.cluster.store.checkpoints import checksums
from counterturn.learner.training.checkpoint import CHECKSUM_SUFFIX

POLL_SECONDS = 0.2


class _Unwritten(Exception):
    """Ends the block of a checkpoint that lacks some of its files, so that it is dropped."""


class CheckpointWrite:
    """Owns a checkpoint's temporary folder while the ranks write their `files` into it.

    A rank takes one call at a time, and may be in a long step, or dead. So the folder is watched instead, for the
    checksum that a rank leaves beside each complete file. `commit` holds the open block of `RunFolder.new_checkpoint`.
    """

    def __init__(
        self, folder: Path, state: dict[str, Any], files: Sequence[str], commit: ExitStack, done: Callable[[], None]
    ) -> None:
        self.folder = folder
        self._state = state
        self._sums = {name: folder / f"{name}{CHECKSUM_SUFFIX}" for name in files}
        self._last_look = asyncio.Event()
        self._task = asyncio.create_task(self._commit_when_written(commit, done))

    async def settle(self) -> bool:
        """Commits the checkpoint if all its files are complete by now, or else drops it. Returns whether it exists."""
        self._last_look.set()
        await asyncio.wait([self._task])
        return not self._task.cancelled() and self._task.result()

    async def wait_while_growing(self, patience: float) -> None:
        """Waits for the commit, unless `patience` seconds pass in which the files do not grow."""
        size = -1
        with suppress(FileNotFoundError):  # The folder has just been renamed, or a rank's write has failed.
            while size < (size := sum(file.stat().st_size for file in self.folder.rglob("*.safetensors"))):
                if (await asyncio.wait([self._task], timeout=patience))[0]:
                    return

    async def _commit_when_written(self, commit: ExitStack, done: Callable[[], None]) -> bool:
        with suppress(_Unwritten), commit:
            await self._until_written()
            self._state["checksums"] = await asyncio.to_thread(self._checksums)
            await asyncio.to_thread(commit.pop_all().close)
            done()
            return True
        return False

    async def _until_written(self) -> None:
        while True:
            is_last = self._last_look.is_set()
            # NFS remembers for a while that a name was missing, but it checks a folder's listing anew each time.
            listed = await asyncio.to_thread(set, self.folder.rglob("*"))
            if listed.issuperset(self._sums.values()):
                return
            if is_last:
                raise _Unwritten
            with suppress(TimeoutError):
                await asyncio.wait_for(self._last_look.wait(), POLL_SECONDS)

    def _checksums(self) -> dict[str, str]:
        known = {name: file.read_text() for name, file in self._sums.items()}
        for file in self._sums.values():
            file.unlink()
        return checksums(self.folder, known)

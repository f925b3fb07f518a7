"""Checks, in a worker, what a run needs of its folder: that every node sees what the others write, and its locks."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from counterturn.cluster.store.atomic import file_checksum, locked, new_folder
from counterturn.envs.core.errors import InputError
from counterturn.learner.doctor.report import Failed, Figures

FILE_BYTES = 2**25
TAKEN = "The folder is locked."

_LOCKS = ExitStack()
"""Keeps a lock from one call to the next."""


def write_share(device: str, folder: Path, name: str) -> tuple[str, Figures]:
    """Writes a file as a checkpoint's is written. Returns its checksum, and how fast it reached the disk."""
    if not folder.is_dir():
        raise Failed(f"It does not see what the driver wrote in {folder.parent}.")
    content = os.urandom(FILE_BYTES)
    began = time.perf_counter()
    with new_folder(folder / name) as partial:
        (partial / "content").write_bytes(content)
    speed = FILE_BYTES / (time.perf_counter() - began) / 1e6
    values: dict[str, float | str] = {"folder": str(folder.parent), "mb_per_s": speed}
    values["free_gib"] = shutil.disk_usage(folder).free / 2**30
    text = "{folder}: locks work; writes at {mb_per_s:.0f} MB/s; {free_gib:.0f} GiB free"
    return file_checksum(folder / name / "content"), Figures(text, values)


def read_shares(device: str, folder: Path, checksums: Mapping[str, str]) -> None:
    """Reads the files that `write_share` wrote under these names, and compares their checksums."""
    for name, checksum in checksums.items():
        file = folder / name / "content"
        if not file.exists():
            raise Failed(f"It does not see the file that {name} wrote.")
        if file_checksum(file) != checksum:
            raise Failed(f"It reads other bytes than {name} wrote.")


def hold_lock(device: str, folder: Path) -> None:
    """Locks the folder as a run does, until `release_lock`."""
    _LOCKS.enter_context(locked(folder, TAKEN))


def require_locked(device: str, folder: Path) -> None:
    """Fails unless another process's lock keeps this one out of the folder."""
    try:
        with locked(folder, TAKEN):
            raise Failed("It got a lock that another process holds, so two runs could train in one folder.")
    except InputError as error:
        if str(error) != TAKEN:
            raise


def release_lock(device: str) -> None:
    """Ends what `hold_lock` began."""
    _LOCKS.close()

"""Writes files and folders atomically, so that a crash leaves each either complete or absent."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from counterturn.envs.core.errors import InputError

PARTIAL = ".partial"


def flush(paths: Iterable[Path]) -> None:
    """Forces files' contents, or folders' entries, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def file_checksum(path: Path) -> str:
    """Returns the SHA-256 of a file, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_file(path: Path, text: str) -> None:
    """Replaces a file's text atomically. If that fails, it leaves nothing behind."""
    partial = path.with_name(f".{path.name}")
    try:
        partial.write_text(text, encoding="utf-8")
        flush([partial])
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def _partial_beside(path: Path) -> Path:
    """Returns a temporary path next to `path`.

    The name is new each time, since the ranks of a trainer that was killed may still be writing under the last one.
    """
    return path.with_name(f"{PARTIAL}-{uuid.uuid4().hex}")


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a temporary folder to fill, which replaces `target` if the block ends without an error."""
    partial = _partial_beside(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        flush([*partial.rglob("*"), partial])
        replaced = target.rename(_partial_beside(target)) if target.exists() else None
        partial.rename(target)
        flush([target.parent])
        if replaced:
            shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Removes a folder, renaming it first so that a crash leaves no part of it under its name."""
    shutil.rmtree(path.rename(_partial_beside(path)), ignore_errors=True)


def sweep(folder: Path) -> None:
    """Removes what a crash left half written or half removed."""
    for partial in folder.glob(f"{PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def locked(folder: Path, taken: str) -> Iterator[None]:
    """Creates the folder and locks it for this process. `taken` is the error message if another process holds it."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(taken) from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()

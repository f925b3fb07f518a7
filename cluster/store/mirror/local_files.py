"""Lists and sums the files of a run's folder that go into its mirror."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from counterturn.cluster.store.mirror.manifest import EXPORTS, SINGLE_FILES
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import RunError

BLOCK_BYTES = 2**22


class LocalFiles:
    """Reads a run's folder while the run writes to it. Files are named by their paths in the folder.

    Only what Counterturn itself has written is listed, so nothing that a user keeps there leaves the machine.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._digests: dict[str, tuple[tuple[int, ...], str]] = {}
        """The SHA-256 of each file that has been read, with its inode, size and time then."""
        self._saved: dict[str, str] = {}
        """The SHA-256 that each file of the listed checkpoints had when it was saved."""

    def name(self, path: Path) -> str:
        """Returns a file's name in the mirror."""
        return path.relative_to(self._run.path).as_posix()

    def names(self, step: int, checkpoints: Iterable[int]) -> list[str]:
        """Returns the files of the run as it was at `step`, with these checkpoints, except those that grow."""
        run = self._run
        names = [name for name in SINGLE_FILES if (run.path / name).is_file()]
        names += [self.name(path) for path in run.episode_files() if run.step_of(path) <= step]
        names += [self.name(path) for path in run.evaluation_files() if step and run.step_of(path) <= step]
        for copied in (run.path / "episodes" / "images", run.evaluations / "images", run.path / "code"):
            names += self._under(copied)
        self._saved = {}
        for saved in checkpoints:
            folder = self.name(run.checkpoints.folder(saved))
            state = run.checkpoints.state(saved)
            tensors = [f"{folder}/{name}" for name in state.get("files", ())]
            names += dict.fromkeys([f"{folder}/state.json", *tensors, *self._under(run.path / folder)])
            self._saved |= {f"{folder}/{name}": digest for name, digest in state.get("checksums", {}).items()}
        return names

    def exports(self) -> list[str]:
        """Returns the files of the exported model and adapter."""
        return [name for folder in EXPORTS for name in self._under(self._run.path / folder)]

    def rows(self, offset: int, step: int) -> list[bytes]:
        """Returns the lines of `metrics.jsonl` from a byte offset up to `step`."""
        rows = self.tail(self._run.metrics, offset).splitlines(keepends=True) if step else []
        return [row for row in rows if row.endswith(b"\n") and json.loads(row)["step"] <= step]

    @staticmethod
    def tail(path: Path, offset: int) -> bytes:
        """Returns a file from a byte offset on."""
        with path.open("rb") as file:
            file.seek(offset)
            return file.read()

    def digest(self, name: str, progressed: Callable[[], None]) -> str:
        """Returns a file's SHA-256. It reads the file only if it is not a checkpoint's, and has changed."""
        if name in self._saved:
            return self._saved[name]
        path = self._run.path / name
        stamp = _stamp(path.stat())
        if self._digests.get(name, [None])[0] != stamp:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(BLOCK_BYTES):
                    digest.update(block)
                    progressed()
            self._digests[name] = stamp, digest.hexdigest()
        return self._digests[name][1]

    def note(self, name: str, status: os.stat_result, digest: str) -> None:
        """Records the SHA-256 of a file that has been read, and raises if a checkpoint has changed on the disk."""
        if self._saved.get(name, digest) != digest:
            raise RunError(f"{self._run.path / name} does not match its checksum, so it is not copied.")
        if not name.startswith(("episodes/", "checkpoints/")):
            self._digests[name] = _stamp(status), digest

    def _under(self, folder: Path) -> list[str]:
        """Returns the files under a folder, without caches and hidden files, which may be half written or secret."""
        names = (self.name(path) for path in sorted(folder.rglob("*")) if path.is_file())
        return [name for name in names if "/." not in name and "/__pycache__/" not in name]


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns

"""How `status` and `scale` reach a live run: by files in its folder, so that no port takes commands."""

import fcntl
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, RunError, require
from counterturn.envs.core.seeds import derive_seed

ANSWER_SECONDS = 60


class ControlFiles:
    def __init__(self, run: Path) -> None:
        self.run, self.path = run, run / ".live"

    @contextmanager
    def held(self) -> Iterator[None]:
        """By the trainer, which holds the run's folder. The system drops this lock however the process ends."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(exist_ok=True)
        try:
            with (self.path / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _register(self.run)
                yield
        finally:
            shutil.rmtree(self.path, ignore_errors=True)

    def is_held(self) -> bool:
        try:
            with (self.path / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def post(self, name: str, message: dict[str, Any]) -> None:
        partial = self.path / f".{name}"
        partial.write_text(json.dumps(message))
        partial.replace(self.path / name)

    def read(self, name: str) -> dict[str, Any] | None:
        """Waits for a message while the run lives."""
        until = time.monotonic() + ANSWER_SECONDS
        while self.is_held():
            with suppress(OSError):  # The file may be replaced under the reader.
                # Listing the folder makes a network file system look again for a file that it has not found before.
                if self.path / name in self.path.iterdir():
                    return dict(json.loads((self.path / name).read_bytes()))
            if time.monotonic() > until:
                raise RunError(f"The run in {self.run} has not answered in {ANSWER_SECONDS} s.")
            time.sleep(0.1)
        return None

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        name, answer = f"{time.time_ns()}-{uuid.uuid4().hex}", None
        try:
            if self.is_held():
                self.post(f"{name}.request", request)
                answer = self.read(f"{name}.answer")
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        finally:
            for path in self.path.glob(f"{name}.*"):
                path.unlink(missing_ok=True)
        if answer is None:
            raise InputError(f"The run in {self.run} is not running. A resume may set the pools' sizes.")
        require("error" not in answer, answer.get("error", ""))
        return answer

    def take_requests(self) -> list[tuple[str, Any]]:
        """Each with the name to post its answer under, the oldest first."""
        requests = []
        for path in sorted(self.path.glob("[!.]*.request")):
            with suppress(FileNotFoundError, ValueError):
                text = path.read_bytes()
                path.unlink()
                requests.append((f"{path.stem}.answer", json.loads(text)))
        return requests


def _links() -> Path | None:
    """A link to each run that this user has trained on this machine. None if the folder is another user's."""
    folder = Path(tempfile.gettempdir(), f"counterturn-runs-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == os.getuid() else None


def _register(run: Path) -> None:
    if links := _links():
        for link in links.iterdir():
            if not os.path.exists(link):  # noqa: PTH110 (`Path.exists` raises where a mount has gone)
                link.unlink(missing_ok=True)
        with suppress(FileExistsError):
            (links / f"{derive_seed(str(run)):x}").symlink_to(run)


def find_run(name: str) -> Path:
    """By its folder, or by its name, which is the folder's last part."""
    if Path(name, "run.json").is_file():
        return Path(name).absolute()
    known = [link.readlink() for link in links.iterdir()] if (links := _links()) else []
    found = [run for run in known if run.name == name and (run / "run.json").is_file()]
    found = [run for run in found if ControlFiles(run).is_held()] or found
    require(
        found,
        f"{name} is not a run's folder, nor the name of a run on this machine. For one on a cluster, add --address.",
    )
    require(len(found) == 1, f"Several runs are named {name}. Give one's folder: {', '.join(map(str, sorted(found)))}.")
    return found[0]

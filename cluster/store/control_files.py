"""Lets `status` and `scale` reach a live run through files in its folder, so that no port accepts commands."""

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
    """The `.live` folder of a run, through which the trainer and other commands exchange JSON messages.

    The run is live exactly while its trainer holds the lock there. Each message is written atomically.
    """

    def __init__(self, run: Path) -> None:
        self.run = run
        self.path = run / ".live"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Marks the run as live during the block. The caller is the trainer, which has locked the run's folder.

        The operating system releases the lock however the process ends.
        """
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
        """Returns whether the run is live."""
        try:
            with (self.path / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def post(self, name: str, message: dict[str, Any]) -> None:
        """Writes a message, in place of any earlier one of that name."""
        partial = self.path / f".{name}"
        partial.write_text(json.dumps(message))
        partial.replace(self.path / name)

    def read(self, name: str) -> dict[str, Any] | None:
        """Waits for a message and returns it, or returns None once the run is not live."""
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
        """Sends a request to the trainer and returns its answer.

        It raises `InputError` if the run is not live, or if the trainer refuses the request.
        """
        name = f"{time.time_ns()}-{uuid.uuid4().hex}"
        answer = None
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
        """Removes and returns the pending requests, oldest first, each with the name to post its answer under."""
        requests = []
        for path in sorted(self.path.glob("[!.]*.request")):
            with suppress(FileNotFoundError, ValueError):
                text = path.read_bytes()
                path.unlink()
                requests.append((f"{path.stem}.answer", json.loads(text)))
        return requests


def _links() -> Path | None:
    """Returns the folder of links to this user's runs on this machine, or None if another user owns it."""
    folder = Path(tempfile.gettempdir(), f"counterturn-runs-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == os.getuid() else None


def _register(run: Path) -> None:
    """Links a run so that it can be found by its name, and removes the links to runs that are gone."""
    if links := _links():
        for link in links.iterdir():
            if not os.path.exists(link):  # noqa: PTH110 (`Path.exists` raises where a mount has gone)
                link.unlink(missing_ok=True)
        with suppress(FileExistsError):
            (links / f"{derive_seed(str(run)):x}").symlink_to(run)


def find_run(name: str) -> Path:
    """Returns the folder of a run, given that folder or the run's name, which is the folder's last part."""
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

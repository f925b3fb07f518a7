"""Lets one job at a time write to a mirror."""

import logging
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from counterturn.cluster.signals import stop_if_interrupted
from counterturn.cluster.store.atomic import write_file
from counterturn.cluster.store.mirror.bucket import Bucket, Reading, StoreDown
from counterturn.cluster.store.mirror.manifest import ELSEWHERE, MANIFEST, Manifest, is_behind, parse_manifest
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import InputError, require

logger = logging.getLogger(__name__)

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 15.0
"""A job that has not renewed its lease for this long counts as dead."""
TOKEN_FILE = ".mirror-token"
"""The file in the run's folder with the token of the last job that took the mirror from there."""


class Conflict(InputError):
    """The mirror belongs to another job or another run, so this job must not write to it."""


class Lease:
    """Holds a job's right to write to a mirror, which the manifest records.

    The manifest is only ever replaced on the condition that it has not changed since it was read. So a job that was
    taken for dead, and has lost its lease, cannot change what the mirror holds.
    """

    def __init__(self, bucket: Bucket, run: RunFolder) -> None:
        self._bucket = bucket
        self._run = run
        self._token = secrets.token_hex(16)
        self._writing = threading.Lock()
        self._is_closed = False
        self._job = 0
        """This job's number, once it has taken the mirror."""

    def read_unheld(self) -> tuple[Manifest, str] | None:
        """Returns the manifest and its version once no other job holds it, or None if the prefix is empty."""
        reading = self._bucket.read(MANIFEST)
        if not reading:
            require(
                self._job or not self._bucket.sizes(most=10),
                f"{self._bucket.url} is neither empty nor a run's mirror. {ELSEWHERE}",
            )
            return None
        manifest = parse_manifest(reading.data, self._bucket.url)
        if manifest.is_open and manifest.token not in (self._token, self._earlier_token()):
            return self._await_expiry(reading)
        return manifest, reading.version

    def take(self) -> Manifest:
        """Takes the mirror unless this job has it, and returns its manifest. Raises `Conflict` if it may not."""
        with self._writing:
            if self._job and (own := self._read_own()):
                return own[0]
            found = self.read_unheld()
            if found and found[0].token == self._token:  # An earlier try succeeded, and its answer was lost.
                manifest = found[0]
            else:
                manifest = self._successor(found[0] if found else None)
                self._write(manifest, found[1] if found else None)
            self._job = manifest.job
            write_file(self._run.path / TOKEN_FILE, self._token)
            return manifest

    def update(self, **changes: Any) -> None:
        """Renews the lease, and changes these fields of the manifest."""
        with self._writing:
            if not (self._job and (own := self._read_own())):
                raise StoreDown(f"{self._bucket.url} has no manifest of this job.")
            manifest = replace(own[0], renewals=own[0].renewals + 1, **changes)
            self._write(manifest, own[1])

    def close(self) -> None:
        """Refuses every later write, since a thread that was given up on may outlive the job and meet the next."""
        self._is_closed = True

    def _write(self, manifest: Manifest, version: str | None) -> None:
        if self._is_closed:
            raise StoreDown("The job has ended.")
        self._bucket.replace(MANIFEST, msgspec.json.encode(manifest), version)

    def _successor(self, earlier: Manifest | None) -> Manifest:
        """Returns the manifest by which this job takes over from the earlier one, if the folder has all its work."""
        url = self._bucket.url
        if not earlier:
            return Manifest(run=self._run.identity(), job=self._job + 1, token=self._token)
        try:
            require(
                not is_behind(self._run, earlier, url),
                f"{url} is ahead of {self._run.path}, at step {earlier.step}. To go on from the mirror, move the "
                "folder away.",
            )
        except InputError as error:
            raise Conflict(str(error)) from error
        return replace(earlier, run=self._run.identity(), job=earlier.job + 1, token=self._token, is_open=True)

    def _read_own(self) -> tuple[Manifest, str] | None:
        if not (reading := self._bucket.read(MANIFEST)):
            return None
        manifest = parse_manifest(reading.data, self._bucket.url)
        if manifest.token != self._token:
            raise Conflict(f"Another job has taken over {self._bucket.url}, and goes on with the run. This one ends.")
        return manifest, reading.version

    def _earlier_token(self) -> str:
        """Returns the token of the last job in this folder. The folder's lock shows that that job has ended."""
        with suppress(OSError, ValueError):
            return (self._run.path / TOKEN_FILE).read_text()
        return ""

    def _await_expiry(self, first: Reading) -> tuple[Manifest, str]:
        """Waits until another job's lease has expired, and raises `Conflict` if the job renews it."""
        url = self._bucket.url
        expiry = time.monotonic() + EXPIRY_SECONDS - max(first.age, 0)
        if (left := expiry - time.monotonic()) > 0:
            logger.info(f"Another job has just written to {url}. Waiting {left:.0f} s to see whether it has ended.")
        while (left := expiry - time.monotonic()) > 0:
            time.sleep(min(left, 1))
            stop_if_interrupted()
            if not (reading := self._bucket.read(MANIFEST)):
                raise StoreDown(f"{url} has just been deleted.")
            if reading.version != first.version:
                if (manifest := parse_manifest(reading.data, url)).is_open:
                    raise Conflict(f"Another job is writing to {url}. Stop it, or give another checkpoint.mirror.")
                return manifest, reading.version
        return parse_manifest(first.data, url), first.version

"""Brings a mirror up to date with a run's folder."""

import io
import itertools
import json
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from msgspec.structs import replace

from counterturn.actors.sandbox.threads import DaemonPool
from counterturn.cluster.store.mirror.bucket import FILES_AT_ONCE, Bucket
from counterturn.cluster.store.mirror.lease import Lease
from counterturn.cluster.store.mirror.local_files import LocalFiles
from counterturn.cluster.store.mirror.manifest import (
    EPISODES,
    EXPORTS,
    GROWING_FILES,
    JOB_KEY,
    METRICS,
    Catalog,
    Damaged,
    Index,
    Manifest,
    Stored,
    encode_index,
    history_digest,
    read_catalog,
)
from counterturn.cluster.store.run_folder import LOG_FILE, RunFolder
from counterturn.envs.core.errors import RunError


class Uploader:
    """Sends what the mirror lacks, commits it by replacing the manifest, and only then deletes what it replaces.

    A job's first commit lists every file and sends the growing ones whole, as does the first after a failure. Each
    later one holds only what is new. `progressed` is called as data goes out.
    """

    def __init__(self, bucket: Bucket, lease: Lease, run: RunFolder, progressed: Callable[[], None]) -> None:
        self._bucket = bucket
        self._lease = lease
        self._run = run
        self._local = LocalFiles(run)
        self._progressed = progressed
        self._numbers = itertools.count(1)
        self._job = 0
        self._catalog = Catalog()
        self._is_continuing = False
        """Whether `_catalog` is what this job last committed, with no failure since."""
        self._offsets: dict[str, int] = {}
        """Where the next piece of each growing file begins."""
        self._sent: dict[str, Stored] = {}
        """The files that have been sent and not yet committed, which another try need not send again."""
        self.step = 0
        """The step that the mirror is known to hold."""

    def copy(self, has_ended: bool) -> None:
        """Copies the run as of its newest checkpoint, and its exported model too if the run `has_ended`."""
        try:
            manifest = self._lease.take()
            if not (self._is_continuing and self._catalog.indexes[-1] == manifest.index):
                self._load(manifest)
            if self._run.is_finished_sft():
                self._commit(self._run.saved_step(), [], self._send_exports())
                return
            steps = self._copy_checkpoints()
            if has_ended:
                self._commit(steps[-1], steps, self._send_exports())
        except BaseException:
            self._is_continuing = False
            raise

    def _load(self, manifest: Manifest) -> None:
        """Finds out what the mirror holds. What it has lost is forgotten here, and so is sent again."""
        self._job = manifest.job
        self._is_continuing = False
        self._offsets = {}
        self.step = manifest.step
        try:
            listed = read_catalog(self._bucket, manifest).files
        except Damaged:
            listed = {}
        sizes = self._bucket.sizes()
        self._catalog = Catalog({key: stored for key, stored in listed.items() if sizes.get(key) == stored.size})
        self._sent = {name: stored for name, stored in self._sent.items() if sizes.get(stored.key) == stored.size}

    def _copy_checkpoints(self) -> list[int]:
        """Copies the checkpoints that the folder keeps, and returns their steps.

        The newest and the best are committed first. So if uploads are slower than checkpoints, some are skipped, and
        the mirror never falls behind by more than two uploads' time.
        """
        checkpoints = self._run.checkpoints
        while True:
            steps = checkpoints.steps()
            names = {stored.name for stored in self._catalog.files.values()}
            missing = [
                step for step in steps if f"{self._local.name(checkpoints.folder(step))}/state.json" not in names
            ]
            urgent = {*steps[-1:], self._run.best()}
            sending = [step for step in missing if step in urgent] or missing[-1:]
            chosen = [step for step in steps if step in sending or step not in missing]
            with checkpoints.held(chosen):
                self._commit(max(chosen, default=0), chosen, exports=None)
            if chosen == steps:
                return chosen

    def _send_exports(self) -> list[Stored]:
        """Sends `model/` and `adapter/` under their own names, in place of any that an earlier end of the run left."""
        files = self._local.exports()
        earlier = {stored.name: stored for stored in self._catalog.files.values() if stored.name.startswith(EXPORTS)}
        if earlier.keys() == set(files) and all(self._is_current(stored) for stored in earlier.values()):
            return list(earlier.values())
        if earlier:
            kept = [stored for stored in self._catalog.files.values() if stored.name not in earlier]
            self._publish(kept)
        # A loader looks for the configuration first. It goes first and comes last, so nobody loads a mix of two models.
        self._lease.update()
        for key in sorted(self._bucket.sizes(), key=_is_configuration, reverse=True):
            if key.startswith(EXPORTS) and key not in self._sent:
                self._bucket.delete(key)
        weights = self._send_files(name for name in files if not _is_configuration(name))
        return weights + self._send_files(filter(_is_configuration, files))

    def _commit(self, step: int, checkpoints: list[int], exports: list[Stored] | None) -> None:
        """Makes the mirror hold the run as it was at `step`. With `exports` None, it keeps those that it has."""
        if step < self.step:
            raise RunError(f"{self._run.path} no longer has the checkpoint of step {self.step}.")
        files = self._send_files(self._local.names(step, checkpoints))
        rows = self._local.rows(self._offsets.get(METRICS, 0), step)
        pieces = {METRICS: b"".join(rows)}
        if self._run.log.exists():
            if self._run.log.stat().st_size < self._offsets.get(LOG_FILE, 0):  # The user has emptied it.
                del self._offsets[LOG_FILE]
            pieces[LOG_FILE] = self._local.tail(self._run.log, self._offsets.get(LOG_FILE, 0))

        listed = {stored.name for stored in files}

        def stays(stored: Stored) -> bool:
            if stored.name in GROWING_FILES:
                return self._offsets.get(stored.name, 0) > 0
            if stored.name.startswith(EPISODES):  # The user may have removed it from the folder, to make room.
                return stored.name not in listed
            return exports is None and stored.name.startswith(EXPORTS)

        files += [*filter(stays, self._catalog.files.values()), *(exports or ())]
        files += [self._send(name, io.BytesIO(data), self._offsets.get(name, 0)) for name, data in pieces.items()]
        history = history_digest(json.loads(rows[-1]) if rows else {})
        self._publish(files, step=step, history=history, folder=str(self._run.path))
        self.step = step
        # The last row is sent again next time, since a resume may add an evaluation to it.
        for name, data in (pieces | {METRICS: b"".join(rows[:-1])}).items():
            self._offsets[name] = self._offsets.get(name, 0) + len(data)

    def _publish(self, files: list[Stored], **changes: object) -> None:
        """Writes the index of these files and then the manifest, and deletes the objects that are no longer listed."""
        before = self._catalog
        now = {stored.key: stored for stored in files}
        removed = [key for key in before.files if key not in now]
        if self._is_continuing:
            index = Index(before.indexes[-1], [now[key] for key in now if before.files.get(key) != now[key]], removed)
        else:
            index = Index(None, list(now.values()), [])
        link = self._send("index.json", io.BytesIO(encode_index(index)))
        self._lease.update(index=link, **changes)
        self._catalog = Catalog(now, [*before.indexes, link] if self._is_continuing else [link])
        # An export is sent in one commit and listed by a later one, whereas nothing else outlives its commit.
        self._sent = {
            name: stored for name, stored in self._sent.items() if name.startswith(EXPORTS) and name not in now
        }

        if not self._is_continuing:
            self._bucket.abort_uploads(lambda key: self._is_unlisted(key) or key.startswith(EXPORTS))
            removed = list(filter(self._is_unlisted, self._bucket.sizes()))
        for key in filter(self._is_unlisted, removed):
            self._bucket.delete(key)
            self._progressed()
        self._is_continuing = True

    def _is_unlisted(self, key: str) -> bool:
        """Returns whether this job or an earlier one wrote an object that is not part of the run."""
        job = JOB_KEY.match(key)
        is_listed = key in self._catalog.files or key == self._catalog.indexes[-1].key
        return bool(job and int(job[1]) <= self._job and not is_listed)

    def _send_files(self, names: Iterable[str]) -> list[Stored]:
        """Sends those of the files that the store does not have as they are, and returns the objects of all."""
        known = {stored.name: stored for stored in self._catalog.files.values()} | self._sent

        def send(name: str) -> Stored:
            self._progressed()
            with (self._run.path / name).open("rb") as file:
                status = os.fstat(file.fileno())
                stored = replace(self._send(name, file), is_executable=bool(status.st_mode & stat.S_IXUSR))
            self._local.note(name, status, stored.sha256)
            self._sent[name] = stored
            return stored

        names = list(names)
        current = {name: known[name] for name in names if name in known and self._is_current(known[name])}
        with DaemonPool(FILES_AT_ONCE) as threads:
            return [*current.values(), *threads.map(send, (name for name in names if name not in current))]

    def _is_current(self, stored: Stored) -> bool:
        # Episodes up to a checkpoint never change, except that a resume may play the checkpoint's evaluation again.
        if stored.name.startswith(("episodes/", "evaluations/images/")):
            return True
        return self._local.digest(stored.name, self._progressed) == stored.sha256

    def _send(self, name: str, source: BinaryIO, offset: int = 0) -> Stored:
        plain = quote(os.fsencode(name))
        key = (
            name if name.startswith(EXPORTS) else f"jobs/{self._job}/{next(self._numbers)}/{plain[-200:].lstrip('./')}"
        )
        size, digest = self._bucket.upload(key, source, self._progressed)
        return Stored(name, key, size, digest, offset)


def _is_configuration(name: str) -> bool:
    return Path(name).name in ("config.json", "adapter_config.json")

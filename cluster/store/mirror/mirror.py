"""Keeps a run's mirror up to date while the run trains."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from counterturn.cluster.store.background import BackgroundCopy
from counterturn.cluster.store.mirror import lease
from counterturn.cluster.store.mirror.bucket import Bucket, StoreDown
from counterturn.cluster.store.mirror.lease import Conflict, Lease
from counterturn.cluster.store.mirror.upload import Uploader
from counterturn.cluster.store.observer import RunObserver
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import InputError, RunError

logger = logging.getLogger(__name__)


class Mirror(RunObserver):
    """Owns the two threads of a job's mirror: one copies the run after each checkpoint, and one renews the lease."""

    def __init__(self, url: str, run: RunFolder) -> None:
        self._run = run
        self._bucket = Bucket(url)
        self._lease = Lease(self._bucket, run)
        with suppress(StoreDown):  # The copy takes the lease once the store is back.
            self._lease.take()
        self._uploader = Uploader(self._bucket, self._lease, run, self._progressed)
        self._conflict = ""
        self._has_ended = False
        self._is_last_copy = False
        self._closed = threading.Event()
        self.copy = BackgroundCopy(f"The mirror {self._bucket.url}", self._copy)
        self.copy.request()
        threading.Thread(target=self._renew, name="counterturn-lease", daemon=True).start()

    def saved(self) -> None:
        """Starts to copy the new checkpoint."""
        self.copy.request()

    def require_own(self) -> None:
        """Raises `RunError` if the mirror has turned out to belong to another job or another run."""
        if self._conflict:
            raise RunError(self._conflict)

    def finish(self, has_ended: bool, patience: float, deadline: float) -> str:
        """Waits for a last copy, and returns a message if the mirror is still behind, or else empty text."""
        url = self._bucket.url
        if self._uploader.step < self._run.saved_step() and not self._conflict:
            logger.info(f"Copying step {self._run.saved_step()} to {url}.")
        self._has_ended = has_ended
        self._is_last_copy = True
        self.copy.request()
        if self.copy.wait(patience, deadline):
            return ""
        lacks = "the last of its files" if self._uploader.step == self._run.saved_step() else "its last checkpoint"
        return self._conflict or (
            f"The mirror {url} is behind: it has step {self._uploader.step} of the run, and lacks {lacks}. "
            f"{self.copy.problem or 'The store is too slow.'} Keep {self._run.path}, and run the same command again to "
            "complete the copy."
        )

    def close(self) -> None:
        """Abandons any upload, and lets the lease expire."""
        self._closed.set()
        self._lease.close()
        self.copy.close()

    def _copy(self) -> None:
        is_last = self._is_last_copy
        with self._ending_on_conflict():
            self._uploader.copy(is_last and self._has_ended)
            if is_last:
                self._lease.update(is_open=False)

    def _renew(self) -> None:
        while not self._closed.wait(lease.RENEW_SECONDS):
            # The copy reports a store that is down, or that no longer takes the keys.
            with suppress(RunError, InputError), self._ending_on_conflict():
                self._lease.update()

    @contextmanager
    def _ending_on_conflict(self) -> Iterator[None]:
        try:
            yield
        except Conflict as conflict:
            self._conflict = str(conflict)
            self.close()
            raise

    def _progressed(self) -> None:
        if self._closed.is_set():
            raise RunError("The upload was abandoned.")
        self.copy.progressed()


@contextmanager
def mirroring(url: str, run: RunFolder, patience: float, deadline: float) -> Iterator[Mirror]:
    """Mirrors an open run during the block, and then waits for the copy, unless it was interrupted.

    If the mirror stays behind, a block that succeeded raises `RunError`, since its disk may be about to be deleted.
    """
    mirror = Mirror(url, run)
    run.observers.append(mirror)
    try:
        try:
            yield mirror
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if (behind := mirror.finish(False, patience, deadline)) and behind != str(error):
                logger.warning(behind)
            raise
        if behind := mirror.finish(True, patience, deadline):
            raise RunError(behind)
    finally:
        run.observers.remove(mirror)
        mirror.close()

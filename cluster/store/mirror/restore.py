"""Decides, when a job starts, whether the run comes from its folder or from its mirror."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from counterturn.cluster.store.mirror.bucket import Bucket, StoreDown
from counterturn.cluster.store.mirror.download import Download
from counterturn.cluster.store.mirror.lease import Conflict, Lease
from counterturn.cluster.store.mirror.manifest import MANIFEST, Damaged, is_behind
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import RunError

logger = logging.getLogger(__name__)


def restore(url: str, run: RunFolder, require_same_run: Callable[[RunFolder], None]) -> bool:
    """Downloads the run if its mirror has more of it than the folder has, and returns whether it did.

    `require_same_run` is given the mirror's run without its weights and episodes, and raises if it is not the one
    that the command describes. If the store is down, only a folder with a checkpoint of its own may go on.
    """
    bucket = Bucket(url)
    with run.locked() if run.path.exists() else nullcontext():
        try:
            found = Lease(bucket, run).read_unheld()
        except StoreDown as error:
            if not run.saved_step():
                raise RunError(f"{error} It may hold this run, so no new one is begun. Try again later.") from error
            logger.warning(f"{error} The run goes on from its folder, and is copied when the store is back.")
            return False
        if not (found and is_behind(run, found[0], bucket.url)):
            return False
    with run.locked():
        try:
            with _unless_overtaken(bucket, found[1]):
                Download(bucket, found[0], run).run(require_same_run)
        except StoreDown as error:
            raise RunError(f"{error} The same command goes on with the download.") from error
        except OSError as error:
            raise RunError(f"Cannot download {bucket.url} to {run.path}: {error.strerror}.") from error
    return True


@contextmanager
def _unless_overtaken(bucket: Bucket, version: str) -> Iterator[None]:
    """Lets `Damaged` pass only if the manifest still has this version, since a job deletes the objects it replaces."""
    try:
        yield
    except Damaged:
        if (reading := bucket.read(MANIFEST)) and reading.version != version:
            raise Conflict(f"Another job has written to {bucket.url} meanwhile. Stop it, and try again.") from None
        raise

"""Defines what a mirror stores: a manifest, which leads to a chain of indexes, which list the run's files.

Every object but the manifest is written before anything refers to it. So the manifest always describes a whole run.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from counterturn.cluster.store.mirror.bucket import Bucket
from counterturn.cluster.store.run_folder import LOG_FILE, RunFolder, is_run
from counterturn.envs.core.errors import InputError, require

FORMAT = 1
MANIFEST = "manifest.json"
SINGLE_FILES = ("run.json", "recipe.toml", "data.json", "llm_tokens.json", "curve.png", "wandb/id")
METRICS = "metrics.jsonl"
GROWING_FILES = (METRICS, LOG_FILE)
"""These are stored in pieces, so that only what is new is sent."""
EXPORTS = ("model/", "adapter/")
"""These keep their own names in the store, so that other programs can load them from there."""
EPISODES = ("episodes/", "evaluations/")
"""The training and held-out episodes, with their images. A run can go on without them."""
FOLDERS = ("checkpoints/", *EPISODES, "code/", *EXPORTS)
JOB_KEY = re.compile(r"jobs/(\d{1,9})/")
"""Any other object is under the number of the job that wrote it, so no job can overwrite another's."""
INCIDENTAL = re.compile(r"eval_|_seconds$|_per_second$|_idle_share$|^mfu$|^self_check_gap$|^mismatch_kl$")
"""Matches the metrics that depend on the clock, or on whether a stop cut the step's sync and evaluation short."""
INCIDENTAL_IN_B6C914F = re.compile(r"eval_|_seconds$|^self_check_gap$|^mismatch_kl$")
"""The manifests that commit b6c914f wrote have a digest of all other metrics, including the throughput."""
ELSEWHERE = "Give this run another checkpoint.mirror."

Count = Annotated[int, msgspec.Meta(ge=0)]


class Damaged(InputError):
    """An object of the mirror is missing, or is not as it was written."""


class Stored(msgspec.Struct, frozen=True):
    """Describes an object, which holds one of the run's files from `offset` on."""

    name: str
    key: str
    size: Count
    sha256: str
    offset: Count = 0
    is_executable: bool = False


class Index(msgspec.Struct, frozen=True):
    """Lists how the mirror's files differ from those of the `previous` index."""

    previous: Stored | None
    added: list[Stored]
    removed: list[str]
    """The keys of the objects that are no longer part of the run."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Says which run the mirror holds, how far it has come, and which job may write to it."""

    format: int = FORMAT
    run: str
    """The run's id."""
    step: Count = 0
    """The last step whose weights are in the mirror."""
    history: str = ""
    """A digest of that step's metrics, which differs between two jobs that trained the step to other results."""
    folder: str = ""
    """Where the run's folder was, since a job's recipe names the files in its `code/` by their full paths."""
    index: Stored | None = None
    job: Count
    """How many jobs have taken the mirror, including the one that has it."""
    token: str
    """A random name of that job."""
    is_open: bool = True
    """Whether the job has yet to say that it has ended."""
    renewals: Count = 0


@dataclass
class Catalog:
    """The objects that make up a mirrored run."""

    files: dict[str, Stored] = field(default_factory=dict)
    """The files and their pieces by key, oldest first."""
    indexes: list[Stored] = field(default_factory=list)
    """The chain of indexes, oldest first."""


def parse_manifest(data: bytes, url: str) -> Manifest:
    """Returns the manifest in `data`, or raises `InputError`."""
    try:
        version = msgspec.json.decode(data, type=dict).get("format")
        require(not isinstance(version, int) or version <= FORMAT, f"{url} needs a newer Counterturn.")
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{url}/{MANIFEST} is damaged, or is not a mirror's: {error}. {ELSEWHERE}") from error


def encode_index(index: Index) -> bytes:
    """Returns an index as JSON. Unlike msgspec, the standard library can write a file name that is not UTF-8."""
    plain = {
        "previous": index.previous and msgspec.structs.asdict(index.previous),
        "added": list(map(msgspec.structs.asdict, index.added)),
        "removed": index.removed,
    }
    return json.dumps(plain).encode()


def read_catalog(bucket: Bucket, manifest: Manifest) -> Catalog:
    """Reads the manifest's chain of indexes. Raises `Damaged` if one has changed, or names a file outside the run."""
    chain: list[tuple[Stored, Index]] = []
    link = manifest.index
    while link:
        reading = bucket.read(link.key) if _is_own_key(link.key) else None
        if not reading or hashlib.sha256(reading.data).hexdigest() != link.sha256:
            raise Damaged(f"The mirror {bucket.url} is damaged: its index {link.key!r} is missing or has changed.")
        try:
            index = msgspec.convert(json.loads(reading.data), Index)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise Damaged(f"The mirror {bucket.url} is damaged: {link.key!r} is not an index.") from error
        chain.append((link, index))
        link = index.previous

    catalog = Catalog()
    for link, index in reversed(chain):
        catalog.indexes.append(link)
        for key in index.removed:
            catalog.files.pop(key, None)
        for stored in index.added:
            if not (_is_own_name(stored.name) and _is_own_key(stored.key)):
                raise Damaged(f"The mirror {bucket.url} is damaged: it lists {stored.name!r}, which is no run's file.")
            catalog.files[stored.key] = stored
    return catalog


def _stays_inside(path: str) -> bool:
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


def _is_own_name(name: str) -> bool:
    return _stays_inside(name) and (name in (*SINGLE_FILES, *GROWING_FILES) or name.startswith(FOLDERS))


def _is_own_key(key: str) -> bool:
    return _stays_inside(key) and bool(JOB_KEY.match(key) or key.startswith(EXPORTS))


def history_digest(row: dict[str, object], incidental: re.Pattern[str] = INCIDENTAL) -> str:
    """Returns a digest of a step's metrics, which is the same for two jobs that trained the step alike."""
    trained = {key: value for key, value in row.items() if not incidental.search(key)}
    return hashlib.sha256(json.dumps(trained, sort_keys=True).encode()).hexdigest()


def history_at(run: RunFolder, step: int, incidental: re.Pattern[str] = INCIDENTAL) -> str:
    """Returns the `history_digest` of one of a run's steps."""
    return history_digest(next((row for row in run.lines() if row["step"] == step), {}), incidental)


def trained_apart(run: RunFolder, manifest: Manifest, url: str) -> str:
    """Returns the message for a folder and a mirror that each have saved steps which the other lacks."""
    return (
        f"Two jobs have trained this run apart: {run.path} to step {run.saved_step()}, and {url} to step "
        f"{manifest.step}. To go on from the mirror, move the folder away. To keep both, give another "
        "checkpoint.mirror."
    )


def is_behind(run: RunFolder, manifest: Manifest, url: str) -> bool:
    """Returns whether the mirror has a later step of the run than the folder has.

    It raises `InputError` if the mirror holds another run, or if the folder has come as far by other steps.
    """
    if not manifest.step:
        return bool(manifest.index) and not is_run(run.path)
    if not run.has_begun():
        return True
    require(run.identity() == manifest.run, f"{url} holds another run than {run.path} does. {ELSEWHERE}")
    if run.saved_step() < manifest.step:
        return True
    digests = (history_at(run, manifest.step, each) for each in (INCIDENTAL, INCIDENTAL_IN_B6C914F))
    require(manifest.history in digests, trained_apart(run, manifest, url))
    return False

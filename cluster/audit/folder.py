"""Stores an audit's episodes and forks, one group to a file."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from counterturn.cluster.config.parse import recipe_table
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.config.validation import differences, flatten, matches
from counterturn.cluster.store.atomic import locked, write_file
from counterturn.cluster.store.opening import MAY_CHANGE
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require
from counterturn.envs.data.files import open_text, parse_json
from counterturn.envs.data.store import read_episodes, write_episodes

FORMAT = 1
GROUPS = 32
FORKS = 6
EPISODE_KEYS = (
    *("seed", "model.*", "env.*", "sampling.*", "llm.*"),
    *("rollout.group_size", "rollout.max_turns", "rollout.max_context", "rollout.history_*"),
)
"""The keys on which the episodes depend."""
CODE = "the code of "
"""The prefix of a setting that holds the digest of a user's environment file. Older audits have no such setting."""


def _digest(path: Path) -> str:
    """Returns a digest of a file, or of the files directly inside a folder, worded for an error message."""
    digest = hashlib.sha256()
    for entry in sorted(path.iterdir()) if path.is_dir() else [path]:
        if entry.is_file():
            with entry.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"files with the digest {digest.hexdigest()[:16]}"


def _settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that the episodes depend on, which may not change once the folder has any.

    A local model, a data file and a user's environment file are represented by a digest of their content.
    """
    table = flatten(recipe_table(recipe))
    settings = {
        key: value for key, value in table.items() if matches(key, EPISODE_KEYS) and not matches(key, MAY_CHANGE)
    }
    data = {key: Path(str(value)) for key, value in settings.items() if key.endswith(".data")}
    files = {key: path for key, path in data.items() if path.is_file()}
    if recipe.model.path and Path(recipe.model.path).is_dir():
        files["model.path"] = Path(recipe.model.path)
    for name, part in recipe.environments.items():
        if (source := Path(part.plugin.name.rpartition(":")[0])).suffix == ".py":
            files[f"{CODE}{name or 'env'}"] = source
    return settings | {key: _digest(path) for key, path in files.items()}


class AuditFolder:
    """An audit's folder: `audit.json`, and a subfolder of groups for each episode set.

    All its episodes were rolled out with the same settings and the same number of forks.
    """

    def __init__(self, path: Path, recipe: Recipe, groups: int | None, forks: int | None) -> None:
        """Refuses a folder with other contents or settings. `groups` and `forks` default to the stored values."""
        self.path = path
        self._header = path / "audit.json"
        stored = self._stored()
        self._settings = _settings(recipe)
        self.groups: int = groups or stored.get("groups", GROUPS)
        self.forks: int = forks or stored.get("forks", FORKS)
        self._require_fit(stored)

    def _require_fit(self, stored: dict[str, Any]) -> None:
        if stored:
            before, now = stored["settings"] | {"--forks": stored["forks"]}, self._settings | {"--forks": self.forks}
            changed = differences(before, now, [key for key in now if key.startswith(CODE) and key not in before])
            require(
                not changed,
                f"{self.path} holds episodes that were played with other settings: {changed}. "
                "Audit it with its own, or choose another --out.",
            )

    def _stored(self) -> dict[str, Any]:
        """Returns the validated content of `audit.json`, or an empty dict for a new folder."""
        if not self._header.is_file():
            names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else {self.path.name}
            require(
                not self.path.exists() or names <= {".lock", ".audit.json"},
                f"{self.path} exists and is not an audit's folder. Choose another --out.",
            )
            return {}
        with open_text(self._header) as file:
            header: dict[str, Any] = parse_json(file.read(), str(self._header))
        damaged = f"{self._header} is not as an audit wrote it. Choose another --out."
        require(isinstance(header, dict) and isinstance(header.get("format"), int), damaged)
        require(
            header["format"] <= FORMAT, f"{self.path} has format {header['format']}, and needs a newer Counterturn."
        )
        counts = all(isinstance(header.get(key), int) and header[key] > 0 for key in ("groups", "forks"))
        require(counts and isinstance(header.get("settings"), dict), damaged)
        return header

    def missing(self, play: str) -> list[int]:
        """Returns the numbers of the groups that an episode set still lacks."""
        return [number for number in range(self.groups) if not self._file(play, number).exists()]

    def read(self, play: str) -> Iterator[Group]:
        """Yields an episode set's groups in order."""
        for number in range(self.groups):
            yield from (group for group, _ in read_episodes(self._file(play, number)))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder for rollouts. Scoring needs no lock, so any number of audits may score at once."""
        with locked(self.path, f"Another audit is playing in {self.path}."):
            self._require_fit(self._stored())  # Another audit may have begun it since.
            yield

    def keep(self, play: str, groups: Sequence[Group]) -> None:
        """Stores groups in an episode set.

        The settings are first written here, so a start that fails leaves the folder free for other settings.
        """
        header = {"format": FORMAT, "groups": self.groups, "forks": self.forks, "settings": self._settings}
        write_file(self._header, json.dumps(header, indent=2))
        (self.path / play).mkdir(exist_ok=True)
        for group in groups:
            write_episodes(self._file(play, group.id), 0, [(group, [[] for _ in group.episodes])])

    def _file(self, play: str, number: int) -> Path:
        return self.path / play / f"group-{number:06d}.parquet"

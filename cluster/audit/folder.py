"""The folder that keeps an audit's episodes and forks, one group to a file."""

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
from counterturn.cluster.store.run_folder import MAY_CHANGE
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require
from counterturn.envs.data.files import open_text, parse_json
from counterturn.envs.data.store import read_episodes, write_episodes

FORMAT = 1
GROUPS, FORKS = 32, 6
SHAPING = (
    *("seed", "model.*", "env.*", "sampling.*", "llm.*"),
    *("rollout.group_size", "rollout.max_turns", "rollout.max_context", "rollout.history_*"),
)
"""The keys on which the episodes depend."""
CODE = "the code of "
"""Begins the name of a setting that holds the digest of a user's environment file. Older audits have none."""


def _digest(path: Path) -> str:
    """Of a file, or of the files that lie directly in a folder."""
    digest = hashlib.sha256()
    for own in sorted(path.iterdir()) if path.is_dir() else [path]:
        if own.is_file():
            with own.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"files with the digest {digest.hexdigest()[:16]}"


def _settings(recipe: Recipe) -> dict[str, Any]:
    """A local model, a data file and an environment's own file count by their content, and may not change."""
    table = flatten(recipe_table(recipe))
    settings = {key: value for key, value in table.items() if matches(key, SHAPING) and not matches(key, MAY_CHANGE)}
    files = {key: Path(str(own)) for key, own in settings.items() if key.endswith(".data") and Path(str(own)).is_file()}
    if recipe.model.path and Path(recipe.model.path).is_dir():
        files["model.path"] = Path(recipe.model.path)
    for name, part in recipe.environments.items():
        if (source := Path(part.plugin.name.rpartition(":")[0])).suffix == ".py":
            files[f"{CODE}{name or 'env'}"] = source
    return settings | {key: _digest(path) for key, path in files.items()}


class AuditFolder:
    def __init__(self, path: Path, recipe: Recipe, groups: int | None, forks: int | None) -> None:
        """Refuses a folder that holds anything else. `groups` and `forks` are by default what it was played with."""
        self.path, self._header = path, path / "audit.json"
        stored, self._settings = self._stored(), _settings(recipe)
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
        if not self._header.is_file():
            names = {own.name for own in self.path.iterdir()} if self.path.is_dir() else {self.path.name}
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
        return [number for number in range(self.groups) if not self._file(play, number).exists()]

    def read(self, play: str) -> Iterator[Group]:
        for number in range(self.groups):
            yield from (group for group, _ in read_episodes(self._file(play, number)))

    @contextmanager
    def held(self) -> Iterator[None]:
        """For playing. Any number of audits may score at once."""
        with locked(self.path, f"Another audit is playing in {self.path}."):
            self._require_fit(self._stored())  # Another audit may have begun it since.
            yield

    def keep(self, play: str, groups: Sequence[Group]) -> None:
        """The settings are written with the first groups, so a start that fails binds the folder to nothing."""
        header = {"format": FORMAT, "groups": self.groups, "forks": self.forks, "settings": self._settings}
        write_file(self._header, json.dumps(header, indent=2))
        (self.path / play).mkdir(exist_ok=True)
        for group in groups:
            write_episodes(self._file(play, group.id), 0, [(group, [[] for _ in group.episodes])])

    def _file(self, play: str, number: int) -> Path:
        return self.path / play / f"group-{number:06d}.parquet"

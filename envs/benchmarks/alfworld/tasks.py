"""Finds the games under a folder, reads them, and says which split each is in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Split
from counterturn.envs.core.seeds import is_held_out
from counterturn.envs.core.sharing import shared
from counterturn.envs.data.files import read_json
from counterturn.envs.data.splits import SPLIT_NAMES

GAME = "game.tw-pddl"
PARTS = ("pddl_domain", "pddl_problem", "grammar")
SETS = ("train", "valid_train", "valid_seen", "valid_unseen")
UNSUPPORTED = ("movable", "Sliced")
"""Words in the folder names of the ALFRED tasks that ALFWorld leaves out."""
HOLDOUT = 0.1
"""Of the games that are in none of the `SETS`."""
DOWNLOAD = "Set env.data to the folder that `alfworld-download` fills, by default ~/.cache/alfworld."


@dataclass(frozen=True)
class Game:
    path: Path
    official_set: str
    """One of `SETS`, or `test` for a user's own folder of held-out games, or empty."""

    def read(self) -> dict[str, Any]:
        game: dict[str, Any] = read_json(self.path)
        require(
            isinstance(game, dict) and all(isinstance(game.get(part), str) for part in PARTS),
            f"{self.path} is not a game. It must be a JSON object with the texts {', '.join(PARTS)}.",
        )
        return game

    def is_in(self, split: Split, test_set: str) -> bool:
        if self.official_set not in (("", "train") if split == "train" else ("", test_set, "test")):
            return False
        if any(word in name for word in UNSUPPORTED for name in self.path.parts[-3:]):
            return False
        game = self.read()
        solvable = game.get("solvable")
        require(solvable in (True, False, None), f"{self.path} has {solvable!r} as `solvable`. Write true or false.")
        return bool(solvable and (self.official_set or is_held_out(game["pddl_problem"], HOLDOUT) == (split == "test")))


@shared
def find_games(data: Path) -> tuple[Game, ...]:
    """Opens none of them."""
    require(data.is_dir(), f"{data} is not a folder. {DOWNLOAD}")
    found = (Path(folder, GAME) for folder, _, names in os.walk(data, followlinks=True) if GAME in names)
    games = tuple(Game(path, _official_set(path, data)) for path in sorted(found, key=Path.as_posix))
    require(games, f"There is no {GAME} under {data}. {DOWNLOAD}")
    return games


@shared
def find_split(data: Path, split: Split, test_set: str) -> tuple[int, ...]:
    return tuple(task for task, game in enumerate(find_games(data)) if game.is_in(split, test_set))


def _official_set(path: Path, data: Path) -> str:
    """The layout is SET/TASK/TRIAL/game.tw-pddl, and `data` may be any of those folders or one above them."""
    depth = max(3, len(path.relative_to(data).parts))
    own = (SPLIT_NAMES.get(name.lower()) for name in path.relative_to(data).parts)
    users = "test" if {"test", "validation"} & set(own) else ""
    return next((folder.name for folder in path.parents[:depth] if folder.name in SETS), users)

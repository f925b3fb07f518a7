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
"""ALFWorld leaves out the ALFRED tasks whose folder names contain these words."""
HOLDOUT = 0.1
"""This share of the games that are in none of the `SETS` goes to the test split."""
DOWNLOAD = "Set env.data to the folder that `alfworld-download` fills, by default ~/.cache/alfworld."


@dataclass(frozen=True)
class Game:
    """Points to one game file, which is read only when it is needed."""

    path: Path
    official_set: str
    """Names one of `SETS`, or `test` for a user's own folder of held-out games. It is empty for any other game."""

    def read(self) -> dict[str, Any]:
        """Returns the game's JSON object, or raises `InputError` if a part is missing."""
        game: dict[str, Any] = read_json(self.path)
        require(
            isinstance(game, dict) and all(isinstance(game.get(part), str) for part in PARTS),
            f"{self.path} is not a game. It must be a JSON object with the texts {', '.join(PARTS)}.",
        )
        return game

    def is_in(self, split: Split, test_set: str) -> bool:
        """Returns whether the game belongs to `split`. Unsupported and unsolvable games belong to neither split."""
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
    """Returns the games under `data`, sorted by path, without opening any of them."""
    require(data.is_dir(), f"{data} is not a folder. {DOWNLOAD}")
    found = (Path(folder, GAME) for folder, _, names in os.walk(data, followlinks=True) if GAME in names)
    games = tuple(Game(path, _official_set(path, data)) for path in sorted(found, key=Path.as_posix))
    require(games, f"There is no {GAME} under {data}. {DOWNLOAD}")
    return games


@shared
def find_split(data: Path, split: Split, test_set: str) -> tuple[int, ...]:
    """Returns the task numbers of the games in `split`."""
    return tuple(task for task, game in enumerate(find_games(data)) if game.is_in(split, test_set))


def _official_set(path: Path, data: Path) -> str:
    """Returns the set of the game at `path`, as `Game.official_set` holds it.

    The layout is SET/TASK/TRIAL/game.tw-pddl, and `data` may be any of those folders or one above them.
    """
    depth = max(3, len(path.relative_to(data).parts))
    split_names = (SPLIT_NAMES.get(name.lower()) for name in path.relative_to(data).parts)
    users = "test" if {"test", "validation"} & set(split_names) else ""
    return next((folder.name for folder in path.parents[:depth] if folder.name in SETS), users)

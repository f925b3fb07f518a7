"""Real ALFWorld games, which are not part of the repository."""

import importlib.util
import json
from pathlib import Path

import pytest

from support.commands import here

DATA = Path(__file__).parents[3] / "shared" / "data" / "alfworld"


def require_alfworld():
    if not importlib.util.find_spec("alfworld"):
        pytest.skip("Needs ALFWorld's engine: make alfworld")
    if not DATA.exists():
        pytest.skip(f"The real games are not at {DATA}")


def winning_plans():
    """Each game's file and the commands that win it, in the order of the tasks."""
    return [(DATA / path, plan) for path, plan in sorted(json.loads((DATA / "plans.json").read_text()).items())]


def write_game(folder, task=1, **changes):
    """A copy of a real game in `folder`, with some of its keys changed."""
    folder.mkdir(parents=True)
    (folder / "game.tw-pddl").write_text(json.dumps(json.loads(winning_plans()[task][0].read_text()) | changes))
    return folder


def play(folder, actions, *keys, task=0):
    (path := folder / "actions.json").write_text(json.dumps(actions))
    return here("play", "alfworld", *keys, "--task", task, "--actions", path, "--json")

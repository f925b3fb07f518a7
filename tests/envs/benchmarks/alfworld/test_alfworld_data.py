"""Tests how ALFWorld's games are found, validated and split."""

import subprocess
import sys

import pytest

from counterturn.envs.benchmarks.alfworld.game import AlfWorld

from support.alfworld import DATA, play, require_alfworld, write_game


@pytest.fixture(autouse=True)
def _installed():
    require_alfworld()


def test_the_splits_are_the_official_sets_less_what_the_official_filter_drops(tmp_path):
    root = tmp_path / "train" / "json_2.1.1"
    for folder, changes in [
        ("train/look_at_obj_in_light-Bowl", {}),
        ("train/pick_and_place_simple-AppleSliced", {}),
        ("train/pick_and_place_simple-Mug", {"solvable": False}),
        ("train/pick_and_place_simple-Pen", {"solvable": None}),
        ("train/pick_and_place_with_movable_recep-Pen", {}),
        ("train/pick_two_obj_and_place-Pen", {}),
        ("valid_seen/pick_and_place_simple-Mug", {}),
        ("valid_train/pick_and_place_simple-Mug", {}),
        ("valid_unseen/pick_and_place_simple-Mug", {}),
    ][::-1]:
        write_game(root / folder / "trial", **changes)
    seen, unseen = AlfWorld(data=tmp_path), AlfWorld(data=tmp_path, test_set="valid_unseen")
    assert (seen.task_count(), seen.tasks("train"), seen.tasks("test")) == (9, (0, 5), (6,))
    assert (unseen.tasks("train"), unseen.tasks("test")) == ((0, 5), (8,))
    for inner in ["valid_seen", "valid_seen/pick_and_place_simple-Mug/trial"]:
        assert (AlfWorld(data=root / inner).tasks("train"), AlfWorld(data=root / inner).tasks("test")) == ((), (0,))


def test_games_outside_the_official_sets_have_a_holdout_that_keeps_copies_together(tmp_path):
    for number in range(80):
        write_game(tmp_path / f"{number:02}", pddl_problem=f"problem {number % 40}", pddl_domain="", grammar="")
    train, test = map(AlfWorld(data=tmp_path).tasks, ["train", "test"])
    assert sorted(train + test) == list(range(80)) and 0 < len(test) < 24
    assert {task % 40 for task in train}.isdisjoint(task % 40 for task in test)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grammar": None}, "is not a game"),
        ({"grammar": "nonsense"}, "TextWorld cannot load"),
        ({"pddl_problem": "(define (problem"}, "TextWorld cannot load"),
        ({"pddl_domain": ""}, "TextWorld cannot load"),
    ],
)
def test_a_broken_game_is_named(tmp_path, changes, message):
    result = play(tmp_path, ["look"], f"env.data={write_game(tmp_path / 'broken', **changes)}")
    assert result.code == 2 and message in " ".join(result.err.split()) and "Traceback" not in result.err


def test_wrong_keys_exit_with_2(tmp_path):
    for keys, message in [
        ([], "alfworld-download"),
        ([f"env.data={tmp_path / 'absent'}"], "is not a folder"),
        ([f"env.data={tmp_path}"], "There is no game.tw-pddl"),
        ([f"env.data={DATA}", "env.test_set=unseen"], "valid_unseen"),
    ]:
        result = play(tmp_path, ["look"], *keys)
        assert result.code == 2 and message in " ".join(result.err.split())


def test_a_missing_engine_gives_the_command_that_installs_it():
    code = """
import sys
sys.modules.update(alfworld=None, textworld=None, fast_downward=None, mementos=None)
from counterturn.envs.benchmarks.alfworld.game import AlfWorld
AlfWorld()
"""
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "InputError" in last and "pip install 'counterturn[alfworld]'" in last

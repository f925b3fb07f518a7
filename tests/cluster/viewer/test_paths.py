"""That an export does not name the folders of the machine that it was made on."""

import json

import pytest

from counterturn.cluster.experiments.grouping import short_names
from counterturn.cluster.experiments.paths import short_settings, without_folders

from support.commands import here
from support.evaluated import add_evaluation
from support.viewing import add_step, episode, group, new_run, turn

HOME = "/home/ada lovelace"
TRACEBACK = f"""Traceback (most recent call last):
  File "{HOME}/game.py", line 3, in step
FileNotFoundError: [Errno 2] No such file or directory: '{HOME}/data/a.csv'"""


@pytest.mark.parametrize(
    "short",
    [
        {f"{HOME}/a.py:A,infopo,{HOME}/b.py:B": "a.py:A,infopo,b.py:B", "org/model": "org/model"},
        {"/runs/grpo,seed=1/model": "grpo,seed=1/model", "/a/b/checkpoints/step-000002": "b/checkpoints/step-000002"},
        {f"{HOME}/old/data.csv": "old/data.csv", f"{HOME}/new/data.csv": "new/data.csv"},
        {f'["{HOME}/bin/agent","--fast"]': '["agent","--fast"]', "http://host/v1/": "http://host/v1/"},
    ],
)
def test_a_setting_keeps_as_much_of_a_path_as_tells_it_from_the_others(short):
    assert short_settings(short) == short


def test_a_legend_names_a_users_method_by_its_file():
    names = short_names([f"credit.method=gae,{HOME}/mine.py:Mine", "credit.method=grpo"])
    assert list(names.values()) == ["gae,mine.py:Mine", "grpo"]


def test_a_message_keeps_the_names_of_its_files_and_all_else():
    kept = "1/2 of http://host/v1/chat and/or a/b/c"
    assert without_folders(f"Cannot read /srv/data/a.csv: {kept}") == f"Cannot read …/a.csv: {kept}"
    assert without_folders(TRACEBACK) == TRACEBACK.replace(f"{HOME}/data", "…").replace(HOME, "…")


def test_an_export_names_no_folder_but_those_that_were_said_in_an_episode(tmp_path):
    runs = tmp_path / "runs"
    run = new_run(runs / "own", method=f"grpo,{HOME}/credit.py:Mine")
    broken = episode(turn("ls /usr/share/dict"), end="failed", cause=TRACEBACK)
    add_evaluation(run, 0, [broken])
    add_step(run, 1, group(broken))
    add_evaluation(run, 2, [broken])
    run.evaluation_file(2).write_bytes(b"PAR1")
    other = new_run(tmp_path / "other", model=f"{HOME}/sft/model")
    recipe = other.path / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("akinator", f"{HOME}/game.py:Game"))
    header = {"format": 1, "command": "eval", "player": f"{HOME}/own/checkpoints/step-000002"}
    (new_run(runs / "best").path / "run.json").write_text(json.dumps(header))
    new_run(runs / "damaged").metrics.write_text("{\n")

    for name, folders, kept in [
        ("one", [run.path], ["grpo,credit.py:Mine", "ls /usr/share/dict", "/game.py", "evaluations/step-000002"]),
        ("game", [other.path], ["game.py:Game"]),
        ("best", [runs / "best"], ["own/checkpoints/step-000002"]),
        ("all", [runs, other.path], ["credit.py:Mine", "own/checkpoints/step-000002", "metrics.jsonl, line 1"]),
    ]:
        here("view", *folders, "--export", tmp_path / f"{name}.html", "--json").json()
        text = (tmp_path / f"{name}.html").read_text()
        assert [found for found in ("lovelace", tmp_path.name, *kept) if found in text] == kept

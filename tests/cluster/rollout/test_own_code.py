"""What `counterturn new` writes, and what a user sees when their own code fails."""

import json
import sys
from pathlib import Path

import pytest

from support.commands import SMALL, contents, forked, groups, here, metrics

BRIEF = [*SMALL, "eval.every=0", "--out", "run", "--json"]
METHOD = "credit.method=my_method.py:MyMethod"
STEP = "        self.left -= 1\n"
CREDIT = "        repeats = []\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert here("new").code == here("new", "method").code == 0
    Path("actions.json").write_text(json.dumps(["Answer: P2", "Answer: P1"]))


def edit(name, old, new):
    """Gives the place of the edit as a traceback names it."""
    text = (path := Path(name).resolve()).read_text()
    path.write_text(text.replace(old, new))
    line = len(text[: text.index(old)].splitlines()) + 1
    return f'File "{path}", line {line}'


def play(*arguments):
    return here("play", "my_env.toml", *arguments, "--actions", "actions.json", "--json")


def assert_theirs_alone(result, place, message):
    frames = [line.strip() for line in result.err.splitlines() if line.lstrip().startswith('File "')]
    assert result.code == 1 and message in result.err, result.err
    assert [frame.partition(", in ")[0] for frame in frames] == [place] and "ray" not in result.err.lower().split()


def test_new_writes_all_its_files_or_none():
    Path("my_env.py").unlink()
    Path("my_env.toml").write_text("mine")
    before = contents(Path())
    refused = here("new", "env")
    assert refused.code == 2 and "my_env.toml exists" in refused.err and contents(Path()) == before
    assert "Cannot write to my_env.toml" in here("new", "env", "my_env.toml").err
    written = here("new", "env", "a b", "--json").json()
    assert written["files"] == ["a b/my_env.py", "a b/my_env.toml"] and written["next"][0] == "cd 'a b'"
    assert len(Path("a b/my_env.py").read_text().splitlines()) <= 30


def test_the_method_gives_each_repeated_turn_its_weight():
    here("train", "my_env.toml", METHOD, "credit.my_method.weight=0.25", *BRIEF, "--debug").json()
    episodes = [episode for group in groups(Path("run")) for episode in group.episodes]
    repeats = 0
    for episode, line in zip(episodes, here("credit", "run", "--json").lines(), strict=True):
        said = [turn.message["content"] for turn in episode.turns]
        for index, turn in enumerate(line["turns"]):
            repeats += (repeated := said.index(said[index]) < index)
            assert turn["advantage"] == pytest.approx(line["turns"][0]["advantage"] - 0.25 * repeated, abs=1e-6)
    assert repeats and "credit_repeated" in metrics(Path("run"))[-1]


def test_a_module_of_the_current_folder_is_found_by_its_name():
    Path("own_games").mkdir()
    Path("my_env.py").rename("own_games/guess.py")
    assert play("env.name=own_games.guess:MyEnv", "env.tries=3").json()["success"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import re\n", "import re)\n", "SyntaxError"),
        ("import re\n", "import a_missing_package\n", "No module named 'a_missing_package'"),
        ("import re\n", "{}['key']\n", "KeyError: 'key'"),
        ("        return 400", "        return 1 / 0", "ZeroDivisionError"),
        (STEP, "        self.lives -= 1\n", "no attribute 'lives'"),
        ("import re\n", "raise SystemExit\n", "SystemExit"),
        ("        return 400", "        raise SystemExit", "SystemExit"),
        (STEP, "        raise SystemExit\n", "SystemExit"),
    ],
)
def test_an_error_shows_the_users_line_and_no_other(old, new, message):
    place, result = edit("my_env.py", old, new), play()
    result.code -= "No module" in message  # What is not installed is a fault of the input, so it exits with 2.
    assert_theirs_alone(result, place, message)


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        ("def step(self, action: Message)", "def step(self)", 2, "MyEnv.step must take (self, action)."),
        ("def step(", "def act(", 2, "MyEnv must define step."),
        ("@dataclass\n", "", 2, "tries needs a type, and MyEnv needs @dataclass."),
        ("tries: int = 3", "tries = 3", 2, "tries needs a type, and MyEnv needs @dataclass."),
        ("tries: int = 3", "tries: int = 3\n    split: str = 'dev'", 2, "Give the environment's field another name."),
        ("return 400", "pass", 2, "task_count must return a whole number, and returned None."),
        ("return Step(reward=1.0, success=True, done=True)", "return 1.0", 1, "step must return a Step"),
    ],
)
def test_a_class_that_breaks_the_protocol_gets_one_message(old, new, code, message):
    edit("my_env.py", old, new)
    result = play()
    assert result.code == code and message in result.err and "Traceback" not in result.err


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("my_method.py", "def credit", "def credits", "MyMethod defines none of a method's steps"),
        ("my_env.py", "    def reset", "    def tasks(self, split): yield 1\n    def reset", "tasks must return"),
        ("my_env.py", "    def reset", "    def tasks(self, split): return ['a']\n    def reset", "tasks must return"),
    ],
)
def test_a_class_that_cannot_train_is_refused_at_start_up(name, old, new, message):
    edit(name, old, new)
    result = here("check", "my_env.toml", METHOD)
    assert result.code == 2 and message in result.err


def test_sigterm_in_the_midst_of_a_users_step_is_not_their_fault():
    edit("my_env.py", STEP, "        __import__('signal').raise_signal(15)\n")
    result = play()
    assert (result.code, result.err) == (143, "")


def test_the_traceback_comes_from_another_interpreter_too():
    place = edit("my_env.py", STEP, "        self.lives -= 1\n")
    assert_theirs_alone(play(f"env.python={sys.executable}"), place, "no attribute 'lives'")


@pytest.mark.slow
def test_on_ray_an_environments_and_a_methods_errors_show_the_users_lines():
    """The first forfeits a few episodes, and the second ends the run."""
    failing = "        assert self.secret != 1, 'the game broke'\n"
    places = [edit("my_env.py", STEP, failing + STEP), edit("my_method.py", CREDIT, "        repeats = {}['key']\n")]
    result = forked("train", "my_env.toml", METHOD, *BRIEF, "rollout.groups=8", cwd=Path.cwd())
    warning, _, result.err = result.err.partition("Error: Your code failed.")
    assert places[0] in warning and "the game broke" in warning and warning.count('File "') == 1, warning
    assert_theirs_alone(result, places[1], "KeyError: 'key'")


@pytest.mark.slow
def test_a_traceback_is_printed_once_in_a_run_whatever_its_message():
    place = edit("my_env.py", STEP, "        assert self.secret != 1, self.seed\n" + STEP)
    edit("my_env.py", "        rules =", "        self.seed = seed\n        rules =")
    result = here("train", "my_env.toml", *BRIEF, "steps=4", "rollout.groups=8", "rollout.group_size=2", "--debug")
    warnings = result.err.count("were forfeited")
    assert result.code == 0 and warnings == result.err.count("AssertionError") >= 3, result.err
    assert result.err.count(place.partition(", line")[0]) == 1

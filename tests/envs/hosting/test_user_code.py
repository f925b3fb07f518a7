"""A user's files see the modules in their own folder, and nothing else sees those."""

import importlib.util
import pickle
import subprocess
import sys
from contextlib import closing

import pytest

from counterturn.envs.core.errors import InputError
from counterturn.envs.hosting.build import build_environment
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.user_code import import_file

from support.commands import SMALL, forked, groups

GAME = """
from dataclasses import dataclass
from counterturn.envs import Environment, Start, Step

@dataclass
class Game(Environment):
    def task_count(self):
        return 40

    def reset(self, task, seed):
        {}
        return Start([dict(role="user", content=str(word))])

    def step(self, action):
        return Step(done=True)
"""
LIBRARY_SEES = (
    "from transformers.utils.import_utils import _is_package_available as sees; word = sees('absent_package')"
)
STATEMENTS = [
    "import helpers; word = helpers.WORD",
    "from helpers import WORD as word",
    "import parts.inner; word = parts.inner.WORD",
    "import parts.inner as inner; word = inner.WORD",
    "from parts import inner; word = inner.WORD",
    "from parts.relative import WORD as word",
    "import importlib; word = importlib.import_module('helpers').WORD",
    "import pickle; word = pickle.loads(b'chelpers\\nWORD\\n.')",
]


def write(folder, statement, word="own"):
    """Writes an environment whose first message is the `word` that `statement` sets, and modules beside it."""
    (folder / "parts").mkdir(parents=True)
    (folder / "game.py").write_text(GAME.format(statement))
    (folder / "helpers.py").write_text(f"WORD = {word!r}\nclass Kind: ...\ndef say(): return WORD")
    (folder / "parts" / "inner.py").write_text("from helpers import WORD")
    (folder / "parts" / "relative.py").write_text("from .inner import WORD")
    (folder / "absent_package.py").write_text("")
    return f"{folder / 'game.py'}:Game"


def said(name, interpreter=""):
    with closing(build_environment(Plugin(name, python=interpreter))) as game:
        return game.reset(0, 0).messages[0]["content"]


@pytest.fixture(autouse=True)
def _forget_the_users_modules():
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        if name.startswith("counterturn_user_"):
            del sys.modules[name]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_two_plugins_each_import_their_own_module_of_one_name(statement, tmp_path):
    names = [write(tmp_path / word, statement, word) for word in ("left", "right")]
    assert [said(name) for name in names * 2] == ["left", "right"] * 2


@pytest.mark.parametrize("by_file", [True, False])
def test_a_file_that_a_plugin_has_imported_does_not_pass_for_a_package(by_file, tmp_path, monkeypatch):
    name = write(tmp_path, "import absent_package; " + LIBRARY_SEES)
    monkeypatch.chdir(tmp_path)
    assert "True" not in said(name if by_file else "game:Game")
    assert importlib.util.find_spec("absent_package") is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("absent_package")


def test_a_subclass_of_a_built_in_is_told_which_package_is_missing(tmp_path):
    (tmp_path / "tau2.py").write_text("")
    (tmp_path / "mine.py").write_text(
        "from counterturn.envs.benchmarks.tau2.adapter import Tau2\nclass Mine(Tau2): ..."
    )
    with pytest.raises(InputError) as built_in:
        build_environment(Plugin("tau2"))
    with pytest.raises(InputError) as subclass:
        build_environment(Plugin(f"{tmp_path / 'mine.py'}:Mine"))
    assert str(subclass.value) == str(built_in.value)


def test_a_plugin_named_after_a_missing_package_does_not_import_itself(tmp_path):
    (tmp_path / "absent_package.py").write_text("import absent_package")
    with pytest.raises(InputError, match="No module named 'absent_package'"):
        build_environment(Plugin(f"{tmp_path / 'absent_package.py'}:Game"))


@pytest.mark.parametrize("package", ["json", "numpy", "tomli_w", "counterturn"])
def test_an_installed_package_comes_before_a_file_of_its_name(package, tmp_path):
    name = write(tmp_path, f"import {package}; word = hasattr({package}, 'OWN')")
    (tmp_path / f"{package}.py").write_text("OWN = 1")
    assert said(name) == "False"


def test_a_module_on_the_scripts_path_is_shared_with_its_own_folder_only(tmp_path, monkeypatch):
    names = [write(tmp_path / word, STATEMENTS[0], word) for word in ("script", "other")]
    monkeypatch.syspath_prepend(tmp_path / "script")
    monkeypatch.delitem(sys.modules, "helpers", raising=False)
    importlib.import_module("helpers").WORD = "changed"
    try:
        assert [said(name) for name in names] == ["changed", "other"]
    finally:
        del sys.modules["helpers"]


def test_a_dotted_name_is_imported_by_name_unless_two_folders_hold_it(tmp_path):
    statement = "import importlib; word = importlib.import_module('parts.inner').WORD"
    assert said(write(tmp_path / "left", statement, "left")) == "left"
    with pytest.raises(ImportError, match="Two of your folders hold parts"):
        said(write(tmp_path / "right", statement, "right"))


def test_gymnasium_finds_an_entry_point_beside_the_file_that_registers_it(tmp_path):
    (tmp_path / "lakes.py").write_text("from gymnasium.envs.toy_text import FrozenLakeEnv as Lake")
    (tmp_path / "ids.py").write_text("import gymnasium\ngymnasium.register('OwnLake-v0', 'lakes:Lake')")
    with closing(build_environment(Plugin("gymnasium", {"id": "OwnLake-v0", "file": tmp_path / "ids.py"}))) as game:
        assert "0, 1, 2, 3" in game.reset(0, 0).messages[0]["content"]


def test_a_key_of_a_class_beside_the_plugin_reaches_another_process(tmp_path):
    name = write(tmp_path, "pass", "sent")
    sent = pickle.dumps(Plugin(name, {"say": import_file(tmp_path / "helpers.py").say}))
    receive = "import pickle, sys; print(pickle.load(sys.stdin.buffer).options['say']())"
    assert subprocess.check_output([sys.executable, "-c", receive], input=sent).strip() == b"sent"


def test_another_interpreter_imports_beside_the_plugin_and_not_from_the_current_folder(tmp_path, monkeypatch):
    spawn = "import multiprocessing as m, helpers; own = m.get_context('spawn').Pool(1).apply(helpers.say)"
    name = write(tmp_path / "plugin", f"{spawn}; import importlib.util as u; word = own, u.find_spec('in_current')")
    (tmp_path / "in_current.py").write_text("")
    monkeypatch.chdir(tmp_path)
    assert said(name, sys.executable) == "('own', None)"


@pytest.mark.slow
def test_rays_actors_import_beside_the_plugin_and_no_library_sees_the_current_folder(tmp_path):
    write(tmp_path, f"{LIBRARY_SEES}; from parts.inner import WORD; word = WORD, 'True' in str(word)")
    keys = [*SMALL, "steps=1", "eval.every=0", "env.name=game:Game", "credit.method=grpo", "loss.entropy_bonus=0.1"]
    forked("train", "demo", *keys, "--out", "run", "--json", cwd=tmp_path).json()
    prompts = {episode.prompt[0]["content"] for group in groups(tmp_path / "run") for episode in group.episodes}
    assert prompts == {"('own', False)"}

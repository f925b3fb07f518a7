"""What a job is sent: the recipe, the user's code and the files that the recipe names."""

import shutil
import sys
import tomllib
import typing
from pathlib import Path

import pytest

from counterturn.cluster.config.parse import load_recipe, recipe_table
from counterturn.cluster.config.schema import Settings
from counterturn.cluster.jobs import packaging
from counterturn.envs.core.errors import InputError

from support.commands import apart, contents


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def stage(tmp_path_factory):
    def staged(*overrides, recipe="demo"):
        folder = tmp_path_factory.mktemp("job")
        packaging.package_job(recipe, overrides, folder)
        files = {str(path.relative_to(folder)): data.decode() for path, data in contents(folder).items()}
        return tomllib.loads(files.pop(packaging.RECIPE)), files

    return staged


def write(*names, text=None):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name if text is None else text)


def test_the_staged_recipe_means_the_same(tmp_path):
    write("mine.toml", text='extends = "demo"\nsteps = 7')
    overrides = ["credit.method=grpo,infopo", "learner.lr=0.5"]
    packaging.package_job("mine.toml", overrides, tmp_path)
    expected = recipe_table(load_recipe("mine.toml", overrides))
    Path("mine.toml").unlink()
    assert recipe_table(load_recipe(str(tmp_path / packaging.RECIPE))) == expected


def test_code_goes_with_its_neighbours_and_no_strays(stage):
    sent = ["game.py", "rules.py", "kit/__init__.py", "kit/deep/more.py", "kit/prompt.txt"]
    strays = [".env", ".hidden.py", "notes.txt", ".venv/x.py", "scripts/x.py", "kit/.env", "kit/__pycache__/x.pyc"]
    strays += ["kit/venv/pyvenv.cfg", "kit/venv/x.py", "kit/runs/one/metrics.jsonl", "kit/runs/one/weights"]
    write(*(f"code/{name}" for name in sent + strays), "../methods/bonus.py", "elsewhere.py")
    table, files = stage("env.name=code/game.py:Game", "credit.method=grpo,../methods/bonus.py:Bonus")
    assert (table["env"]["name"], table["credit"]["method"]) == ("game.py:Game", "grpo,bonus.py:Bonus")
    assert files == {name: f"code/{name}" for name in sent} | {"bonus.py": "../methods/bonus.py"}


@pytest.mark.parametrize(
    ("module", "sent"),
    [
        ("game", {"game.py", "kit/__init__.py"}),
        ("kit", {"game.py", "kit/__init__.py"}),
        ("loose.game", {"game.py", "kit/__init__.py", "loose/game.py"}),
        ("installed.game", set()),
        ("counterturn.game", set()),
    ],
)
def test_a_module_goes_only_if_it_lives_here(stage, module, sent):
    write("game.py", "kit/__init__.py", "loose/game.py", "counterturn/game.py")
    table, files = stage(f"env.name={module}:Game")
    assert (table["env"]["name"], set(files)) == (f"{module}:Game", sent)


def test_a_path_is_relative_to_where_it_was_written(stage):
    write("recipes/base/people.csv", "people.csv", "cards/a.txt", "cards/.env", "../far.txt", "one.txt", "chats.jsonl")
    write("recipes/base/base.toml", text='extends = "demo"\nenv.data = "people.csv"')
    write("recipes/mine.toml", text='extends = "base/base.toml"\nenv.cards = "../cards"')
    overrides = ["credit.own.far=../far.txt", 'env.more=["./one.txt"]', "sft.data=chats.jsonl"]
    table, files = stage(*overrides, recipe="recipes/mine.toml")
    assert len(files) == 5
    assert files[table["env"]["data"]] == "recipes/base/people.csv"
    assert files[table["env"]["cards"] + "/a.txt"] == "cards/a.txt"
    assert files[table["credit"]["own"]["far"]] == "../far.txt"
    assert table["env"]["more"] == ["./one.txt"] and "one.txt" in files
    assert files[table["sft"]["data"]] == "chats.jsonl"


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("absolute", [False, True])
def test_only_relative_data_and_models_go(stage, absolute, in_file):
    write("model/config.json", "people.csv")
    prefix = f"{Path.cwd()}/" if absolute else ""
    keys = [f'model.path="{prefix}model"', f'env.data="{prefix}people.csv"']
    write("base.toml", text="\n".join(['extends = "demo"', *keys]))
    write("recipes/mine.toml", text='extends = "../base.toml"')
    table, files = stage(recipe="recipes/mine.toml") if in_file else stage(*keys)
    assert (table["model"]["path"], table["env"]["data"]) == (f"{prefix}model", f"{prefix}people.csv")
    assert set(files) == (set() if absolute else {"model/config.json", "people.csv"})


def test_every_setting_that_is_a_path_is_listed():
    def paths(hint, key):
        if hint is Path:
            yield key[1:]
        for inner in typing.get_args(hint):
            yield from paths(inner, key)
        for name, inner in typing.get_type_hints(hint).items() if isinstance(hint, type) else ():
            yield from paths(inner, f"{key}.{name}")

    assert {"model.path", "model.chat_template", *paths(Settings, "")} == set(packaging.PATH_KEYS)


def test_words_stay_words(stage):
    write("vllm/a", "train/a", "akinator/a", "easy/a", "notes.txt")
    words = {"level": "easy", "stop": ".", "up": "..", "blank": "", "prompt": "long " * 2000, "split": "train"}
    table, files = stage("rollout.engine=vllm", "env.name=akinator", *(f"env.{k}={v}" for k, v in words.items()))
    assert words.items() <= table["env"].items()
    assert set(files) == {"easy/a"}


def test_the_layout_does_not_depend_on_where_the_project_is(stage, tmp_path, monkeypatch):
    write("game.py", "data/people.csv", "../far.txt")
    write("mine.toml", text='env = {name = "game.py:Game", data = "data/people.csv", far = "../far.txt"}')
    first = stage(recipe="mine.toml")
    shutil.copytree(".", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert stage(recipe="moved/mine.toml") == first
    assert len(first[1]) == 3


def test_links_are_followed_but_not_in_circles(stage):
    write("../blob", "cards/a")
    Path("cards/b").symlink_to("../../blob")
    Path("cards/again").symlink_to(".")
    assert stage("env.cards=cards")[1] == {"cards/a": "cards/a", "cards/b": "../blob"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.name=a/x.py:Game", "credit.method=b/x.py:Bonus"], "would both be x.py"),
        (["env.data=recipe.toml"], "under that name"),
        (["env.data=odd"], "under that name"),
        (["extends=demo"], "extends belongs"),
        (["env.word=\udcff"], "not UTF-8"),
    ],
)
def test_what_would_arrive_wrong_is_refused(stage, overrides, message):
    write("a/x.py", "b/x.py", "recipe.toml", "odd/back\\slash")
    with pytest.raises(InputError, match=message):
        stage(*overrides)


def test_too_much_is_refused_before_anything_is_copied(tmp_path_factory, monkeypatch):
    write("big/a", "big/weights", "many/a", "many/b", "many/c")
    with Path("big/weights").open("r+b") as file:
        file.truncate(packaging.MAX_BYTES)
    monkeypatch.setattr(packaging, "MAX_FILES", 2)
    folder = tmp_path_factory.mktemp("job")
    for key in ("model.path=big", "env.data=many"):
        with pytest.raises(InputError, match=f"64 MiB.*{key}.*shared file system"):
            packaging.package_job("demo", [key], folder)
    assert not contents(folder)


def test_neither_torch_nor_the_users_code_is_imported(tmp_path):
    write("game.py", text="import only_on_the_cluster")
    script = (
        "import pathlib, sys; from counterturn.cluster.jobs import submit;"
        "submit.packaging.package_job('demo', ['env.name=game.py:Game'], pathlib.Path(sys.argv[1]));"
        "print('torch' in sys.modules)"
    )
    result = apart(tmp_path, command=[sys.executable, "-c", script])
    assert result.out == "False\n", result.err
    assert (tmp_path / "game.py").exists()


@pytest.mark.parametrize("command", ['"node bot/main.js --level 2"', '["node", "bot/main.js", "--level", "2"]'])
def test_a_command_goes_with_its_script_and_the_scripts_beside_it(stage, command):
    sent = ["bot/main.js", "bot/tools.mjs", "bot/package.json"]
    write(*(f"work/{name}" for name in (*sent, "bot/.env", "bot/notes.txt", "bot/node_modules/x/index.js")))
    write("work/mine.toml", text=f'env = {{ name = "agent", command = {command} }}')
    table, files = stage(recipe="work/mine.toml")
    assert table["env"]["command"] == tomllib.loads(f"command = {command}")["command"] and set(files) == set(sent)


def test_a_commands_script_above_the_recipe_is_renamed_and_a_folder_goes_whole(stage):
    write("../run.sh", "bot/main.js", "bot/lib/tools.js")
    table, files = stage("env.name=agent", "env.command=sh ../run.sh")
    assert table["env"]["command"] == ["sh", "_up/run.sh"] and set(files) == {"_up/run.sh"}
    table, files = stage("env.name=agent", "env.command=node main.js", "env.folder=bot")
    assert table["env"]["folder"] == "bot" and set(files) == {"bot/main.js", "bot/lib/tools.js"}

"""Tests the manual's examples: runs the tutorial, trains the other pages' classes, and checks commands and recipes."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer

from counterturn.cluster.audit.entries import choose
from counterturn.cluster.cli.commands.new import NEXT, TEMPLATES
from counterturn.cluster.cli.main import app
from counterturn.cluster.config.loader import read_recipe, with_overrides
from counterturn.cluster.config.parse import load_recipe, names_url, parse_recipe
from counterturn.cluster.config.validation import validate
from counterturn.cluster.evaluation.endpoint import UrlOptions
from counterturn.cluster.experiments.grid import combinations
from counterturn.cluster.monitoring.status import parse_sizes
from counterturn.credit import Method
from counterturn.envs import Environment
from counterturn.envs.hosting.signatures import require_protocol
from counterturn.envs.hosting.user_code import import_file

from support.commands import SIZES, here, metrics, train
from support.examples import PAGES, ROOT, blocks

BLOCKS = [block for page in PAGES for block in blocks(page)]
AGENTS = ("agents.md", "frameworks.md")
"""These pages' examples make clients as they are imported, and have tests of their own."""
PYTHON = [block for block in BLOCKS if block.language == "python" and block.page.name not in AGENTS]
IMPORTS = """from dataclasses import dataclass
import json
import numpy as np
from counterturn.credit import *
from counterturn.envs import *
"""
"""The imports that an excerpt leaves out."""
NOT_TRAINED = {"Relevance": "Its scorer would be downloaded."}
ONE_STEP = ["steps=1", "eval.every=0", "rollout.groups=1", "rollout.max_turns=3"]
FASTER = {
    "train": [*SIZES, "steps=1", "--debug"],
    "eval": ["eval.episodes=8", "--debug"],
    "play": ["--actions", "actions.json"],
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_env", None)  # The tutorial imports it by name.


def furnish(page):
    """Writes the files that a reader of the page has. The demo or the template stands in for one that is only named."""
    for template in TEMPLATES.glob("*/*.*"):
        shutil.copy(template, ".")
    text = page.read_text(encoding="utf-8")
    for name in re.findall(r" (\w+\.toml)\b", text):
        if not Path(name).exists():
            Path(name).write_text('extends = "demo"')
    for name, kind in re.findall(r"(\w+\.py):([A-Z]\w+)", text):
        if not Path(name).exists():
            shown = (block.text for block in blocks(page) if f"class {kind}(" in block.text)
            Path(name).write_text(IMPORTS + next(shown, Path("my_method.py").read_text().replace("MyMethod", kind)))
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")


def check(command, *arguments):
    """Checks a command with the real argument parser and recipe validation, without opening any data or model."""
    if command.startswith("--"):
        assert here(command, *arguments).code == 0
        return
    given = typer.main.get_command(app).commands[command].make_context(command, list(arguments)).params
    recipe = given.get("recipe", "demo")
    overrides = given.get("overrides") or ()
    if command == "scale":
        parse_sizes(given["sizes"])
    elif command == "sweep":
        combinations(recipe, overrides, given["over"])
    elif command == "audit":
        choose(recipe, overrides, given["methods"] or ())
    else:
        table = with_overrides(read_recipe("demo" if recipe.startswith("runs/") else recipe), overrides)
        if names_url(table):
            validate(UrlOptions, {key: value for key, value in table.pop("model").items() if key != "path"}, "model.")
        parse_recipe(table)


@pytest.mark.parametrize("block", [block for block in BLOCKS if list(block.commands())], ids=str)
def test_each_command_has_real_options_and_keys(block):
    furnish(block.page)
    for arguments in block.commands():
        check(*(argument.replace(":PORT", ":8000") for argument in arguments))


def test_each_command_that_new_suggests_has_real_options_and_keys():
    furnish(ROOT / "README.md")
    for line in [line for lines in NEXT.values() for line in lines]:
        check(*shlex.split(line))


@pytest.mark.parametrize(
    "line", ["train demo stepz=2 --out x", "train dema --out x", "play demo --tusk 3", "train demo"]
)
def test_a_wrong_command_would_be_found(line):
    with pytest.raises(Exception, match=r"stepz|dema|tusk|out"):
        check(*line.split())


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language == "toml"], ids=str)
def test_each_recipe_has_real_keys(block):
    furnish(block.page)
    Path("shown.toml").write_text(block.text, encoding="utf-8")
    load_recipe("shown.toml")


@pytest.mark.parametrize("block", PYTHON, ids=str)
def test_each_python_block_runs_and_its_classes_train(block):
    furnish(block.page)
    Path("shown.py").write_text(IMPORTS * ("import " not in block.text) + block.text, encoding="utf-8")
    names = vars(import_file(Path("shown.py").resolve()))
    defined = {name: value for name, value in names.items() if getattr(value, "__module__", "") == names["__name__"]}
    if members := {name: value for name, value in defined.items() if f"def {name}(self" in block.text}:
        assert members.keys() <= vars(Environment).keys()
        require_protocol(type("Excerpt", (Empty,), members), Environment)
    for name, kind in defined.items():
        if isinstance(kind, type) and issubclass(kind, Environment | Method) and name not in NOT_TRAINED:
            key = "env.name" if issubclass(kind, Environment) else "credit.method"
            keys = re.findall(rf"credit\.{name.lower()}\.[\w.]+=[\w.]+", block.page.read_text(encoding="utf-8"))
            if "read_tasks" in block.text:
                Path("quiz.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(40)))
                keys.append("env.data=quiz.csv")
            assert train(Path(name), f"{key}=shown.py:{name}", *keys, *ONE_STEP).json()["failed_episodes"] == 0


class Empty(Environment):
    task_count = reset = step = None


@pytest.mark.slow
def test_the_tutorial_runs_from_an_empty_folder_up_to_the_cluster():
    """Runs it with few steps and without Ray. The install tests submit its environment and method as a job."""
    Path("actions.json").write_text(json.dumps(["Answer: P1"]))
    for block in blocks(ROOT / "docs" / "start" / "tutorial.md"):
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")
        for command, *arguments in block.commands():
            if "--address" not in arguments:
                result = here(command, *arguments, *FASTER.get(command, ()))
                assert result.code == 0, (command, result.err)
                assert "Warning" not in result.err, (command, result.err)
    last = {name: metrics(Path("runs", name))[-1] for name in ("demo", "my_env", "costly", "my_method")}
    assert last["costly"]["reward"] == pytest.approx(last["costly"]["success"] - 0.2 * last["costly"]["turns"])
    assert "credit_repeated" in last["my_method"]
    assert Path("demo.html").exists()

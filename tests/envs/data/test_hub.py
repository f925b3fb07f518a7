"""Tests data sets by name, with the real `datasets` and `huggingface_hub` and a stand-in for the Hub."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants

from counterturn.cluster.config.parse import load_recipe, recipe_table
from counterturn.cluster.jobs.packaging import RECIPE, package_job
from counterturn.cluster.planning.hub_data import with_pinned_data
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs import InputError, read_tasks
from counterturn.envs.data.hub import HubData, local_data

from support.commands import TERSE, groups, here, train
from support.hub import Hub

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/a-*}
  - {split: validation, path: main/b-*}
  - {split: test, path: main/c-*}
- config_name: other
  data_files:
  - {split: train_sft, path: other/a.jsonl}
  - {split: train_gen, path: other/b.jsonl}
---
"""
ECHO = """
from dataclasses import dataclass
from pathlib import Path
from counterturn.envs import Environment, Start, Step, read_tasks

@dataclass
class Echo(Environment):
    data: Path
    def __post_init__(self): self.rows = read_tasks(self.data)
    def task_count(self): return len(self.rows)
    def tasks(self, split): return self.rows.split(split)
    def reset(self, task, seed): return Start([{"role": "user", "content": self.rows[task]["prompt"]}])
    def step(self, action): return Step(done=True)
"""


def rows(word, count=4):
    return "".join(json.dumps({"prompt": f"{word} {number}", "completion": "Yes."}) + "\n" for number in range(count))


def files(word="old"):
    named = {"main/a-0": word, "main/b-0": "tuned", "main/c-0": "held", "other/a": "sft", "other/b": "gen"}
    return {"README.md": CARD} | {f"{path}.jsonl": rows(word) for path, word in named.items()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The stand-in, as `HF_ENDPOINT` and `HF_HOME` would set it up before the libraries are imported."""
    from datasets import config

    def loopback_only(host, *arguments, real=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"It asked for {host}.")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.chdir(tmp_path)
    Path("echo.py").write_text(ECHO)
    with Hub() as hub:
        for module, name in ((constants, "HUGGINGFACE_CO_URL_TEMPLATE"), (config, "HUB_DATASETS_URL")):
            monkeypatch.setattr(module, name, getattr(module, name).replace(constants._HF_DEFAULT_ENDPOINT, hub.url))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(config, "HF_ENDPOINT", hub.url)
        for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
            monkeypatch.setattr(constants, name, str(tmp_path / "cache" / name))
        hub.first = hub.commit("some/rows", files())
        yield hub


def words(name, split="train"):
    tasks = read_tasks(local_data(name))
    return {tasks[task]["prompt"].split()[0] for task in tasks.split(split, holdout=0)}


def tables(hub):
    return sorted(path for path in hub.downloads if path != "README.md")


def test_a_name_is_read_and_written_in_one_spelling():
    name = "hf:some/rows.v2/en-US:train_sft@refs/pr/1"
    assert HubData.of(name) == HubData("some/rows.v2", "en-US", "train_sft", "refs/pr/1")
    assert str(HubData.of(name)) == name
    for wrong in ("hf:rows", "hf:some/rows:train[:10%]", "hf:some/rows/../x", "hf:some/rows@a/../b"):
        with pytest.raises(InputError, match="not of the form"):
            load_recipe("demo", [f"env.data={wrong}"])


@pytest.mark.parametrize("name", ["openai/gsm8k", "hf://datasets/openai/gsm8k"])
def test_another_spelling_is_told_what_to_write(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert "write hf:openai/gsm8k," in here("check", "demo", f"env.data={name}").err


def test_only_the_needed_splits_are_downloaded_and_then_serve_offline(hub, monkeypatch):
    assert (words("hf:some/rows/main"), words("hf:some/rows/main", "test")) == ({"old"}, {"held"})
    assert tables(hub) == ["main/a-0.jsonl", "main/c-0.jsonl"]
    hub.commit("some/rows", files("new"))
    asked = hub.requests
    assert words(f"hf:some/rows/main:train@{hub.first}") == {"old"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert words("hf:some/rows/main") == {"old"}
    assert hub.requests == asked
    with pytest.raises(InputError, match="Cannot get hf:some/rows/main"):
        words("hf:some/rows/main:validation")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("some/rows", None, "as in hf:some/rows/main. Choose from: main, other"),
        ("some/rows/mian", None, "Did you mean main"),
        ("some/rows/main:tset", None, "no split tset. Did you mean test"),
        ("some/rows/other", None, "several train splits. Its splits are train_sft, train_gen"),
        ("some/rows/main@v2", None, "Revision Not Found"),
        ("some/thing", None, "Repository Not Found"),
        ("some/mixed", {"rows.jsonl": rows("a"), "heldout.jsonl": rows("b")}, "heldout.jsonl, which by its name"),
        ("some/code", {"code.py": "open('ran', 'w')", "train.jsonl": rows("a")}, "scripts are no longer supported"),
    ],
)
def test_what_is_unclear_or_unsafe_is_refused_before_any_table_is_downloaded(hub, name, content, message):
    if content:
        hub.commit(name, content)
    with pytest.raises(InputError, match=message):
        local_data(f"hf:{name}")
    assert [path for path in hub.downloads if path.endswith(".jsonl")] == []
    assert not Path("ran").exists()


def test_a_card_cannot_name_a_file_of_this_machine(hub, tmp_path):
    (tmp_path / "private.jsonl").write_text(rows("private"))
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {tmp_path}/private.jsonl\n---\n"
    hub.commit("some/prying", {"README.md": card, "rows.jsonl": rows("a")})
    with pytest.raises(InputError, match=r"belong to some/prying|outside its repository"):
        local_data("hf:some/prying")


def test_a_test_split_is_trained_on_only_by_name(hub):
    hub.commit("some/exam", {"test.jsonl": rows("exam")})
    keys = ["env.name=echo.py:Echo", "eval.every=0"]
    assert "no task in env.split=train" in here("check", "demo", *keys, "env.data=hf:some/exam").err
    assert here("check", "demo", *keys, "env.data=hf:some/exam:test", "--json").json()["train_tasks"] > 0
    with pytest.raises(InputError, match="has no train split"):
        with_pinned_data(load_recipe("demo", ["sft.data=hf:some/exam"]), supervised=True)


def test_eval_data_and_the_parts_of_a_mixture_take_names(hub):
    keys = ["env.name=echo.py:Echo", "env.data=hf:some/rows/other:train_gen", "eval.data=hf:some/rows/main"]
    plan = make_plan(load_recipe("demo", keys), training=True)
    assert recipe_table(plan.recipe)["eval"]["data"] == f"hf:some/rows/main:test@{hub.first}"
    assert (plan.describe()["train_tasks"], plan.describe()["eval_tasks"]) == (4, 4)
    assert tables(hub) == ["main/c-0.jsonl", "other/b.jsonl"]
    keys = ["env.name=mixture", "env.parts.a.name=echo.py:Echo", "env.parts.a.data=hf:some/rows/main"]
    (job := Path("job")).mkdir()
    package_job("demo", keys, job)
    plan = make_plan(load_recipe(str(job / RECIPE)), training=True)
    assert recipe_table(plan.recipe)["env"]["parts"]["a"]["data"] == f"hf:some/rows/main@{hub.first}"


@pytest.mark.slow
def test_a_resume_with_an_empty_cache_reads_the_commit_that_the_run_began_with(hub, tmp_path):
    keys = ["env.name=echo.py:Echo", "env.data=hf:some/rows/main", "eval.every=0"]
    train(out := tmp_path / "run", *keys, "steps=1").json()
    newer = hub.commit("some/rows", files("new"))
    shutil.rmtree(tmp_path / "cache")
    train(out, *keys).json()
    assert RunFolder(out).recipe()["env"]["data"] == f"hf:some/rows/main@{hub.first}"
    assert {group.episodes[0].prompt[0]["content"].split()[0] for group in groups(out)} == {"old"}
    assert f"is now 'hf:some/rows/main@{newer}'" in train(out, *keys, "env.data=hf:some/rows/main@main").err


def test_sft_downloads_the_train_split_alone(hub, tmp_path):
    here("sft", "demo", f"model.path={TERSE}", "steps=1", "sft.data=hf:some/rows/main", "--out", "run", "--json").json()
    assert RunFolder(tmp_path / "run").recipe()["sft"]["data"] == f"hf:some/rows/main:train@{hub.first}"
    assert tables(hub) == ["main/a-0.jsonl"]

"""A run is tied to its starting model, and goes on under the defaults that it began with."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tomli_w
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from counterturn.cluster.config.parse import load_recipe, recipe_table
from counterturn.cluster.config.validation import flatten
from counterturn.cluster.store.earlier_defaults import CHANGES
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.resuming import with_run_settings
from counterturn.cluster.training.trainer import Trainer
from counterturn.cluster.training.weight_sync import WeightSync

from support.commands import TERSE, contents, here, train, weights

BRIEF = ["eval.every=0", "rollout.groups=2", "rollout.max_turns=2"]
LORA = [*BRIEF, "learner.lora_rank=2"]


def change_weights(folder):
    """Writes over the file in place, and keeps its size."""
    file = folder / "model.safetensors"
    save_file({name: 2 * own for name, own in load_file(file).items()}, folder / "new", {"format": "pt"})
    with file.open("r+b") as target:
        target.write((folder / "new").read_bytes())
    (folder / "new").unlink()


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("unchanged"), *LORA).json()
    return out


def test_a_changed_model_folder_is_refused_by_name_and_nothing_is_written(tmp_path):
    model, out = shutil.copytree(TERSE, tmp_path / "model"), tmp_path / "run"
    keys = [*LORA, f"model.path={model}"]
    train(out, *keys, "steps=1").json()
    before = contents(out)
    change_weights(model)
    for result in (train(out, *keys), here("eval", out, "--debug")):
        assert (result.code, f"{model / 'model.safetensors'} differs" in result.err) == (2, True)
    shutil.copy(TERSE / "model.safetensors", model)
    (model / "generation_config.json").unlink()
    assert "generation_config.json is gone" in train(out, *keys).err
    assert contents(out) == before

    shutil.copy(TERSE / "generation_config.json", model)
    (model / "README.md").write_text("A note is no part of the model.")
    assert train(out, *keys).json()["steps"] == 2


@pytest.mark.parametrize("restarted", [False, True])
def test_a_model_that_changes_during_a_run_has_no_effect_or_stops_it_once_an_actor_has_loaded_it(
    tmp_path, monkeypatch, unchanged, restarted
):
    model, out = shutil.copytree(TERSE, tmp_path / "model"), tmp_path / "run"

    async def update(self, step, real=WeightSync.update):
        if step == 1:
            change_weights(model)
            (model / "tokenizer.json").write_text("{}")
            self._broadcasters["replicas"]._pools.workers.actors[0].deaths += restarted
        return await real(self, step)

    monkeypatch.setattr(WeightSync, "update", update)
    result = train(out, *LORA, f"model.path={model}")
    if restarted:
        assert (result.code, RunFolder(out).checkpoints.steps()) == (1, [1])
        assert "has changed since the run began" in result.err
    else:
        torch.testing.assert_close(weights(out), weights(unchanged), atol=0, rtol=0)
        assert (out / "model" / "tokenizer.json").read_bytes() == (TERSE / "tokenizer.json").read_bytes()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub's cache, used offline, with two commits of one model."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub = SimpleNamespace(name="some/model", old="a" * 40, new="b" * 40)
    repository = tmp_path / "hub" / "models--some--model"
    shutil.copytree(TERSE, repository / "snapshots" / hub.old)
    change_weights(shutil.copytree(TERSE, repository / "snapshots" / hub.new))
    (repository / "refs").mkdir()
    hub.main = repository / "refs" / "main"
    hub.main.write_text(hub.old)
    return hub


def test_a_new_revision_on_the_hub_has_no_effect_on_a_run_or_its_resume(tmp_path, monkeypatch, hub, unchanged):
    out, keys = tmp_path / "run", [*LORA, f"model.path={hub.name}"]

    async def start(self, *arguments, real=Trainer.start):
        hub.main.write_text(hub.new)  # After the plan, and before any actor loads the model.
        return await real(self, *arguments)

    monkeypatch.setattr(Trainer, "start", start)
    train(out, *keys, "steps=1").json()
    train(out, *keys).json()
    torch.testing.assert_close(weights(out), weights(unchanged), atol=0, rtol=0)
    assert RunFolder(out).recipe()["model"]["path"] == f"{hub.name}@{hub.old}"
    adapter = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (hub.name, hub.old)
    assert f"is now '{hub.name}@{hub.new}'" in train(out, *LORA, f"model.path={hub.name}@main").err


@pytest.mark.slow
def test_a_teacher_on_the_hub_keeps_its_commit(tmp_path, hub):
    keys = [*BRIEF, "credit.method=distill", f"credit.distill.teacher={hub.name}"]
    train(out := tmp_path / "run", *keys, "steps=1").json()
    hub.main.write_text(hub.new)
    resumed = with_run_settings(load_recipe("demo", keys), RunFolder(out))
    assert resumed.credit_pipeline.teacher == f"{hub.name}@{hub.old}"


def test_an_adapter_is_evaluated_and_trained_as_the_merged_model_is(tmp_path, unchanged):
    for name in ("adapter", "model"):
        train(tmp_path / name, *BRIEF, "steps=1", f"model.path={unchanged / name}").json()
    torch.testing.assert_close(weights(tmp_path / "adapter"), weights(tmp_path / "model"), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_run_that_began_under_earlier_defaults_keeps_them_through_every_resume(tmp_path):
    keys = [*BRIEF, "credit.method=gigpo"]
    train(tmp_path / "whole", *keys, "steps=3", "credit.gigpo.standardize=outcome").json()
    train(out := tmp_path / "run", *keys, "steps=1", "credit.gigpo.standardize=outcome").json()
    assert "standardize was 'outcome' and is now 'both'" in train(out, *keys).err

    table = RunFolder(out).recipe()  # As the release before that key wrote the folder.
    del table["credit"]["gigpo"]["standardize"]
    (out / "recipe.toml").write_text(tomli_w.dumps(table))
    (out / "run.json").write_text('{"format": 1, "command": "train"}')
    assert "standardize was 'outcome' and is now 'neither'" in train(out, *keys, "credit.gigpo.standardize=neither").err
    for steps in (2, 3):
        assert "keeps them: credit.gigpo.standardize=outcome" in train(out, *keys, f"steps={steps}").err
    torch.testing.assert_close(weights(out), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("key", [key for key in CHANGES if key.startswith("credit.")])
def test_the_list_of_changed_defaults_has_todays_values(key):
    recipe = load_recipe("demo", [f"credit.method={key.split('.')[1]}"])
    assert flatten(recipe_table(recipe)).get(key) == CHANGES[key].now

"""A new run gets a learning rate that suits its model, and is refused where it could learn nothing."""

import json
import tomllib

import pytest
import tomli_w

from counterturn.cluster.config.parse import load_recipe, recipe_table
from counterturn.cluster.jobs.packaging import RECIPE, package_job
from counterturn.cluster.store.opening import require_fit
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.resuming import with_run_settings
from counterturn.envs.core.errors import InputError

from support.commands import TERSE


def model_of_width(folder, width):
    """Returns the key for a model that is only a configuration."""
    config = json.loads((TERSE / "config.json").read_text()) | {"hidden_size": width}
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(config))
    return f"model.path={folder / 'model'}"


def begun(folder, recipe):
    """Returns a run that has trained one step of the recipe."""
    folder.mkdir()
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe_table(recipe)))
    (folder / "run.json").write_text('{"format": 1, "command": "train"}')
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')
    return RunFolder(folder)


@pytest.mark.parametrize(
    ("width", "keys", "supervised", "rate"),
    [
        (128, [], False, 3e-4),
        (576, [], False, 9e-6),
        (2560, [], False, 2e-6),
        (2560, ["learner.lora_rank=8"], False, 2e-5),
        (2560, [], True, 2e-5),
        (576, ["learner.lora_rank=8"], True, 3e-4),
        (2560, ["learner.lr=3e-4"], False, 3e-4),
    ],
)
def test_a_wide_model_does_not_inherit_the_starters_rate(tmp_path, width, keys, supervised, rate):
    recipe = load_recipe("demo", [model_of_width(tmp_path, width), *keys])
    assert with_run_settings(recipe, RunFolder(tmp_path / "run"), supervised).learner.lr == rate


def test_a_job_does_not_inherit_the_starters_rate(tmp_path):
    (job := tmp_path / "job").mkdir()
    package_job("demo", [model_of_width(tmp_path, 576)], job)
    assert "lr" not in tomllib.loads((job / RECIPE).read_text())["learner"]
    assert with_run_settings(load_recipe(str(job / RECIPE)), RunFolder(tmp_path / "run")).learner.lr == 9e-6


@pytest.mark.parametrize("rate", [3e-4, 9e-6])
def test_the_same_command_resumes_at_the_rate_that_the_run_began_with(tmp_path, rate):
    model = model_of_width(tmp_path, 576)
    run = begun(tmp_path / "run", load_recipe("demo", [model, f"learner.lr={rate}"]))
    resumed = with_run_settings(load_recipe("demo", [model]), run)
    require_fit(run, resumed, "train")
    assert resumed.learner.lr == rate


def test_groups_of_one_are_refused_only_for_a_new_run_that_could_learn_nothing(tmp_path):
    alone, run = load_recipe("akinator", ["rollout.group_size=1"]), RunFolder(tmp_path / "new")
    with pytest.raises(InputError, match="every advantage is 0"):
        with_run_settings(alone, run)
    assert with_run_settings(alone, run, supervised=True) == alone
    assert with_run_settings(alone, begun(tmp_path / "run", alone)) == alone
    assert with_run_settings(load_recipe("demo", ["rollout.group_size=1"]), run).rollout.group_size == 1

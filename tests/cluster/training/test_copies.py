"""Runs that are mirrored to a real S3 server, and that log to TensorBoard and a real MLflow server."""

import json
import logging
import shutil
import sys
import threading

import numpy as np
import pytest
import torch

from counterturn.cluster.config.parse import load_recipe, recipe_table
from counterturn.cluster.monitoring import tracking
from counterturn.cluster.monitoring.mlflow_log import MlflowLog
from counterturn.cluster.monitoring.parameters import without_secrets
from counterturn.cluster.monitoring.tensorboard_log import TensorBoardLog
from counterturn.cluster.monitoring.tracking import feeding
from counterturn.cluster.store import background
from counterturn.cluster.store.job_code import JOB_VARIABLE
from counterturn.cluster.store.mirror import lease
from counterturn.cluster.store.run_folder import RunFolder

from support.commands import GAMES, SMALL, groups, here, metrics, started, train, until, untimed, weights
from support.history import assert_each_group_was_trained_once
from support.stores import (
    curves,
    manifest,
    mlflow_curves,
    mlflow_runs,
    mlflow_server,
    objects,
    s3_server,
    tensorboard_curves,
    tensorboard_reader,
)
from support.viewing import STORED
from support.warm import warm

LONG = 600
KEYS = ["steps=4", "checkpoint.every=2", "eval.every=4", "eval.attempts=2", "eval.episodes=4", "rollout.max_lag=0"]
KEYS += ["rollout.groups=2", "rollout.max_turns=2", "credit.method=infopo"]
HELD_AFTER_STEP_3 = """
import threading
from counterturn.cluster.cli.main import main
from counterturn.cluster.store.run_folder import RunFolder
record = RunFolder.record
RunFolder.record = lambda run, row: record(run, row) or row["step"] == 3 and threading.Event().wait()
from counterturn.cluster.training.checkpointer import Checkpointer
Checkpointer._also_at = property(lambda _: 2, lambda *_: None)  # The checkpoint is complete before step 3 begins.
main()
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as client:
        yield client


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as client:
        yield client


@pytest.fixture(autouse=True)
def _no_waits(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    monkeypatch.setattr(background, "PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", LONG)


def float32(value):
    return float(np.float32(value))


def for_mlflow(rows):
    named = {name.replace("@", "_at_").replace("^", "_hat_"): points for name, points in curves(rows).items()}
    return named | {"step": [(row["step"], row["step"]) for row in rows]}


@pytest.mark.slow
def test_a_killed_run_whose_folder_is_deleted_resumes_to_the_same_weights_and_curves(s3, mlflow, tmp_path):
    url, out = "s3://runs/killed", tmp_path / "run"
    keys = [*KEYS, f"checkpoint.mirror={url}", "metrics.tensorboard=true", "metrics.mlflow=killed"]
    command = ["train", "demo", *SMALL, *keys, "--out", out, "--debug"]
    with started(tmp_path / "log", *command, command=warm("-c", HELD_AFTER_STEP_3)) as process:
        until(lambda: manifest(s3, url).get("step") == 2, process)
        until(lambda: [run for run in mlflow_runs(mlflow, "killed") if run.data.metrics.get("step") == 3], process)
    assert process.returncode != 0
    shutil.rmtree(out)

    refused = train(tmp_path / "other", *keys, "seed=5")
    assert refused.code == 2
    assert f"{url} holds a run with other settings: seed was" in refused.err
    resumed = train(out, *keys)
    assert resumed.json()["steps"] == 4
    assert "Resuming after step 2" in resumed.err

    train(unbroken := tmp_path / "other", *KEYS).json()
    torch.testing.assert_close(weights(out), weights(unbroken), atol=0, rtol=0)
    assert groups(out) == groups(unbroken)
    assert untimed(out) == untimed(unbroken)
    assert {"eval_pass@2", "eval_pass^2"} <= curves(metrics(out)).keys()
    assert tensorboard_curves(tensorboard_reader(out)) == curves(metrics(out), float32)
    assert mlflow_curves(mlflow, "killed") == for_mlflow(metrics(out))
    (run,) = mlflow_runs(mlflow, "killed")
    assert (run.info.run_name, run.info.status, run.data.params["rollout.groups"]) == ("run", "FINISHED", "2")
    assert "model/model.safetensors" in objects(s3, url)


@pytest.mark.slow
def test_a_job_resumes_with_its_code_in_another_folder_after_a_mirror_was_added(s3, tmp_path, monkeypatch):
    monkeypatch.setenv(JOB_VARIABLE, json.dumps({"runtime_env": {"working_dir": "gcs://files.zip"}}))
    monkeypatch.setattr(sys, "path", list(sys.path))
    keys = ["credit.method=games.py:TurnCounter", "eval.every=0", "rollout.groups=1", "rollout.max_turns=1"]

    def submitted(unpacked, out, *more):
        (tmp_path / unpacked).mkdir()
        shutil.copy(GAMES, tmp_path / unpacked)
        monkeypatch.chdir(tmp_path / unpacked)
        return train(tmp_path / out, *keys, *more)

    submitted("first", "old", "steps=1").json()
    submitted("second", "old", "steps=1", "checkpoint.mirror=s3://runs/job").json()
    shutil.rmtree(tmp_path / "old")
    result = submitted("third", "new", "checkpoint.mirror=s3://runs/job")
    assert result.json()["steps"] == 2
    assert "Resuming after step 1" in result.err
    assert RunFolder(tmp_path / "new").recipe()["credit"]["method"] == f"{tmp_path}/new/code/games.py:TurnCounter"


@pytest.mark.slow
def test_a_run_that_a_release_stored_takes_a_mirror_and_resumes_from_it(s3, tmp_path):
    old, new = shutil.copytree(STORED, tmp_path / "stored") / "overtaken", tmp_path / "new"
    command = ["train", shutil.copy(old / "recipe.toml", old / "first.toml"), "checkpoint.mirror=s3://runs/old"]
    assert here(*command, "steps=2", "--out", old, "--debug").code == 0
    assert "Resuming after step 2" in here(*command, "--out", new, "--debug").err
    assert groups(new)[:4] == groups(STORED / "overtaken")
    assert_each_group_was_trained_once(new, 4, 2)


@pytest.mark.slow
def test_a_finished_sft_run_is_copied_by_the_same_command_and_comes_back(s3, mlflow, tmp_path, monkeypatch):
    monkeypatch.setattr("counterturn.cluster.training.sft.draw_curves", lambda *_: None)

    def sft(out, *keys):
        return here("sft", "demo", *SMALL, "rollout.groups=1", *keys, "--out", tmp_path / out, "--json")

    loss = sft("a", "metrics.tensorboard=true").json()["loss"]
    assert tensorboard_curves(tensorboard_reader(tmp_path / "a")) == curves(metrics(tmp_path / "a"), float32)
    for out in ("a", "b"):
        assert sft(out, "checkpoint.mirror=s3://runs/sft", "metrics.mlflow=sft").json()["loss"] == loss
    torch.testing.assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), atol=0, rtol=0)
    assert mlflow_curves(mlflow, "sft") == for_mlflow(metrics(tmp_path / "a"))
    assert "other settings: seed" in sft("c", "checkpoint.mirror=s3://runs/sft", "seed=9").err


@pytest.mark.slow
def test_each_run_of_a_sweep_has_a_mirror_of_its_own(s3, tmp_path):
    keys = [*SMALL, "steps=1", "eval.every=0", "rollout.groups=1", "rollout.max_turns=1"]
    here("sweep", "demo", *keys, "checkpoint.mirror=s3://runs/grid", "--over", "seed=1,2", "--out", tmp_path, "--debug")
    for name in ("seed=1", "seed=2"):
        assert manifest(s3, f"s3://runs/grid/{name}")["run"] == RunFolder(tmp_path / name).identity()


def mlflow_log(experiment, **recipe):
    return MlflowLog(experiment, "title", "1234", recipe)


@pytest.mark.slow
def test_mlflow_keeps_its_run_over_a_stop_and_drops_the_steps_that_a_rewind_drops(mlflow, tmp_path):
    run = RunFolder(tmp_path)
    with feeding(mlflow_log("rewound", steps=1), run, LONG):
        run.record({"step": 1, "loss": 0.1})
    (first,) = mlflow_runs(mlflow, "rewound")
    mlflow.set_tag(first.info.run_id, "note", "mine")
    run.checkpoints.folder(1).mkdir(parents=True)
    with feeding(mlflow_log("rewound", steps=3), run, LONG) as feed:
        assert feed.copy.wait(LONG, LONG)
        run.amend({"eval_success": 0.5})
        run.record({"step": 2, "loss": 0.2, "env_once": 1})
        run.record({"step": 3, "loss": 0.3})
        assert feed.copy.wait(LONG, LONG)
        assert mlflow_curves(mlflow, "rewound", "step") == {"step": [(1, 1), (2, 2), (3, 3)]}
        (same,) = mlflow_runs(mlflow, "rewound")
        assert (same.info.run_id, same.data.params, same.data.tags["now.steps"]) == (
            first.info.run_id,
            {"steps": "1"},
            "3",
        )
        run.rewind()
        run.record({"step": 2, "loss": 0.25})
    assert mlflow_curves(mlflow, "rewound") == for_mlflow(run.lines())
    assert mlflow_runs(mlflow, "rewound")[0].data.tags["note"] == "mine"


@pytest.mark.slow
def test_a_tracking_server_that_hangs_or_is_down_holds_nothing_up_and_gets_the_metrics_later(
    mlflow, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("counterturn"), "propagate", True)
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0)
    run, asked, released = RunFolder(tmp_path), threading.Event(), threading.Event()
    monkeypatch.setattr(mlflow, "gate", lambda _: asked.set() or (released.wait(LONG) and "503 Down"))
    with feeding(mlflow_log("late"), run, LONG):
        asked.wait(LONG)
        for step in (1, 2):
            run.record({"step": step, "loss": step / 3})
        monkeypatch.setattr(mlflow, "gate", lambda _: "503 Down")
    released.set()
    assert "MLflow lacks some of the run's metrics" in caplog.text

    failures = ["503 Down"] * 2
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", LONG)
    monkeypatch.setattr(mlflow, "gate", lambda path: "log-batch" in path and failures and failures.pop())
    with feeding(mlflow_log("late"), run, LONG):
        run.record({"step": 3, "loss": 1.0})
    assert not failures
    assert mlflow_curves(mlflow, "late") == for_mlflow(run.lines())


@pytest.mark.slow
def test_mlflow_gets_a_curve_for_any_name(mlflow, tmp_path):
    names = ["pass@1", "pass_at_1", "a+b", "a*b", "a//b", "../a", "a/", "é 中", "x" * 300, "x" * 301]
    with feeding(mlflow_log("names", env={"a?": 1}), run := RunFolder(tmp_path), LONG):
        run.record({"step": 1} | {name: number for number, name in enumerate(names, 2)})
    assert sorted(mlflow_runs(mlflow, "names")[0].data.metrics.values()) == list(range(1, len(names) + 2))


def test_a_tensorboard_that_is_watching_and_a_new_one_both_drop_the_steps_that_a_rewind_drops(tmp_path):
    run = RunFolder(tmp_path)
    run.checkpoints.folder(1).mkdir(parents=True)
    with feeding(TensorBoardLog(tmp_path / "tensorboard", {}), run, LONG):
        for step in (1, 2, 3):
            run.record({"step": step, "loss": step / 4, "entropy": None, "pass^2": 1})
    watching = tensorboard_reader(tmp_path)
    assert tensorboard_curves(watching) == curves(run.lines())
    began = watching.Scalars("loss")[0].wall_time
    (file,) = (tmp_path / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes() + b"\x07cut by a kill")

    run.rewind()
    with feeding(TensorBoardLog(tmp_path / "tensorboard", {}), run, LONG):
        run.record({"step": 2, "loss": 4.0})
    for reader in (watching, tensorboard_reader(tmp_path)):
        assert tensorboard_curves(reader) == {"loss": [(1, 0.25), (2, 4.0)], "pass^2": [(1, 1.0)]}
        assert reader.Scalars("loss")[0].wall_time == began


def test_a_tracker_is_shown_the_whole_recipe_but_no_secret(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hunter2-of-a-variable")
    table = recipe_table(load_recipe("demo", []))
    assert without_secrets(table) == table
    options = {
        "api_key": "hunter2",
        "hfToken": "hunter2",
        "headers": {"Authorization": "hunter2"},
        "database": "postgres://me:hunter2@host/db",
        "dsn": "host=db password='a hunter2' port=1",
        "url": "https://host/?sig=hunter2",
        "command": "API_KEY=hunter2 node a.js --db-password hunter2 -H 'Authorization: Bearer hunter2'",
        "arguments": ["node", "--token", "hunter2", "a.js"],
        "note": "It is hunter2-of-a-variable.",
    }
    shown = json.dumps(without_secrets({"env": options}))
    assert "hunter2" not in shown
    assert shown.count("a.js") == 2


@pytest.mark.parametrize(
    ("key", "absent", "advice"),
    [
        ("checkpoint.mirror=s3://runs/a", "boto3", "pip install '.[s3]'"),
        ("metrics.tensorboard=true", "tensorboard", "pip install '.[tensorboard]'"),
        ("metrics.mlflow=games", "mlflow", "pip install '.[mlflow]'"),
        ("metrics.wandb=games", "wandb", "pip install '.[wandb]'"),
        ("metrics.mlflow=games", "", "MLFLOW_TRACKING_URI"),
        ("metrics.mlflow=https://me:hunter2@host", "", "MLFLOW_TRACKING_URI"),
        ("checkpoint.mirror=s3://me:hunter2@runs/a", "", "s3://BUCKET/PREFIX"),
        ("checkpoint.mirror=s3://runs/a/../b", "", "s3://BUCKET/PREFIX"),
        ("checkpoint.mirror=/mnt/runs", "", "s3://BUCKET/PREFIX"),
    ],
)
def test_a_missing_package_or_a_bad_address_is_refused_before_anything_starts(
    tmp_path, monkeypatch, key, absent, advice
):
    if absent:
        monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for command in (["check"], ["train", "--out", tmp_path / "run"], ["sft", "--out", tmp_path / "run"]):
        result = here(*command, "demo", key)
        assert result.code == 2
        assert advice in result.err
        assert "hunter2" not in result.err
    assert not (tmp_path / "run").exists()

"""`status`, `scale` and the plan that `check` prints."""

import re
import uuid
from types import SimpleNamespace

import pytest
import torch
from prometheus_client import generate_latest

from counterturn.cluster.monitoring.prometheus import MOST_LABELS, Exporter
from counterturn.cluster.monitoring.status import step_timing

from support.commands import GAMES, SMALL, here, metrics, started, train, until
from support.warm import warm


@pytest.mark.parametrize(
    ("seconds", "overlapping", "expected"),
    [
        ({"wait": 3, "turn_sandboxes": 0.2}, False, "sandboxes"),
        ({"wait": 3, "turn_workers": 0.2}, False, "workers"),
        ({"wait": 0.5}, False, "learner"),
        ({"wait": 0.5}, True, "replicas"),
        ({"wait": 0.01}, True, "learner"),
        ({"sync": 0.7, "check": 0.7}, True, "sync"),
    ],
)
def test_the_bottleneck_is_where_the_time_goes(seconds, overlapping, expected):
    usual = dict.fromkeys(("wait", "sync", "check", "turn_workers", "turn_sandboxes"), 0.01)
    line = {f"{name}_seconds": own for name, own in (usual | {"learner": 1, "turn_replicas": 0.1} | seconds).items()}
    assert step_timing([line | {"lag": 0}], overlapping)["bottleneck"] == expected


@pytest.mark.slow
def test_a_live_run_is_found_by_name_and_a_leaving_actor_finishes_its_episodes(tmp_path):
    """The environment cannot be replayed, so an episode that was cut off would show as failed."""
    name = f"slow run {uuid.uuid4().hex}"
    out, sizes = tmp_path / name, ["rollout.workers=2", "rollout.sandboxes=3", "rollout.max_lag=1"]
    arguments = [
        "train",
        "demo",
        *SMALL,
        f"env.name={GAMES}:Chatter",
        "env.trouble=dawdle",
        "steps=1000",
        "eval.every=0",
    ]
    with started(tmp_path / "log", *arguments, *sizes, "--out", out, command=warm()) as run:

        def pools():
            return here("status", name, "--json").json()["pools"]

        until(lambda: "step 2/" in run.log.read_text(), run)
        shown = here("status", name).out
        assert "running" in shown and "3 of 3 serving" in shown and re.search("bottleneck +sandboxes", shown)
        assert "sandboxes=1" in here("scale", name, "sandboxes=1", "rollout.workers=1").out
        until(lambda: [len(pool["actors"]) for pool in pools().values()] == [1] * 4, run)
        step = metrics(out)[-1]["step"]
        until(lambda: f"step {step + 2}/" in run.log.read_text(), run)
        assert [pool["restarts"] for pool in pools().values()] == [0] * 4
    assert sum(line["failed_episodes"] for line in metrics(out)) == 0
    assert here("status", name, "--json").json()["state"] == "stopped"


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ("replica=2", "Did you mean replicas?"),
        ("replicas=0", "from 1 to 4096"),
        ("replicas=two", "replicas=N"),
        ("ranks=2", "learner.ranks=N"),
        ("replicas=2", "is not running"),
    ],
)
def test_a_size_that_cannot_be_set_gets_one_message(tmp_path, sizes, words):
    (tmp_path / "run.json").touch()
    result = here("scale", tmp_path, sizes)
    assert result.code == 2 and words in result.err and list(tmp_path.iterdir()) == [tmp_path / "run.json"]


def test_a_name_must_be_of_one_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "nor the name of a run" in here("status", "twin").err
    for folder in ("a", "b"):
        train(tmp_path / folder / "twin", "steps=1", "eval.every=0").json()
        result = here("status", "twin")
        assert "twin: finished, step 1 of 1" in result.out if folder == "a" else "Several runs" in result.err


def test_a_users_method_cannot_make_labels_without_bound():
    exporter = Exporter("run")
    exporter.observe({f"credit_{number}": 1.0 for number in range(1000)})
    assert generate_latest(exporter._registry).count(b"counterturn_credit_part{") == MOST_LABELS


@pytest.mark.parametrize("pool", ["replicas", "frozen", "learned_scorers", "eval.llm.user", "learner"])
def test_every_pools_restarts_and_tokens_are_served(pool):
    exporter, work = Exporter("run"), {"actors": [], "restarts": 2, "tokens": 7, "turns": 1, "episodes": 0}
    status = {"step": 1, "steps": 2, "queue_bytes": 0, "set_aside": {}, "checkpoint": None, "llm_tokens": {}}
    exporter.observe_status(status | {"pools": {pool: work}})
    for name, value in {"restarts": 2, "pool_tokens": 7}.items():
        assert exporter._registry.get_sample_value(f"counterturn_{name}_total", {"pool": pool}) == value


def test_debugging_refuses_a_learner_and_a_replica_on_two_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    result = here("train", "demo", "device=cuda", "--debug", "--out", tmp_path / "run")
    assert "rollout.share_gpu=true" in result.err and not (tmp_path / "run").exists()

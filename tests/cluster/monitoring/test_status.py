"""`status`, `scale` and the plan that `check` prints."""

import re
import shutil
import sys
import uuid
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from prometheus_client import generate_latest

from counterturn.cluster.monitoring.prometheus import MOST_PARTS, Exporter
from counterturn.cluster.monitoring.status import step_timing

from support.commands import GAMES, SMALL, here, metrics, started, train, until
from support.models import plain_model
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
    assert generate_latest(exporter._registry).count(b"counterturn_credit_part{") == MOST_PARTS


@pytest.mark.parametrize("pool", ["replicas", "frozen", "learned_scorers", "eval.llm.user", "learner"])
def test_every_pools_restarts_and_tokens_are_served(pool):
    exporter, work = Exporter("run"), {"actors": [], "restarts": 2, "tokens": 7, "turns": 1, "episodes": 0}
    status = {"step": 1, "steps": 2, "queue_bytes": 0, "set_aside": {}, "checkpoint": None, "llm_tokens": {}}
    exporter.observe_status(status | {"pools": {pool: work}})
    for name, value in {"restarts": 2, "pool_tokens": 7}.items():
        assert exporter._registry.get_sample_value(f"counterturn_{name}_total", {"pool": pool}) == value


def test_debugging_refuses_a_learner_and_a_replica_on_two_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    result = here("train", "demo", "device=cuda", "--debug", "--out", tmp_path / "run")
    assert "rollout.share_gpu=true" in result.err and not (tmp_path / "run").exists()


def test_check_estimates_memory_and_refuses_what_cannot_fit_with_both_numbers(tmp_path, tiny, monkeypatch):
    config = plain_model(tiny).config
    config.update({"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256})
    config.update({"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False})
    config.save_pretrained(shutil.copytree(tiny, tmp_path / "large"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    arguments = ["check", "demo", "device=cuda", f"model.path={tmp_path / 'large'}", "learner.lr=1e-6"]

    assert "need 119.7 GiB, and a GPU has 80.0" in here(*arguments).err  # 8.03e9 weights of 16 bytes
    plan = here(*arguments, "learner.ranks=8", "--json").json()
    assert plan["placement"]["learner"] == {"actors": 8, "gpus": 1, "cpus": 0}
    expected = {"rank_state": 14.96, "rank_host": 29.92, "replica_weights": 14.96, "replica_context": 0.25}
    assert {key: plan["memory_gib"][key] for key in expected} == pytest.approx(expected, abs=0.01)
    assert "may need" in here(*arguments, "learner.ranks=2").err
    assert "8, each with 1 GPU" in here(*arguments, "learner.ranks=8").out

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=ModuleSpec("vllm", None)))
    shared = [*arguments, "rollout.engine=vllm", "rollout.share_gpu=true", "learner.lora_rank=8"]
    assert "keeps 15.3 GiB and vLLM takes 68.0" in here(*shared, "rollout.gpu_memory=0.85").err
    assert here(*shared, "rollout.gpu_memory=0.75", "--json").json()["share_gpu"]

"""`sweep`: its combinations, its folders, and how it resumes, fails and stops."""

import json
import os
import signal

import filelock
import pytest

from counterturn.cluster.experiments import sweep as queue
from counterturn.cluster.experiments.grid import combinations, folder_name, split_values
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.store.control_files import ControlFiles

from support.commands import GAMES, contents, here, metrics, untimed, weights
from support.made_up_runs import write_run

pytestmark = pytest.mark.slow

TINY = ("steps=1", "rollout.groups=1", "rollout.group_size=2", "eval.episodes=2", "sampling.max_tokens=4")
TINY += (f"env.name={GAMES}:Chatter",)


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """They take longer than these runs."""
    monkeypatch.setattr("counterturn.cluster.training.run.draw_curves", lambda *_: None)


def sweep(out, *more):
    return here("sweep", "demo", *TINY, *more, "--out", out, "--debug", "--json")


def states(result):
    return {run["name"]: run["state"] for run in json.loads(result.out)["runs"]}


def test_a_sweep_trains_what_train_would_and_later_only_what_is_new(tmp_path, monkeypatch):
    out, trained_at_release = tmp_path / "sweep", []
    monkeypatch.setattr(queue, "release_memory", lambda: trained_at_release.append(len(list(out.glob("*/model")))))
    assert states(sweep(out, "--over", "seed=1,2")) == {"seed=1": "trained", "seed=2": "trained"}
    assert trained_at_release == [0, 1]
    here("train", "demo", *TINY, "seed=2", "--out", tmp_path / "alone", "--debug", "--json").json()
    assert untimed(out / "seed=2") == untimed(tmp_path / "alone") != untimed(out / "seed=1")
    assert all(tensor.equal(weights(tmp_path / "alone")[name]) for name, tensor in weights(out / "seed=2").items())
    (group,) = here("compare", out, "--json").json()["groups"].values()
    assert group["by_tokens"]["interval"] and len(group["runs"][""]) == 2

    before = contents(out / "seed=1")
    with monkeypatch.context() as patch:
        patch.delattr(queue, "make_plan")
        assert set(states(sweep(out, "--over", "seed=2,1")).values()) == {"finished"}
    refused = sweep(out, "learner.lr=1e-5", "--over", "seed=3,1")
    assert refused.code == 2 and "learner.lr was" in refused.err and not (out / "seed=3").exists()
    assert contents(out / "seed=1") == before

    assert states(sweep(out, "steps=2", "--over", "seed=1")) == {"seed=1": "trained"}
    assert [line["step"] for line in metrics(out / "seed=1")] == [0, 1, 2]
    os.utime(out / "seed=1" / "model", (0, 0))  # As after a kill between the last checkpoint and the export.
    assert states(sweep(out, "steps=2", "--over", "seed=1")) == {"seed=1": "trained"}


def test_a_failed_run_does_not_stop_the_others(tmp_path):
    result = sweep(tmp_path, "--over", "env.trouble=raise,none")
    assert result.code == 1 and states(result) == {"env.trouble=raise": "failed", "env.trouble=none": "trained"}
    assert "fell over" in json.loads(result.out)["runs"][0]["error"]
    assert f"Error: {json.loads(result.out)['runs'][0]['error']}" in result.err


def test_runs_that_others_hold_are_passed_over(tmp_path):
    training = write_run(tmp_path / "seed=2", [0])
    with filelock.FileLock(tmp_path / queue.CLAIMS / "seed=1"), ControlFiles(training).held():
        result = sweep(tmp_path, "--over", "seed=1,2")
    assert result.code == 0 and states(result) == {"seed=1": "held", "seed=2": "held"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_queue(number, tmp_path, monkeypatch):
    def record(self, line, real=Monitor.record):
        real(self, line)
        if line["step"] == 1:
            signal.raise_signal(number)

    monkeypatch.setattr(Monitor, "record", record)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
    try:
        assert sweep(tmp_path, "steps=3", "--over", "seed=1,2").code == 128 + number
    finally:
        signal.signal(signal.SIGINT, before)
    assert not (tmp_path / "seed=1" / "model").exists() and not (tmp_path / "seed=2").exists()


@pytest.mark.parametrize(
    ("over", "words"),
    [
        ("credit.method=grpo,infop", "With credit.method=infop"),
        ("rollout.max_context=256,99999999", "positions"),
        ("learner.ranks=1,2", "--debug"),
        ("learner.lr=1e-3,0.001", "the same run"),
        ("credit.gigpo.gamma=0.5,0.9", "the same run"),
        ("seed=1,1", "twice"),
        ("seed=1,,2", "empty"),
        ("seed", "KEY=VALUE"),
        ("seed=[1,2", "brackets"),
        ("steps=1,2", "both set and swept"),
        (f"seed={','.join(map(str, range(1001)))}", "at most 1000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_any_combination_starts_none(over, words, tmp_path):
    result = sweep(tmp_path / "sweep", "--over", over)
    assert (result.code, result.out) == (2, "") and words in result.err and not (tmp_path / "sweep").exists()


def test_seeds_vary_slowest_and_a_methods_keys_go_to_its_runs_alone():
    over = ['credit.method=grpo,"infopo,length_penalty"', "credit.infopo.beta=0.1,0.2", "seed=1,2"]
    recipes = combinations("demo", [], over)
    both = "credit.method=infopo%2Clength_penalty"
    names = ("credit.method=grpo", f"credit.infopo.beta=0.1,{both}", f"credit.infopo.beta=0.2,{both}")
    assert list(recipes) == [f"{name},seed={seed}" for seed in (1, 2) for name in names]
    assert recipes[f"{names[2]},seed=2"].methods["infopo"].options["beta"] == 0.2
    assert combinations("demo", [], over[::-1]) == recipes


def test_a_key_of_a_users_method_is_not_refused_for_the_other_runs(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom counterturn.credit.methods.grpo import GRPO\n"
        "@dataclass\nclass Mine(GRPO):\n    knob: int = 0\n"
    )
    plain, mine = combinations("demo", ["credit.mine.knob=3"], [f"credit.method=grpo,{tmp_path}/mine.py:Mine"]).values()
    assert list(plain.methods) == ["grpo"] and mine.methods["mine"].options["knob"] == 3


def test_values_may_hold_commas_and_names_stay_safe_and_apart():
    assert split_values("""a, "b,\\"c",['d]', [1,2]],{x=1,y=2},it's,o'k""") == [
        *("a", '"b,\\"c"', "['d]', [1,2]]", "{x=1,y=2}", "it's", "o'k")
    ]
    values = ("../up", "a/b", "a%2Fb", "a,seed=1", "é" * 200, "é" * 201)
    names = {folder_name({"env.data": value}) for value in values}
    assert len(names) == len(values)
    assert all(name.isascii() and len(name) <= 200 and not {"/", ","} & set(name) for name in names)

"""Every end that leaves the learner alive saves first, and never saves half a step."""

import asyncio
import json
import os
import signal
import threading
from pathlib import Path

import pytest
import torch

from counterturn import cluster
from counterturn.cluster.rollout.failure_policy import FailurePolicy
from counterturn.cluster.runtime.pool import Pool
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training import sft
from counterturn.cluster.training.evaluator import Evaluator
from counterturn.cluster.training.session import TrainingSession
from counterturn.cluster.training.weight_sync import WeightSync
from counterturn.envs import RunError
from counterturn.learner.training import objective

from support.commands import SMALL, TERSE, forked, groups, here, metrics, started, survivors, train, until, weights
from support.history import COUNTED, assert_each_group_was_trained_once
from support.warm import CLI, ray_run, warm

KEYS = [COUNTED, "steps=3", "eval.every=0", "rollout.groups=2", "rollout.max_turns=2", "learner.minibatches=2"]


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """A background job inherits an ignored SIGINT, and `nohup` an ignored SIGHUP."""
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("unbroken"), *KEYS).json()
    return out


def on_call(patch, owner, name, number, action):
    """Makes a function call `action` first, at its call of this number."""
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapped(*arguments, **keywords):
        if next(calls) == number:
            action()
        return real(*arguments, **keywords)

    patch.setattr(owner, name, wrapped)


def fail():
    raise RunError("Planted.")


def assert_resumes(out, unbroken, saved):
    assert RunFolder(out).checkpoints.steps() == [saved]
    assert f"Resuming after step {saved}" in train(out, *KEYS).err
    torch.testing.assert_close(weights(out), weights(unbroken), atol=0, rtol=0)
    assert groups(out) == groups(unbroken)
    assert RunFolder(out).checkpoints.state(3)["methods"] == RunFolder(unbroken).checkpoints.state(3)["methods"]
    assert [line["step"] for line in metrics(out)] == [1, 2, 3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_between_two_updates_finishes_the_step_and_saves_it(tmp_path, unbroken, number):
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, objective, "policy_loss", 4, lambda: os.kill(os.getpid(), number))
        assert train(tmp_path, *KEYS).code == 128 + number
    assert_resumes(tmp_path, unbroken, 2)


def test_an_interrupt_from_python_saves_before_it_is_raised(tmp_path, unbroken):
    heard = threading.Event()

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        heard.wait(60)

    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, objective, "policy_loss", 4, interrupt)
        on_call(patch, TrainingSession, "request_stop", 1, heard.set)
        patch.setattr("counterturn.cluster.training.run.draw_curves", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            cluster.train("demo", [*SMALL, *KEYS], out=tmp_path, debug=True)
    assert_resumes(tmp_path, unbroken, 2)


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (FailurePolicy, "review", 3),
        (WeightSync, "update", 2),
        (Evaluator, "evaluate_if_due", 3),
        (objective, "policy_loss", 5),
    ],
    ids=["in the next batch", "in the self-check", "in an evaluation", "in the next step before its first update"],
)
def test_an_error_saves_the_last_whole_step(tmp_path, unbroken, owner, name, number):
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, owner, name, number, fail)
        result = train(tmp_path, *KEYS)
    assert (result.code, result.err.splitlines()[-1]) == (1, "Error: Planted.")
    assert_resumes(tmp_path, unbroken, 2)


def test_a_step_that_fails_between_two_updates_is_not_saved(tmp_path, unbroken):
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, objective, "policy_loss", 4, fail)
        assert "in the middle of a step" in train(tmp_path, *KEYS).err
    assert RunFolder(tmp_path).checkpoints.steps() == []


def test_a_pool_that_fails_during_a_step_lets_the_step_finish_and_be_saved(tmp_path, unbroken):
    pools, failed = [], threading.Event()

    async def give_up():
        failed.set()
        fail()

    def during_the_step():
        loop, tasks = pools[0]
        loop.call_soon_threadsafe(tasks.create_task, give_up())
        failed.wait(60)

    def opened(self, tasks, real=Pool.open):
        pools.append((asyncio.get_running_loop(), tasks))
        real(self, tasks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pool, "open", opened)
        on_call(patch, objective, "policy_loss", 3, during_the_step)
        assert "Error: Planted." in train(tmp_path, *KEYS).err
    assert_resumes(tmp_path, unbroken, 2)


def test_a_batch_that_passes_the_deadline_ends_the_run_after_a_save(tmp_path, unbroken):
    batches = iter(range(1, 9))

    async def wait(self, what, calls, real=Runtime.wait):
        if what.startswith("Playing a batch") and next(batches) == 3:
            self, calls = Runtime(self.host, 0.01, self.scratch), [asyncio.Future()]
        return await real(self, what, calls)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "wait", wait)
        assert "took more than deadline" in train(tmp_path, *KEYS).err
    assert_resumes(tmp_path, unbroken, 2)


@pytest.mark.parametrize("hangs", [1, 2])
def test_a_learner_that_hangs_starts_again_and_saves_before_the_same_step(tmp_path, unbroken, hangs):
    left = iter(range(hangs))

    async def wait_collective(self, what, calls, real=Runtime.wait_collective, **keywords):
        if what == "Training step 3" and next(left, None) is not None:
            self, calls = Runtime(self.host, 0.01, self.scratch), [asyncio.Future()]
        return await real(self, what, calls, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "wait_collective", wait_collective)
        result = train(tmp_path, *KEYS)
    if hangs == 1:
        assert result.json()["restarts"]["learner"] == 1
        torch.testing.assert_close(weights(tmp_path), weights(unbroken), atol=0, rtol=0)
    else:
        assert "Error: Training step 3 took more than deadline" in result.err
        assert RunFolder(tmp_path).checkpoints.steps() == [2]


def test_sigterm_ends_a_python_program_only_after_its_run_has_saved(tmp_path):
    keys = [*SMALL, *KEYS, "steps=10000", "checkpoint.every=0"]
    program = f"from counterturn.cluster import train; train('demo', {keys}, out='run', debug=True)"
    with started(tmp_path / "log", command=warm("-c", program), cwd=tmp_path) as run:
        until(lambda: "step 1/" in run.log.read_text(), run)
        run.terminate()
        assert run.wait(120) == 143
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [metrics(tmp_path / "run")[-1]["step"]]


def test_the_checkpoint_before_an_error_is_kept_since_the_weights_may_have_diverged(tmp_path, monkeypatch):
    on_call(monkeypatch, WeightSync, "update", 2, fail)
    assert train(tmp_path, *KEYS, "checkpoint.every=1").code == 1
    assert RunFolder(tmp_path).checkpoints.steps() == [1, 2]


@pytest.mark.parametrize(
    ("start", "end", "code"),
    [
        (["sft.scratch.width=32", "sft.scratch.layers=1"], lambda: signal.raise_signal(signal.SIGINT), 130),
        ([f"model.path={TERSE}"], fail, 1),
    ],
    ids=["from scratch, at Ctrl-C", "from a model, at an error"],
)
def test_sft_saves_and_resumes_to_the_same_model(tmp_path, monkeypatch, start, end, code):
    data, whole, out = tmp_path / "chats.jsonl", tmp_path / "whole", tmp_path / "run"
    chats = ([{"role": "user", "content": word}, {"role": "assistant", "content": "Yes."}] for word in "abcdef")
    data.write_text(text := "".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    keys = ["sft", "demo", *start, f"sft.data={data}", "steps=4", "rollout.groups=1", "rollout.group_size=1", "--json"]
    monkeypatch.setattr(sft, "draw_curves", lambda *_: None)
    here(*keys, "--out", whole).json()
    on_call(monkeypatch, sft, "sft_backward", 3, end)
    assert here(*keys, "--out", out).code == code
    assert RunFolder(out).checkpoints.steps() == [2 if end is fail else 3]

    data.write_text(text.replace("Yes", "No"))
    assert f"{data} has changed" in here(*keys, "--out", out).err
    data.write_text(text)
    assert "Resuming after step" in here(*keys, "--out", out).err
    assert metrics(out) == metrics(whole)
    for name in ("model.safetensors", "config.json"):
        assert (out / "model" / name).read_bytes() == (whole / "model" / name).read_bytes()
    assert not (out / "checkpoints").exists()


def test_a_second_ctrl_c_ends_a_step_that_would_never_finish(tmp_path):
    program = f"""
import signal, time
from counterturn.cluster import signals
from counterturn.learner.training import objective
signal.signal(signal.SIGINT, signal.default_int_handler)
signals.CLEANUP_SECONDS = 1
objective.policy_loss = lambda *_: (print("hanging", flush=True), time.sleep(10**6))
{CLI[-1]}"""
    arguments = ["train", "demo", *SMALL, "eval.every=0", "--out", tmp_path / "run", "--debug"]
    with started(tmp_path / "log", *arguments, command=warm("-c", program)) as run:
        for awaited in ("hanging", "Press Ctrl-C again"):
            until(lambda: awaited in run.log.read_text(), run)  # noqa: B023
            run.send_signal(signal.SIGINT)
        assert run.wait(120) == 130
    assert RunFolder(tmp_path / "run").checkpoints.steps() == []


@pytest.mark.slow
def test_a_stopped_replica_is_killed_and_replaced_and_ctrl_c_to_the_whole_group_saves(tmp_path):
    out, env = tmp_path / "run", os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    keys = [*SMALL, *KEYS, "steps=10000", "learner.minibatches=1", "checkpoint.every=0", "cluster.patience=5"]
    with started(tmp_path / "log", "train", "demo", *keys, "--out", out, command=warm(), env=env) as run:
        until(lambda: "step 1/" in run.log.read_text(), run)
        actors = until(lambda: [own for own in ray_run()[1].items() if own[1].startswith("ray::Replica")], run)
        (replica := actors[0][0]).suspend()
        until(lambda: "\nstep " in run.log.read_text().partition("Replica 0 has not answered")[2], run)
        assert survivors([replica]) == []
        os.killpg(ray_run()[0].pid, signal.SIGINT)
        assert run.wait(120) == 130
    assert_each_group_was_trained_once(out, metrics(out)[-1]["step"], 2)


FAILING_LOSS = """
from dataclasses import dataclass

from counterturn.envs import RunError
from counterturn.learner.training import objective
from support.games import TurnCounter


def fail(*_):
    raise RunError("Planted.")


@dataclass
class Failing(TurnCounter):
    def credit(self, scored):
        if self.seen:
            objective.policy_loss = fail
        return super().credit(scored)
"""


@pytest.mark.slow
def test_two_ranks_save_the_last_whole_step_after_an_error_in_the_next_forward_pass(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_LOSS)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    keys = ["train", "demo", *SMALL, *KEYS, f"credit.method=grpo,{tmp_path}/failing.py:Failing", "learner.ranks=2"]
    keys += ["learner.minibatches=1", "--out", tmp_path / "run"]
    result = forked(*keys, env=env)
    assert (result.code, result.err.splitlines()[-1]) == (1, "Error: Planted.")
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [1]

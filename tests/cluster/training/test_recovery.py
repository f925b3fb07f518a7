"""Deaths, tasks that kill their sandbox and gradients that are not finite, on one machine."""

import asyncio
import itertools
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from counterturn.actors.inference.actor import Replica
from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.learner.actor import LearnerActor
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EnvCall
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.planning.task_sampler import training_request
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.rollout.queue import GroupQueue
from counterturn.cluster.store.quarantine import SET_ASIDE, TaskQuarantine
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.training import objective

from support import fake_nccl, faults
from support.commands import (
    GAMES,
    SMALL,
    apart,
    forked,
    groups,
    here,
    metrics,
    started,
    survivors,
    train,
    until,
    weights,
)
from support.history import COUNTED, assert_each_group_was_trained_once
from support.warm import ray_run, warm


def with_faults(tmp_path, planted, *settings, nccl=False):
    out, folder = tmp_path / "run", tmp_path / "faults"
    for fault in planted:
        faults.plant(folder, out, *fault)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "FAULTS": str(folder)}
    env |= fake_nccl.variables(tmp_path / "nccl") if nccl else {}
    command = warm("-m", "support.faults")
    result = apart("train", "demo", *SMALL, *settings, "--out", out, "--json", command=command, env=env)
    assert {path.suffix for path in folder.iterdir()} == {".struck"}, result.err
    return out, result


@pytest.mark.slow
def test_a_broadcast_that_loses_a_replica_is_formed_again_and_the_learner_lives(tmp_path):
    """First one of three dies with half of the weights sent, and then another while the new group meets."""
    planted = [("replica_broadcast", 1, 9), ("replica_join", 1)]
    pools = ["rollout.replicas=3", "learner.ranks=2", "rollout.max_lag=1", "cluster.patience=20"]
    out, result = with_faults(tmp_path, planted, COUNTED, "steps=5", *pools)
    assert result.json()["restarts"] == {"learner": 0, "replicas": 2, "workers": 0, "sandboxes": 0}
    assert result.err.count("broadcast broke") == 2
    assert_each_group_was_trained_once(out, 5, 3)


@pytest.mark.slow
def test_a_broadcast_that_blocks_as_nccls_does_costs_only_the_replica_that_died(tmp_path):
    """One of three dies with half of the weights sent, and another as it joins. The rest would wait for ever."""
    planted = [("replica_broadcast", 1, 9), ("replica_join", 1)]
    pools = ["rollout.replicas=3", "learner.ranks=2", "rollout.max_lag=1", "checkpoint.every=0"]
    out, result = with_faults(tmp_path, planted, COUNTED, "steps=4", "eval.every=0", *pools, nccl=True)
    assert result.json()["restarts"] == {"learner": 0, "replicas": 2, "workers": 0, "sandboxes": 0}
    assert result.err.count("broadcast broke") == 2
    assert len(list((tmp_path / "nccl").iterdir())) >= 3  # One for each communicator.
    assert [line["step"] for line in metrics(out)][-4:] == [1, 2, 3, 4]
    assert_each_group_was_trained_once(out, 4, 3)


def test_a_learners_error_on_a_shared_gpu_is_not_hidden_by_the_replicas_failure_to_wake(tmp_path, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError("The learner is out of memory.")

    async def wake(_):
        raise RuntimeError("There is no memory to wake in.")

    monkeypatch.setattr(LearnerActor, "step", step)
    monkeypatch.setattr(EmbeddedEngine, "wake", wake)
    result = train(tmp_path, "rollout.share_gpu=true", "eval.every=0")
    assert result.code == 1
    assert "The learner is out of memory." in result.err
    assert "no memory to wake" not in result.err


def test_a_replica_that_a_lost_learner_left_asleep_is_woken_before_it_gets_weights(tmp_path, monkeypatch):
    calls, deaths = [], iter([True])

    def step(*arguments, real=LearnerActor.step):
        if next(deaths, False):
            raise ActorDied("It was killed.")
        return real(*arguments)

    for name in ("sleep", "wake", "receive"):

        def noted(*arguments, name=name, real=getattr(EmbeddedEngine, name)):  # noqa: B008
            calls.append(name)
            return real(*arguments)

        monkeypatch.setattr(EmbeddedEngine, name, noted)
    monkeypatch.setattr(LearnerActor, "step", step)
    assert train(tmp_path, "rollout.share_gpu=true", "eval.every=0", "steps=1").json()["restarts"]["learner"] == 1
    assert calls == ["receive", "sleep", "wake"] * 2 + ["receive"]


@pytest.mark.slow
def test_the_only_replica_worker_sandbox_and_rank_die_and_the_weights_end_the_same(tmp_path):
    planted = [("replica_turn", 1), ("worker_turn", 2, 5), ("sandbox_turn", 3, 1), ("rank_step", 5)]
    settings = [COUNTED, "steps=7", "checkpoint.every=4"]
    out, result = with_faults(tmp_path, planted, *settings)
    assert result.json()["restarts"] == {"learner": 1, "replicas": 1, "workers": 1, "sandboxes": 1}
    assert "starts again after step 4" in result.err
    assert_each_group_was_trained_once(out, 7, 3)
    train(tmp_path / "calm", *settings).json()
    torch.testing.assert_close(weights(out), weights(tmp_path / "calm"), atol=0, rtol=0)


def test_a_slow_group_is_overtaken_and_still_trained_once_through_a_lost_learner_a_kill_and_a_resume(tmp_path):
    out, gate = tmp_path / "run", tmp_path / "gate"
    keys = [*SMALL, COUNTED, f"env.name={GAMES}:Gate", "eval.every=0", "checkpoint.every=1"]
    keys += ["rollout.max_lag=8", "steps=12"]
    plan = make_plan(load_recipe("demo", keys), training=True)
    slow = training_request(plan.recipe, plan.train_tasks, 4)
    arguments = ["train", "demo", *keys, f"env.blocked={slow.task}", "--out", out]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "FAULTS": str(tmp_path), "GATE": str(gate)}

    gate.touch()
    faults.plant(tmp_path, out, "rank_step", 2)
    faults.plant(tmp_path, out, "rank_checkpoint", 5, victim="trainer")
    with started(tmp_path / "log", *arguments, command=warm("-m", "support.faults"), env=env) as run:
        until(lambda: list(tmp_path.glob("*.waiting")), run)
        processes = [own for own, name in ray_run()[1].items() if name.startswith("ray::Learner")]
    assert survivors(processes, 120) == []
    assert "starts again after step 2" in run.log.read_text()
    assert RunFolder(out).checkpoints.steps() == [4]
    assert slow.id in RunFolder(out).checkpoints.state(4)["pending"]

    gate.unlink()
    assert "Resuming after step 4" in forked(*arguments, env=env).err
    assert_each_group_was_trained_once(out, 12, 3)
    assert RunFolder(out).checkpoints.state(12)["pending"] == []
    assert max(line["lag"] for line in metrics(out)) <= 8


@pytest.mark.slow
def test_a_learner_that_dies_at_the_same_step_each_time_ends_the_run(tmp_path):
    method = f"credit.method={GAMES}:Crash"
    result = forked("train", "demo", *SMALL, method, "eval.every=0", "cluster.max_restarts=1", "--out", tmp_path)
    assert result.code == 1 and "The learner died 2 times in a row" in result.err and "Traceback" not in result.err


def test_a_restarted_replica_serves_nothing_until_it_has_weights_or_once_its_engine_is_dead(tiny):
    async def run():
        replica, request = Replica(), GenerationRequest(episode="e", prompt=[1, 2], max_tokens=1, stops=(), seed=0)
        with pytest.raises(ActorDied):
            await replica.generate([request])
        options = EngineOptions(path=tiny, device="cpu", dtype=torch.float32, max_context=9, threads=1)
        await replica.start("embedded", options, trained=True)
        with pytest.raises(ActorDied, match="no weights"):
            await replica.generate([request])

        replica._engine.receive = lambda *_: asyncio.Event().wait()  # As when vLLM's process dies in an update.
        update = asyncio.create_task(replica.receive([], 1))
        await asyncio.sleep(0)
        replica._engine.dead = True
        with pytest.raises(ActorDied, match="engine has died"):
            await asyncio.wait_for(update, 60)

    asyncio.run(run())


def test_a_sandbox_drops_the_episodes_of_a_dead_worker():
    async def run():
        sandbox = Sandbox()
        await sandbox.start(SandboxOptions({"": Plugin(f"{GAMES}:Chatter")}, 60))
        await sandbox.run([EnvCall(name, "reset", (0, 0)) for name in ("0/dead", "0/alive")])
        await sandbox.abandon("dead")
        return await sandbox.run([EnvCall(name, "step", ({},)) for name in ("0/dead", "0/alive")])

    dead, alive = asyncio.run(run())
    assert isinstance(dead, ActorDied) and alive.result.reward == 0.25


@pytest.mark.parametrize("replay_safe", [True, False])
@pytest.mark.slow
def test_a_task_that_kills_its_sandbox_is_set_aside_and_no_other(tmp_path, replay_safe):
    """Four tasks in each batch. Where replay is not safe, no episode is begun twice."""
    out, log = tmp_path / "run", tmp_path / "resets"
    game = [f"env.name={GAMES}:{'SafeMinefield' if replay_safe else 'Minefield'}", f"env.log={log}"]
    settings = [*game, "rollout.groups=4", "rollout.group_size=2", "eval.every=0", "steps=4"]
    result = forked("train", "demo", *SMALL, *settings, "--out", out, "--json")
    assert list(result.json()["set_aside"]) == ["2"] and "Task 2 is set aside" in result.err
    assert [line["failed_episodes"] for line in metrics(out)] == ([2] * 4 if replay_safe else [8, 8, 2, 2])
    assert [group.id for group in groups(out)] == list(range(16))
    assert replay_safe or max(Counter(log.read_text().splitlines()).values()) == 2

    assert train(out, *settings, "steps=5").json()["set_aside"] == result.json()["set_aside"]
    assert "task 2 set aside" in here("status", out).out
    assert {group.episodes[0].cause for group in groups(out)[12:] if group.task == 2} == {SET_ASIDE}


@pytest.mark.slow
def test_groups_that_run_independently_lose_only_the_task_that_kills_their_sandbox(tmp_path):
    keys = [f"env.name={GAMES}:SafeMinefield", "rollout.groups=4", "rollout.group_size=2", "rollout.max_lag=1"]
    result = forked("train", "demo", *SMALL, *keys, "eval.every=0", "steps=3", "--out", tmp_path, "--json")
    assert list(result.json()["set_aside"]) == ["2"]
    assert sorted(group.id for group in groups(tmp_path)) == list(range(12))
    assert {group.task for group in groups(tmp_path) if group.episodes[0].end == "failed"} == {2}


def test_failures_that_finish_first_do_not_stop_a_run_whose_share_of_them_is_allowed(tmp_path, monkeypatch):
    """One task in four fails. Only two other groups may finish before step 1, so half of its batch has failed."""
    first_batch, healthy = asyncio.Event(), itertools.count()

    async def play(self, requests, params, real=Dispatcher.play):
        if requests[0].task != 2 and next(healthy) >= 2:
            await first_batch.wait()
        return await real(self, requests, params)

    async def take(self, step, real=GroupQueue.take):
        batch = await real(self, step)
        first_batch.set()
        return batch

    monkeypatch.setattr(Dispatcher, "play", play)
    monkeypatch.setattr(GroupQueue, "take", take)
    keys = [f"env.name={GAMES}:Minefield", "env.raises=true", "rollout.groups=4", "rollout.max_failed_share=0.3"]
    assert train(tmp_path, *keys, "eval.every=0", "rollout.max_lag=4").json()["steps"] == 2
    assert [line["failed_episodes"] for line in metrics(tmp_path)] == [8, 0]


@pytest.mark.slow
def test_where_every_task_kills_its_sandbox_none_is_blamed_and_the_run_ends(tmp_path):
    game = [f"env.name={GAMES}:SafeMinefield", "env.mines=0,1,2,3", "rollout.groups=2", "eval.every=0"]
    result = forked("train", "demo", *SMALL, *game, "cluster.max_restarts=1", "--out", tmp_path)
    assert result.code == 1 and "every episode was lost" in result.err and "is set aside" not in result.err


@pytest.mark.slow
def test_a_new_replica_that_cannot_start_is_given_up_and_the_run_goes_on(tmp_path):
    out, env = tmp_path / "run", os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "FAULTS": str(tmp_path)}
    arguments = ["train", "demo", *SMALL, "steps=10000", "cluster.max_restarts=1", "--out", out]
    with started(tmp_path / "log", *arguments, command=warm("-m", "support.faults"), env=env) as run:
        until(lambda: "step 1/" in run.log.read_text(), run)
        (tmp_path / "gpu.broken").touch()
        assert here("scale", out, "replicas=2").code == 0
        until(lambda: "step " in run.log.read_text().partition("goes on without it")[2], run)
        assert run.log.read_text().count("Replica 1 did not start") == 2
        until(lambda: len(here("status", out, "--json").json()["pools"]["replicas"]["actors"]) == 1, run)
        run.terminate()
        assert run.wait(120) == 143


def test_a_replica_that_fails_at_every_update_is_named_with_its_error(tmp_path, monkeypatch):
    def fail(self, manifest, version):
        self._channel.close()
        raise MemoryError("no room")

    monkeypatch.setattr(EmbeddedEngine, "_receive", fail)
    result = train(tmp_path, "cluster.max_restarts=1")
    assert result.code == 1 and "failed 2 times" in result.err and "Replica 0: MemoryError('no room')" in result.err


def test_a_task_that_always_fails_is_set_aside_but_not_in_an_outage(tmp_path):
    settings = [f"env.name={GAMES}:Minefield", "env.raises=true", "rollout.groups=4", "eval.every=0", "steps=4"]
    assert "ConnectionError: a mine" in train(tmp_path, *settings).json()["set_aside"]["2"]
    causes = [group.episodes[0].cause for group in groups(tmp_path) if group.task == 2]
    assert [cause == SET_ASIDE for cause in causes] == [False, False, False, True]

    quarantine = TaskQuarantine()
    for causes in [{0: "down", 1: "down"}] * 5 + [{0: "odd", 1: None}] * 2 + [{0: None}, {0: "odd", 1: None}]:
        quarantine.note_failures(causes)
    assert quarantine.set_aside == {}


@pytest.mark.parametrize(("bad", "code"), [({2}, 0), ({2, 3, 4}, 1)])
def test_a_loss_that_is_not_finite_is_skipped_until_it_keeps_coming(tmp_path, monkeypatch, bad, code):
    train(tmp_path / "first", "steps=1").json()
    loss, steps = objective.policy_loss, iter(range(1, 9))

    def spoilt(self, tokens):
        values, clipped = loss(self, tokens)
        return values * (float("nan") if next(steps) in bad else 1), clipped

    monkeypatch.setattr(objective, "policy_loss", spoilt)
    result = train(tmp_path / "run", f"steps={max(bad)}")
    assert result.code == code and f"step {max(bad)} is not finite" in result.err
    assert [(line["skipped_updates"], line["loss"] is None) for line in metrics(tmp_path / "run")[1:3]] == [
        (0, False),
        (1, True),
    ]
    if not code:
        torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "first"), atol=0, rtol=0)

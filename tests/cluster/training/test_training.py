"""The whole loop with its actors in this process. `test_ray.py` has what only real processes can show."""

import asyncio
import json
import shutil

import pytest
import torch

from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.inference.hf.prefix_cache import PrefixCache
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EnvCall
from counterturn.cluster.config.parse import MODELS, load_recipe
from counterturn.cluster.monitoring.alarms import Alarms
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.store.opening import opened
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.core.errors import RunError
from counterturn.envs.hosting.plugins import Plugin

from support.commands import GAMES, SMALL, contents, groups, here, metrics, train, untimed, weights
from support.flat import turn_logprobs
from support.models import plain_model, write_model
from support.templates import FORGETFUL

CHATTER = f"env.name={GAMES}:Chatter"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(out).json()
    return out


@pytest.mark.slow
def test_a_seed_gives_one_run_and_a_group_differing_episodes(run, tmp_path):
    train(tmp_path / "same").json()
    train(tmp_path / "other", "seed=1").json()
    assert (untimed(tmp_path / "same"), groups(tmp_path / "same")) == (untimed(run), groups(run))
    torch.testing.assert_close(weights(tmp_path / "same"), weights(run), atol=0, rtol=0)
    assert [group.task for group in groups(tmp_path / "other")] != [group.task for group in groups(run)]
    for group in groups(run):
        assert len({json.dumps(episode.prompt) for episode in group.episodes}) == 1
        assert len({json.dumps(episode.messages()) for episode in group.episodes}) > 1


@pytest.mark.parametrize("history", ["append", "rerender"])
def test_the_learner_scores_what_was_sampled_where_it_was_sampled(tmp_path, history):
    """A random model samples odd pieces and broken characters, and is cut off before its end token."""
    path, out = write_model(tmp_path / "model", template=FORGETFUL), tmp_path / "run"
    train(out, CHATTER, f"model.path={path}", f"model.history={history}", "steps=1", "sampling.temperature=0.7").json()
    line, model = metrics(out)[1], plain_model(path)
    assert line["mismatch_kl"] < 1e-9 and line["cut_actions"] > 0
    for episode in groups(out)[0].episodes:
        for turn, expected in zip(episode.turns, turn_logprobs(model, episode, 0.7), strict=True):
            assert turn.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
    episodes = [episode for group in groups(out) for episode in group.episodes]
    rewritten = any(own.turns[1].kept < len(own.turns[0].suffix + own.turns[0].action) for own in episodes)
    assert rewritten == (history == "rerender")


def test_a_resumed_run_ends_as_one_that_never_stopped(tmp_path, monkeypatch):
    settings = [
        "steps=4",
        "checkpoint.every=2",
        f"credit.method=infopo,{GAMES}:TurnCounter",
        "credit.turn_counter.start=5",
    ]
    whole, stopped, record = tmp_path / "whole", tmp_path / "stopped", RunFolder.record
    train(whole, *settings).json()

    def fail_after_step_3(self, line):
        record(self, line)
        if line["step"] == 3:
            raise RunError("Stopped.")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "record", fail_after_step_3)
        patch.setattr(
            "counterturn.cluster.training.checkpointer.Checkpointer.save_after_error", lambda _: asyncio.sleep(0)
        )
        assert train(stopped, *settings).code == 1
    assert "Resuming after step 2" in train(stopped, *settings).err
    assert (untimed(stopped), groups(stopped)) == (untimed(whole), groups(whole))
    assert metrics(stopped)[1]["credit_seen"] == 5 < metrics(stopped)[3]["credit_seen"]
    torch.testing.assert_close(weights(stopped), weights(whole), atol=0, rtol=0)
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-000004"]


def test_a_run_is_not_resumed_with_other_settings_or_by_two_at_once(run):
    before = contents(run)
    assert "seed was 0 and is now 1" in train(run, "seed=1").err
    assert "already trained 2 steps" in train(run, "steps=1").err
    with opened(RunFolder(run), load_recipe("demo", SMALL), "train"):
        result = train(run)
    assert result.code == 2 and "Another process" in result.err
    assert contents(run) == before


def test_a_finished_run_without_its_checkpoint_is_not_begun_again(run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    (out / "checkpoints" / "step-000002").rename(out / "checkpoints" / "step-000002.bak")
    before, result = contents(out), train(out)
    assert result.code == 2 and "no checkpoint to go on from" in result.err
    assert contents(out) == before


def test_weights_that_never_arrive_stop_the_run_and_name_the_replica(tmp_path, monkeypatch):
    join = EmbeddedEngine.join

    async def deafen_the_second(self, rendezvous, rank):
        await join(self, rendezvous, rank)
        if rank == 2:
            whole = self._channel.receive
            self._channel.receive = lambda manifest, _: (own for own in whole(manifest) if "embed" not in own[0])

    monkeypatch.setattr(EmbeddedEngine, "join", deafen_the_second)
    result = train(tmp_path, "rollout.replicas=2")
    assert result.code == 1 and "Replica 1 does not hold the weights of version 1" in result.err


def test_a_stale_prefix_cache_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(PrefixCache, "clear", lambda _: None)
    result = train(tmp_path)
    assert result.code == 1 and "Replica 0 and the learner disagree at version 1" in result.err


def test_an_overflow_is_truncated_counted_scored_and_kept_whole(tmp_path):
    train(tmp_path, CHATTER, "env.trouble=flood", "rollout.max_context=300", "steps=1").json()
    line, episode = metrics(tmp_path)[1], groups(tmp_path)[0].episodes[0]
    assert (line["truncated_episodes"], line["failed_episodes"], line["reward"]) == (12, 0, 0.5)
    assert episode.end == "truncated" and "rollout.max_context=300" in episode.cause
    assert episode.turns[-1].observation[0]["content"] == "cat " * 500


@pytest.mark.parametrize(
    ("trouble", "cause", "end"),
    [
        ("outage", "the simulator is down", "failed"),
        ("raise", "the simulator fell over", "forfeited"),
        ("nan", "not finite", "forfeited"),
        ("escape", "timed out", "forfeited"),
    ],
)
def test_only_an_outage_is_no_reward_of_zero_and_too_many_faults_stop_the_run(tmp_path, trouble, cause, end):
    settings = [CHATTER, f"env.trouble={trouble}", "steps=1", "rollout.groups=8", "rollout.max_failed_share=0.9"]
    assert cause in train(tmp_path / "some", *settings, "env.every=2").err
    line = metrics(tmp_path / "some")[1]
    broken = 4 * sum(group.task % 2 == 0 for group in groups(tmp_path / "some"))
    assert line[f"{end}_episodes"] == broken > 0
    assert line["reward"] == (0.75 if end == "failed" else 0.75 * (1 - broken / 32))
    result = train(tmp_path / "all", *settings)
    words = "episodes failed" if end == "failed" else "episodes ended in the same exception"
    assert result.code == 1 and words in result.err and cause in result.err


def test_every_wait_has_a_deadline():
    async def run():
        sandbox = Sandbox()
        await sandbox.start(SandboxOptions({"": Plugin(f"{GAMES}:Chatter", {"trouble": "hang"})}, 0.3))
        await sandbox.run([EnvCall("e", "reset", (0, 0))])
        (answer,) = await sandbox.run([EnvCall("e", "step", ({},))])
        assert "rollout.step_deadline" in answer.failure
        with pytest.raises(RunError, match="Waiting took more than deadline"):
            await Runtime(None, 0.01, None).wait("Waiting", [asyncio.Event().wait()])

    asyncio.run(run())


@pytest.mark.parametrize(
    ("metric", "values", "cause"),
    [
        ("entropy", [0.3, 0.3, 0.3, 0.4, 0.6, 0.9, 1.4, 2.0], "learning rate"),
        ("mismatch_kl", [0.0015] * 3 + [0.054] * 4, "bfloat16"),
        ("entropy", [0.3, 0.3, 0.28, 2.0, 0.25, 0.2, 0.25], None),
        ("mismatch_kl", [1e-13] * 3 + [1e-9] * 3, None),
    ],
)
def test_a_rise_warns_once_with_its_likely_cause(metric, values, cause):
    alarms = Alarms()
    warnings = [warning for value in values for warning in alarms.observe({metric: value})]
    assert [metric in warning and cause in warning for warning in warnings] == ([True] if cause else [])


def test_a_learning_rate_that_wrecks_the_policy_is_warned_of(tmp_path):
    result = train(tmp_path, "steps=7", "learner.lr=0.1", "learner.warmup=100", "eval.every=0", "loss.entropy_bonus=1")
    assert "Warning: entropy has risen" in result.err


def test_credit_of_a_run_is_as_stored_unless_a_key_overrides_it(run):
    stored, again, plain = (
        here("credit", run, *own, "--json").lines() for own in ([], ["seed=0"], ["credit.method=grpo"])
    )
    assert [line["step"] for line in stored] == [1] * 12 + [2] * 12
    for first, second, third in zip(stored[:12], again, plain, strict=False):  # Step 1 had the weights of model.path.
        for one, two, three in zip(first["turns"], second["turns"], third["turns"], strict=True):
            assert one["parts"] == pytest.approx(two["parts"], abs=1e-3)
            assert three["advantage"] == one["parts"]["outcome"]
    assert any("gain" in turn["parts"] for line in stored for turn in line["turns"])


@pytest.mark.slow
def test_the_starter_policy_is_small_and_plays_like_its_demonstrator():
    assert sum(path.stat().st_size for path in (MODELS / "starter").iterdir()) <= 3e6
    policy, script = (here("eval", "demo", flag, "--json").json() for flag in ("--debug", "--demonstrator"))
    assert (policy["episodes"], policy["failed"]) == (512, 0)
    assert policy["success"] >= script["success"] - 0.05
    assert policy["intervals"]["success"][0] < policy["success"] < policy["intervals"]["success"][1]

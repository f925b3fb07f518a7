"""Guidance, windows, branches and resampling in whole runs."""

import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from counterturn.actors.inference.hf import engine as embedded_engine
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.data.store import read_episodes
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.options.model import ModelOptions

from support.commands import GAMES, SMALL, forked, groups, here, metrics, train, untimed, weights
from support.flat import turn_logprobs
from support.models import plain_model
from support.simulators import simulator

LOCKS, TALKS = GAMES.with_name("locks.py"), GAMES.with_name("talks.py")


@pytest.fixture
def lock(tiny):
    return [f"model.path={tiny}", f"env.name={LOCKS}:Replayed", "sampling.max_tokens=3", "eval.every=0"]


def episodes(out):
    return [episode for group in groups(out) for episode in group.episodes]


def assert_same_run(one, other):
    assert untimed(one) == untimed(other)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


@pytest.mark.parametrize("window", ["", "rollout.history_turns=2", "rollout.history_tokens=90"])
def test_each_turn_and_its_guidance_is_trained_in_the_context_that_it_saw(tmp_path, tiny, lock, window):
    keys = ["credit.method=self_guide,infopo", "credit.self_guide.cue=Well?", "env.pins=6", "steps=1"]
    keys += ["rollout.max_turns=6"]
    train(tmp_path, *lock, *keys, "rollout.groups=1", *filter(None, [window])).json()
    model, chat, (line,) = plain_model(tiny), Chat.load(ModelOptions(path=tiny)), metrics(tmp_path)
    assert line["mismatch_kl"] < 1e-8 and line["grad_norm"] > 0 and line["credit_unreadable"] == 1
    for episode in episodes(tmp_path):
        for number, (turn, context) in enumerate(zip(episode.turns, episode.contexts(), strict=True)):
            text, written = chat.tokenizer.decode(context), chat.tokenizer.decode(turn.written())
            assert "Go." in text and text.count("Pins:") == number - turn.hidden and "Well?" in text[-30:]
            assert "Now act." in written and turn.message == chat.message(turn.action[turn.guidance_tokens :])
            assert "tokens" not in window or len(context) <= 90
            logits = model(torch.tensor([context + turn.written()])).logits[0].log_softmax(-1)
            found = logits[torch.tensor(turn.positions(len(context))) - 1, turn.action]
            assert found.tolist() == pytest.approx(turn.logprobs, abs=1e-4)
        hidden = [turn.hidden for turn in episode.turns]
        assert hidden == [0, 0, 0, 1, 2, 3] if "turns" in window else bool(hidden[-1]) == bool(window)


def test_a_probe_that_changes_nothing_gains_nothing_under_a_window_and_guidance(tmp_path, tiny):
    keys = [f"model.path={tiny}", f"env.name={GAMES}:Chatter", "sampling.max_tokens=3", "eval.every=0", "steps=1"]
    keys += ["credit.method=self_guide,infopo", "credit.infopo.placeholder=Yes."]
    for name, window in [("whole", []), ("window", ["rollout.history_turns=1"])]:
        train(tmp_path / name, *keys, *window, "rollout.groups=1").json()
        lines = here("credit", tmp_path / name, "--json").lines()
        assert max(abs(turn["parts"]["gain"]) for line in lines for turn in line["turns"][:-1]) < 1e-5


def test_eval_plays_with_guidance_alone(lock, monkeypatch):
    asked, generate = [], embedded_engine.EmbeddedEngine.generate
    monkeypatch.setattr(
        embedded_engine.EmbeddedEngine, "generate", lambda self, own: asked.extend(own) or generate(self, own)
    )
    result = here("eval", "demo", *lock, "credit.method=self_guide", "eval.episodes=4", "--debug", "--json").json()
    assert (result["turns"], result["failed"], len(asked)) == (3, 0, 4 * 3 * 2)


@pytest.mark.slow
def test_the_schedule_and_the_frozen_policy_survive_a_resume(tmp_path, lock):
    keys = [*lock, "credit.method=self_guide,fork", "credit.fork.frozen=true", "credit.fork.replays=1", "steps=5"]
    keys += ["rollout.frozen_every=2", "rollout.groups=1", "checkpoint.every=1", "checkpoint.keep=5", "learner.lr=0.01"]
    keys += ["credit.self_guide.cue=Well?", "loss.entropy_bonus=0.1"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(whole, *keys).json()
    assert [line["credit_trust"] for line in metrics(whole)] == pytest.approx([0, 0, 1, 0, 0])
    versions = [
        {turn.last_version for own in group.episodes for branch in own.branches for turn in branch.turns}
        for group in groups(whole)
    ]
    assert versions == [{0}, {0}, {2}, {2}, {4}]
    for lost in ([4, 5], [3, 4, 5]):
        shutil.copytree(whole, resumed)
        for step in lost:
            shutil.rmtree(RunFolder(resumed).checkpoints.folder(step))
        shutil.rmtree(resumed / "model")
        train(resumed, *keys).json()
        assert_same_run(whole, resumed)
        assert groups(resumed) == groups(whole)
        shutil.rmtree(resumed)


@pytest.mark.slow
def test_frozen_replicas_and_resampling_through_ray_on_two_ranks(tmp_path, tiny, lock):
    keys = ["credit.method=fork,infopo", "credit.fork.frozen=true", "credit.fork.replays=1", "learner.ranks=2"]
    keys += ["rollout.resample=1", "rollout.max_lag=1", "learner.lr=0.01"]
    forked("train", "demo", *SMALL, *lock, *keys, "steps=3", "--out", tmp_path, "--json").json()
    assert all((line["branches"], line["failed_branches"]) == (3 * line["episodes"], 0) for line in metrics(tmp_path))
    last = max(groups(tmp_path), key=lambda group: group.id).episodes[0]
    model = plain_model(tiny)
    assert sorted(branch.origin["turn"] for branch in last.branches) == [0, 1, 2]
    for branch in last.branches:
        kept = branch.origin["turn"]
        whole = replace(last, turns=last.turns[:kept] + branch.turns)
        assert torch.cat(turn_logprobs(model, whole)[kept:]).tolist() == pytest.approx(sampled(branch), abs=1e-4)
    assert torch.cat(turn_logprobs(model, last)).tolist() != pytest.approx(sampled(last), abs=1e-2)


def sampled(episode):
    return [value for turn in episode.turns for value in turn.logprobs]


def test_branches_begin_from_their_episodes_cache_and_credit_reads_them_again(tmp_path, lock, monkeypatch):
    prefilled, prefill = [], embedded_engine.prefill
    monkeypatch.setattr(embedded_engine, "prefill", lambda m, own, seen: prefilled.extend(own) or prefill(m, own, seen))
    train(tmp_path, *lock, "credit.method=fork", "steps=1", "rollout.groups=1").json()
    (first, *_), played = next(episodes(tmp_path)[0].contexts()), metrics(tmp_path)[0]["branches"]
    assert played == 48 and sum(prompt[0] == first for prompt in prefilled) == 4
    assert here("credit", tmp_path, "credit.fork.replays=9", "--json").lines() == (
        here("credit", tmp_path, "--json").lines()
    )


def test_a_replay_asks_no_helper_llm_again(tmp_path):
    numbers = itertools.count()
    keys = [f"env.name={TALKS}:Greeted", "credit.method=fork", "credit.fork.replays=1", "steps=1", "eval.every=0"]
    with simulator(lambda _: f"reply {next(numbers)}") as server:
        train(tmp_path, *keys, *server.keys_for("user"), "rollout.groups=1").json()
    assert metrics(tmp_path)[0]["failed_branches"] == 0
    assert len(server.requests) == 4 * 3 + 4 * (2 + 1)  # The episodes' calls, and those of the branches' new turns.


def test_replays_that_differ_are_reported_and_too_many_stop_the_run(tmp_path, lock):
    keys = [*lock, f"env.name={LOCKS}:Drifting", "credit.method=fork", "credit.fork.replays=1", "steps=1"]
    stopped, warned = train(tmp_path / "a", *keys), train(tmp_path / "b", *keys, "rollout.max_failed_share=0.9")
    assert (stopped.code, warned.code) == (1, 0) and metrics(tmp_path / "b")[0]["failed_branches"] == 24
    assert all("24 of 36 branches failed" in own.err and "replay differs" in own.err for own in (stopped, warned))


def test_guidance_leaves_room_for_the_action_and_its_cue_counts_at_start_up(tmp_path, lock):
    keys = [*lock, "credit.method=self_guide", "sampling.max_tokens=100", "rollout.max_context=45", "steps=1"]
    assert "The first prompt has" in train(tmp_path, *keys).err
    train(tmp_path, *keys, "credit.self_guide.cue=Well?").json()
    assert {episode.end for episode in episodes(tmp_path)} == {"truncated"}


def test_sft_shows_each_turn_the_window_that_training_would(tmp_path, tiny):
    said = ["Go.", "a", "cat", "b", "No.", "c"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": own} for index, own in enumerate(said)]
    (tmp_path / "file").write_text(json.dumps({"messages": messages}))
    keys = [f"model.path={tiny}", f"sft.data={tmp_path / 'file'}", "steps=1", "credit.method=self_guide", "--json"]
    whole, wide, narrow = (
        here("sft", "demo", *keys, f"rollout.{window}", "--out", tmp_path / window)
        for window in ("workers=1", "history_turns=2", "history_turns=1")
    )
    assert whole.json()["loss"] == wide.json()["loss"] != narrow.json()["loss"]
    assert "not the guidance" in whole.err


@pytest.mark.parametrize(
    ("kind", "method", "words"),
    [
        ("Lock", "fork", "neither sets replay_safe"),
        ("OneWay", "fork", "needs restore"),
        ("Lock", "igpo", "gold_answer"),
    ],
)
def test_start_up_says_what_a_method_misses(tmp_path, lock, kind, method, words):
    result = train(tmp_path / "run", *lock, f"env.name={LOCKS}:{kind}", f"credit.method={method}")
    assert result.code == 2 and words in result.err and not (tmp_path / "run").exists()


def test_resampling_goes_by_the_final_advantages(tmp_path, lock):
    keys = [*lock, "rollout.group_size=2", "rollout.groups=4", "rollout.resample=20", "learner.minibatches=2"]
    train(tmp_path / "grpo", *keys, "credit.method=grpo").json()
    stored = [own for path in RunFolder(tmp_path / "grpo").episode_files() for own in read_episodes(path)]
    trained = [group for group, credits in stored if any(turn["advantage"] for own in credits for turn in own)]
    lines = metrics(tmp_path / "grpo")
    assert sorted(group.id % 2**40 for group in trained) == list(range(8))
    assert (
        0 < len(stored) - 8 == sum(line["dropped_groups"] for line in lines) == sum(own["tied_groups"] for own in lines)
    )

    train(tmp_path / "infopo", *keys, "credit.method=infopo", "steps=1").json()
    (line,) = metrics(tmp_path / "infopo")
    assert line["tied_groups"] > 0 == line["dropped_groups"]


def test_a_step_whose_groups_are_all_dropped_changes_no_weight(tmp_path, tiny, lock):
    train(tmp_path, *lock, f"env.name={GAMES}:Chatter", "credit.method=grpo", "rollout.resample=1", "steps=1").json()
    assert [metrics(tmp_path)[0][key] for key in ("dropped_groups", "episodes", "grad_norm")] == [6, 24, 0]
    assert torch.equal(plain_model(tmp_path / "model").lm_head.weight, plain_model(tiny).lm_head.weight)


def test_credit_of_transcripts_says_what_they_lack(tmp_path, tiny):
    messages = [{"role": role, "content": "Yes."} for role in ("user", "assistant") * 2]

    def credit(method, **more):
        lines = (json.dumps({"group": "a", "reward": reward, "messages": messages} | more) for reward in (0, 1))
        Path(tmp_path / "file").write_text("\n".join(lines))
        return here("credit", tmp_path / "file", f"credit.method={method}", f"model.path={tiny}", "--json")

    for method, word in {"fork": "branches", "igpo": "gold_answer", "self_guide": "guidance"}.items():
        assert (result := credit(method)).code == 2 and word in result.err
    assert 0 < credit("igpo", gold_answer="P1").lines()[0]["turns"][0]["parts"]["belief"] < 1

"""Runs of the demo with a value head, a teacher, trained branches and a filter, and what they store."""

import shutil

import pytest
from safetensors.torch import load_file

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.data.store import read_episodes

from support.commands import SMALL, TERSE, groups, here, metrics, train, weights

pytestmark = pytest.mark.slow


def first_step(lines):
    return [turn for line in lines if line["step"] == 1 for turn in line["turns"]]


def test_a_value_head_is_saved_and_resumed_and_not_exported(tmp_path):
    keys = ["credit.method=gae", "credit.gae.warmup=0", "schedule_steps=2", "eval.every=0", "rollout.group_size=8"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    for out, steps in ((whole, 2), (resumed, 1), (resumed, 2)):
        train(out, *keys, f"steps={steps}").json()
    lines = here("credit", whole, "--json").lines()
    assert lines == here("credit", resumed, "--json").lines()
    values = [{turn["parts"]["value"] for line in lines if line["step"] == n for turn in line["turns"]} for n in (1, 2)]
    assert len(values[0]) == 1 < len(values[1])
    assert set(weights(whole)) == set(load_file(TERSE / "model.safetensors"))

    for command in (["credit", whole, "credit.gae.lam=0.5"], ["audit", "demo", *SMALL, "--methods", "gae"]):
        refused = here(*command)
        assert refused.code == 2 and "gae needs its value head" in refused.err


def test_a_run_stores_each_trained_branchs_credit_and_credit_finds_it_again(tmp_path):
    keys = ["credit.method=tree,belief,distill,ragen", "credit.ragen.keep=0.7", "credit.distill.hint=answer"]
    losses = ["loss.name=top_m", "loss.observation=0.1"]
    train(out := tmp_path / "run", *keys, *losses, "steps=1", "eval.every=0", "rollout.group_size=2").json()
    (line,) = metrics(out)
    assert line["mismatch_kl"] < 1e-8 < line["observation_loss"]
    assert 0 < line["credit_kept"] < 1

    found = 0
    for group, credits in read_episodes(RunFolder(out).episode_files()[0]):
        for episode, turns in zip(group.episodes, credits, strict=True):
            for number, turn in enumerate(turns):
                for stored in turn.get("details", {}).get("trained_branches", ()):
                    branch = episode.branches[stored["branch"]]
                    assert (branch.origin["turn"], len(branch.turns)) == (number, len(stored["turns"]))
                    assert not branch.turns[0].top_ids
                    found += 1
    assert found == line["branches"] == 4 * len(groups(out))

    stored = first_step(here("credit", out, "--json").lines())
    again = first_step(here("credit", out, f"model.path={TERSE}", "--json").lines())
    assert [turn["advantage"] for turn in again] == pytest.approx([turn["advantage"] for turn in stored], abs=1e-3)


def test_a_run_and_credit_agree_on_a_teacher_and_another_tokenizer_is_refused(tiny, tmp_path):
    train(other := tmp_path / "other", "steps=1", "eval.every=0", "loss.entropy_bonus=1", "learner.lr=0.01").json()
    keys = ["credit.method=distill", "steps=1", "eval.every=0", "learner.lora_rank=2"]
    train(out := tmp_path / "run", *keys, f"credit.distill.teacher={other / 'model'}").json()
    assert metrics(out)[0]["credit_teacher_gap"] < -1e-3
    stored, again = (first_step(here("credit", out, *more, "--json").lines()) for more in ([], ["seed=1"]))
    for kept, found in zip(stored, again, strict=True):
        assert found["details"]["token_advantages"] == pytest.approx(kept["details"]["token_advantages"], abs=1e-3)

    shutil.copy(TERSE / "model.safetensors", other / "model")
    changed = train(out, *keys, f"credit.distill.teacher={other / 'model'}", "steps=2")
    assert (changed.code, f"{other / 'model' / 'model.safetensors'} differs" in changed.err) == (2, True)

    refused = train(tmp_path / "refused", *keys, f"credit.distill.teacher={tiny}")
    assert refused.code == 2 and "another tokenizer" in refused.err

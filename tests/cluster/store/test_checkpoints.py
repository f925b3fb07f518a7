import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.evaluation import held_out
from counterturn.cluster.store import export as saved_model
from counterturn.cluster.store.checkpoints import best_step
from counterturn.cluster.store.export import as_model
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training import evaluator

from support import faults
from support.commands import (
    SMALL,
    apart,
    contents,
    forked,
    groups,
    here,
    metrics,
    started,
    survivors,
    train,
    until,
    untimed,
    weights,
)
from support.history import COUNTED, assert_each_group_was_trained_once
from support.hosts import require_namespaces
from support.models import plain_model
from support.warm import ray_run, warm

STORED = Path(__file__).parents[2] / "stored"


def assert_same_run(one, other):
    """The step at which a run is stopped sends no weights, and so has no self-check."""
    lines = [[line | {"self_check_gap": 0, "mismatch_kl": 0} for line in untimed(out)] for out in (one, other)]
    assert (lines[0], groups(one)) == (lines[1], groups(other))
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


@pytest.mark.slow
def test_sigkill_and_sigterm_leave_the_same_weights_as_a_run_that_never_stopped(tmp_path):
    """Real Ray, and a method that draws from the global random generator."""
    whole, stopped, log = tmp_path / "whole", tmp_path / "stopped", tmp_path / "log"
    settings = ["train", "demo", *SMALL, "steps=9", "checkpoint.every=2", "eval.every=3"]
    settings += [f"{COUNTED},support.games:Noise"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "FAULTS": str(tmp_path / "faults")}
    forked(*settings, "--out", whole, "--json", env=env).json()

    faults.plant(tmp_path / "faults", stopped, "rank_checkpoint", 4, victim="trainer")
    with started(log, *settings, "--out", stopped, command=warm("-m", "support.faults"), env=env) as run:
        until(lambda: list((tmp_path / "faults").glob("*.waiting")), run)
        # Ray's two agents take a minute to notice, and hold nothing of the run.
        processes = [own for own, name in ray_run()[1].items() if not name.startswith(("ray::Dash", "ray::Runtime"))]
    assert survivors(processes, 120) == []
    assert list((stopped / "checkpoints").glob(".partial*")) and metrics(stopped)[-1]["step"] == 4

    faults.plant(tmp_path / "faults", stopped, "rank_step", 5, victim="trainer")  # Or the run might end unstopped.
    with started(log, *settings, "--out", stopped, command=warm("-m", "support.faults"), env=env) as run:
        (held,) = until(lambda: list((tmp_path / "faults").glob("rank_step*.waiting")), run)
        os.killpg(ray_run()[0].pid, signal.SIGTERM)  # As `timeout` does.
        held.unlink()
        assert run.wait(120) == 143
    saved = metrics(stopped)[-1]["step"]
    assert 5 <= saved == RunFolder(stopped).checkpoints.last() < 9
    assert "Traceback" not in log.read_text()

    assert f"Resuming after step {saved}" in forked(*settings, "--out", stopped, env=env).err
    assert_same_run(stopped, whole)
    assert_each_group_was_trained_once(stopped, 9, 3)


def test_a_stop_during_the_last_evaluation_saves_and_the_resumed_run_evaluates(tmp_path, monkeypatch):
    whole, stopped, calls = tmp_path / "whole", tmp_path / "stopped", []
    train(whole).json()

    async def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        return await held_out.play_held_out(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "play_held_out", interrupted)
        assert train(stopped).code == 143
    assert "eval_success" not in metrics(stopped)[2] and not (stopped / "model").exists()
    train(stopped).json()
    assert_same_run(stopped, whole)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """Seven steps, of which the second was the best."""
    out, scores = tmp_path_factory.mktemp("kept"), iter([0.1, 0.2, 0.9, 0.3, 0.3, 0.5, 0.4, 0.4])
    line = evaluator.evaluation_line
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "evaluation_line", lambda *given: line(*given) | {"eval_success": next(scores)})
        summary = train(out, "steps=7", "eval.every=1", "checkpoint.every=3", "checkpoint.keep=2").json()
    assert summary["best_checkpoint"] == 2
    return out


def test_the_newest_checkpoints_and_the_best_are_kept(kept):
    assert sorted(path.name for path in (kept / "checkpoints").iterdir()) == [f"step-00000{own}" for own in (2, 6, 7)]


def test_an_evaluation_that_lost_most_of_its_episodes_is_not_the_best():
    whole = {"step": 1, "eval_success": 0.6, "eval_reward": 0.6, "eval_episodes": 200, "eval_failed_episodes": 0}
    cut = whole | {"step": 2, "eval_success": 1.0, "eval_reward": 1.0, "eval_failed_episodes": 195}
    assert best_step([1, 2], [whole, cut]) == 1


def test_eval_loads_any_checkpoint(kept, tmp_path, monkeypatch):
    """Two checkpoints may well play alike, so the folder that is read is watched too."""
    monkeypatch.setattr(saved_model, "export_checkpoint", load := Mock(wraps=saved_model.export_checkpoint))
    by_path = ["demo", *SMALL, f"model.path={kept}/checkpoints/step-000006"]
    figures = ("reward", "turns", "env_bits_per_question")
    logged = [[line[f"eval_{figure}"] for figure in figures] for line in metrics(kept)]
    for step, arguments in {7: [kept], 2: [kept, "--checkpoint", "best"], 6: by_path}.items():
        played = here("eval", *arguments, "--debug", "--json").json()
        assert load.call_args.args[0] == kept / "checkpoints" / f"step-00000{step}"
        assert [played[figure] for figure in figures] == logged[step] != logged[0]
    refusal = here("eval", kept, "--checkpoint", "5")
    assert refusal.code == 2 and "Choose from: last, best, 2, 6, 7" in refusal.err

    train(tmp_path, "learner.lora_rank=2", "eval.every=0").json()
    with as_model(load_recipe("demo", [f"model.path={tmp_path}/checkpoints/step-000002"]), shared=False) as recipe:
        torch.testing.assert_close(
            plain_model(recipe.model.path).state_dict(), plain_model(tmp_path / "model").state_dict()
        )


@pytest.mark.parametrize("damage", ["cut", "missing", "zeroed", "added", "newer", "edited", "state changed"])
def test_a_checkpoint_that_cannot_be_read_is_named_and_nothing_is_dropped(kept, tmp_path, damage):
    out = shutil.copytree(kept, tmp_path / "run")
    last = out / "checkpoints" / "step-000007"
    shard = next(last.glob("*.safetensors"))
    if damage == "cut":
        os.truncate(shard, 5000)
    elif damage == "missing":
        shard.unlink()
    elif damage == "zeroed":
        with shard.open("r+b") as file:
            file.seek(shard.stat().st_size // 2)
            file.write(bytes(4096))
    elif damage == "added":
        shutil.copy(next((out / "checkpoints" / "step-000006").glob("*.safetensors")), last / "other.safetensors")
    else:
        state = json.loads((last / "state.json").read_text())
        changes = {"newer": {"format": 2}, "edited": {"poison": {"set_aside": [3]}}, "state changed": {"groups": 1}}
        (last / "state.json").write_text(json.dumps(state | changes[damage]))
    before, result = contents(out), train(out, "steps=8", "eval.every=1")
    assert result.code == 2 and str(last) in result.err and contents(out) == before
    assert str(last) in here("eval", out, "--debug").err
    shutil.rmtree(last)
    assert "Resuming after step 6" in train(out, "steps=7", "eval.every=1").err


@pytest.mark.parametrize(
    ("size", "steps", "flags", "saved"),
    [("15m", 3, ["--debug"], [1]), ("12m", 1, ["--debug"], [1]), ("28k", 1, [], [])],
    ids=["at the second checkpoint", "at the model", "at a rank's episodes"],
)
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, size, steps, flags, saved):
    require_namespaces()
    (tmp_path / "small").mkdir()
    settings = [f"steps={steps}", "checkpoint.every=1", "eval.every=0", COUNTED, "model.path=builtin:starter"]
    out = tmp_path / "run"
    script = f'mount -t tmpfs -o size={size} small small && {{ "$@"; code=$?; cp -r small/run .; exit $code; }}'
    command = ["unshare", "--mount", "sh", "-c", script, "--", *warm()]
    full = apart("train", "demo", *SMALL, *settings, "--out", "small/run", *flags, command=command, cwd=tmp_path)
    assert full.code == 1 and "No space left" in full.err and "Traceback" not in full.err
    assert RunFolder(out).checkpoints.steps() == saved
    assert ("Resuming after step 1" in train(out, *settings).err) == bool(saved)
    assert_each_group_was_trained_once(out, steps, 3)


@pytest.mark.slow
def test_another_number_of_ranks_goes_on_with_the_same_optimiser_and_schedule(tmp_path):
    settings = [COUNTED, "steps=3", "eval.every=0", "learner.warmup=9"]
    train(tmp_path / "one", *settings).json()
    train(tmp_path / "mixed", *settings, "steps=1").json()
    forked(
        "train", "demo", *SMALL, *settings, "steps=2", "learner.ranks=2", "--out", tmp_path / "mixed", "--json"
    ).json()
    train(tmp_path / "mixed", *settings).json()
    assert_each_group_was_trained_once(tmp_path / "mixed", 3, 3)
    torch.testing.assert_close(weights(tmp_path / "mixed"), weights(tmp_path / "one"), atol=5e-6, rtol=0)


def test_a_trainer_that_was_killed_in_its_first_instant_is_begun_again(tmp_path):
    (tmp_path / "recipe.toml").write_text("steps = 2")
    assert "is not a run's folder" in train(tmp_path).err
    (tmp_path / ".lock").touch()
    assert train(tmp_path, "steps=1").json()["steps"] == 1


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("run-*")))
def test_a_run_that_a_release_stored_opens_whole_and_resumes(tmp_path, name):
    """These folders are never rewritten. A release that changes what a run stores adds its own."""
    out = shutil.copytree(STORED, tmp_path / "stored") / name
    lines, episodes = metrics(out), groups(out)
    assert here("status", out, "--json").json()["state"] == "finished"
    assert [line["step"] for line in here("credit", out, "--json").lines()] == [1] * 4 + [2] * 4
    assert here("eval", out, "--debug", "--json").json()["episodes"] == 2
    with as_model(load_recipe("demo", [f"model.path={out}/checkpoints/step-000002"]), shared=False) as recipe:
        torch.testing.assert_close(plain_model(recipe.model.path).state_dict(), plain_model(out / "model").state_dict())

    resumed = here("train", out / "recipe.toml", "steps=3", "learner.ranks=1", "--out", out, "--debug", "--json")
    assert resumed.json()["episodes"] == 12 and "Resuming after step 2" in resumed.err
    assert (metrics(out)[:3], groups(out)[:4]) == (lines, episodes)
    assert_each_group_was_trained_once(out, 3, 2)
    assert json.loads((out / "run.json").read_text())["format"] == 1


def test_a_stored_run_trains_the_group_that_was_pending_when_it_stopped(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "stored") / "overtaken"
    before = groups(out)
    assert [group.id for group in before] == [0, 2, 3, 4]
    assert "Resuming after step 2" in here("train", out / "recipe.toml", "--out", out, "--debug").err
    assert groups(out)[:4] == before
    assert_each_group_was_trained_once(out, 4, 2)

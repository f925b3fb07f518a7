"""Training goes on while a checkpoint is written, and the checkpoint is that of its own step all the same."""

import threading

import pytest
import torch
from safetensors.torch import load_file

from counterturn.cluster.store.checkpoints import Checkpoints
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training.trainer import Trainer
from counterturn.envs import RunError
from counterturn.learner.training import checkpoint, objective

from support.commands import metrics, train
from support.history import COUNTED

KEYS = [COUNTED, "steps=2", "eval.every=0", "rollout.groups=2", "rollout.max_turns=2", "learner.lr=0.01"]
KEYS += ["checkpoint.every=1", "checkpoint.keep=2"]


def saved(out, step):
    checkpoints = RunFolder(out).checkpoints
    checkpoints.verify(step)
    (file,) = set(checkpoints.folder(step).iterdir()) - {checkpoints.folder(step) / "state.json"}
    return load_file(file), checkpoints.state(step)["methods"]


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("one_step"), *KEYS, "steps=1", "schedule_steps=2").json()
    return out


def assert_first_checkpoint(out, one_step):
    (tensors, methods), (expected, expected_methods) = saved(out, 1), saved(one_step, 1)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert methods == expected_methods
    assert list(out.rglob(".partial*")) == []


def hold_writes(patch, until):
    """Lets no checkpoint be written before the event."""

    def held(*arguments, real=checkpoint.write_pieces):
        assert until.wait(120)
        real(*arguments)

    patch.setattr(checkpoint, "write_pieces", held)


def test_the_next_step_runs_up_to_its_update_while_a_checkpoint_is_written(tmp_path, monkeypatch, one_step):
    """The write begins only once that update waits for it."""
    updating, seen = threading.Event(), []

    def wait(futures, real=checkpoint.wait):
        seen.append((RunFolder(tmp_path).checkpoints.steps(), len(metrics(tmp_path))))
        updating.set()
        real(futures)

    hold_writes(monkeypatch, updating)
    monkeypatch.setattr(checkpoint, "wait", wait)
    train(tmp_path, *KEYS).json()
    assert seen == [([], 1)]
    assert_first_checkpoint(tmp_path, one_step)
    assert not torch.equal(*(saved(tmp_path, step)[0]["weight/model.model.norm.weight"] for step in (1, 2)))


def test_an_error_that_leaves_the_ranks_stuck_does_not_lose_the_write(tmp_path, monkeypatch, one_step):
    failed = threading.Event()

    async def stuck(*_):
        failed.set()
        return False

    def fail_in_step_2(*arguments, real=objective.policy_loss):
        if metrics(tmp_path):
            raise RunError("Planted.")
        return real(*arguments)

    hold_writes(monkeypatch, failed)
    monkeypatch.setattr(Trainer, "can_checkpoint", stuck)
    monkeypatch.setattr(objective, "policy_loss", fail_in_step_2)
    assert train(tmp_path, *KEYS).err.splitlines()[-1] == "Error: Planted."
    assert_first_checkpoint(tmp_path, one_step)


@pytest.mark.parametrize(("failures", "kept"), [(1, [2]), (2, [])])
def test_a_write_that_fails_ends_the_run_after_the_next_step(tmp_path, monkeypatch, failures, kept):
    """That step is then saved if it can be."""
    left = iter(range(failures))

    def write(pieces, path, written, real=checkpoint.write_pieces):
        real(pieces, path if next(left, None) is None else path / "nowhere", written)

    monkeypatch.setattr(checkpoint, "write_pieces", write)
    result = train(tmp_path, *KEYS, "steps=5")
    assert result.code == 1
    assert result.err.splitlines()[-1].startswith("Error: Cannot write ")
    assert (len(metrics(tmp_path)), RunFolder(tmp_path).checkpoints.steps()) == (2, kept)
    assert list(tmp_path.rglob(".partial*")) == []


def test_a_checkpoint_is_committed_without_a_call_to_the_learner(tmp_path, monkeypatch):
    """So a kill during a long step does not lose it."""
    committed = threading.Event()

    def wait_in_step_2(*arguments, real=objective.policy_loss):
        assert not metrics(tmp_path) or committed.wait(120)
        return real(*arguments)

    def prune(self, *arguments, real=Checkpoints.prune):
        real(self, *arguments)
        committed.set()

    monkeypatch.setattr(Checkpoints, "prune", prune)
    monkeypatch.setattr(objective, "policy_loss", wait_in_step_2)
    train(tmp_path, *KEYS).json()

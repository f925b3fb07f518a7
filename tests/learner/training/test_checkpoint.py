"""The files of a checkpoint, against `torch.distributed.checkpoint`, which wrote those of earlier releases."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import HuggingFaceStorageReader, load

from counterturn.envs import InputError
from counterturn.learner.model.weights import lazy, pieces
from counterturn.learner.options.learner import OptimizerOptions
from counterturn.learner.training.checkpoint import load_tensors, save_checkpoint
from counterturn.learner.training.optimizer import Optimizer

TWO_RANKS = Path(__file__).parents[2] / "stored" / "run-1" / "checkpoints" / "step-000002"


def read_by_torch(folder):
    reader = HuggingFaceStorageReader(str(folder))
    tensors = {name: torch.empty(entry.size) for name, entry in reader.read_metadata().state_dict_metadata.items()}
    load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def test_the_shards_of_two_ranks_are_joined_and_one_alone_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "PIECE_ELEMENTS", 100)
    expected = read_by_torch(TWO_RANKS)
    load_tensors(tensors := {name: torch.empty_like(tensor) for name, tensor in expected.items()}, TWO_RANKS)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)

    for file in TWO_RANKS.glob("*.safetensors"):
        (folder := tmp_path / file.stem).mkdir()
        shutil.copy(file, folder)
        name = next(name for name in load_file(file) if name.startswith("weight/"))
        with pytest.raises(InputError, match=f"does not hold {name} in the shape"):
            load_tensors({name: tensors[name]}, folder)


def test_torch_reads_a_checkpoint(tmp_path):
    layer = torch.nn.Linear(3, 5)
    save_checkpoint(Optimizer(layer, OptimizerOptions()), tmp_path)
    assert torch.equal(read_by_torch(tmp_path)["weight/weight"], layer.weight)


def test_a_file_grows_no_faster_than_the_disk_takes_it(tmp_path, monkeypatch):
    """The driver gives up a write whose files stand still, as they would through one long sync at the end."""
    synced = [0]
    monkeypatch.setattr(pieces, "SYNC_BYTES", 1000, raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_size))
    pieces.write_pieces([torch.zeros(100)] * 10, tmp_path / "file")
    assert synced == [0, 1200, 2400, 3600, 4000]

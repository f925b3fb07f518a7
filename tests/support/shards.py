"""Loads and exports models piece by piece, on one rank or two, and compares them with what transformers gives."""

from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from counterturn.actors.learner.actor import LearnerActor
from counterturn.envs import RunError
from counterturn.learner.model.loading import load_plain_model
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.weights import lazy, pieces
from counterturn.learner.options.learner import OptimizerOptions, PolicyOptions
from counterturn.learner.training import export
from counterturn.learner.training.checkpoint import FROZEN, BackgroundSaver, load_tensors, save_checkpoint
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.optimizer import Optimizer

from support.learning import load_chat, make_learner
from support.models import plain_model

EXACT = {"atol": 0, "rtol": 0}


def load(path, dtype=torch.float32, **options):
    return Policy.load(str(path), "cpu", dtype, PolicyOptions(**options))


def everything(model):
    """Every parameter and buffer, whole, under its name in the plain model."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {
        name.replace(".base_layer", ""): tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in named
        if ".lora_" not in name
    }


def assert_loads_as_transformers(path, dtype=torch.float32, **options):
    policy = load(path, dtype, **options)
    torch.testing.assert_close(everything(policy.model), everything(load_plain_model(str(path), dtype)), **EXACT)
    assert not policy.model.training
    return policy


def stored(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def exported(policy, folder):
    folder.mkdir(exist_ok=True)
    export.export_model(policy, load_chat(policy.model.starting_path), folder)
    gather(None)
    return folder


def sharded_rank(rank, paths, folder):
    lazy.PIECE_ELEMENTS, read = 5000, []
    pieces._read_rows = lambda *where, real=pieces._read_rows: read.append(real(*where)) or read[-1]
    for number, path in enumerate(paths):
        read.clear()
        policy = assert_loads_as_transformers(path, ranks=2, cpu_offload=number == 1)
        if number == 0:
            assert sum(map(torch.numel, read)) == sum(weight.to_local().numel() for weight in policy.parameters())
        torch.testing.assert_close(stored(exported(policy, folder / f"all-{number}")), stored(path), **EXACT)

        adapted = load(path, ranks=2, lora_rank=3)
        alone = load(path, lora_rank=3)
        torch.testing.assert_close(dict(adapted.full_weights()), dict(alone.full_weights()), **EXACT)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.detach().to_local().normal_(std=0.05, generator=torch.Generator().manual_seed(rank))
        save_checkpoint(Optimizer(adapted, OptimizerOptions()), folder / f"checkpoint-{number}")
        exported(adapted, folder / f"merged-{number}")
        (folder / f"adapter-{number}").mkdir(exist_ok=True)
        export.export_adapter(adapted, load_chat(path), folder / f"adapter-{number}")

    try:
        export.export_model(policy, load_chat(path), folder / "missing")
    except RunError:
        assert gather("failed") == ["failed", "in step"]
    else:
        gather("in step")
    frozen_snapshot(rank, paths[0], folder)


def frozen_snapshot(rank, path, folder):
    """It stays sharded, outlives an update, and is sent whole after it has been loaded from a checkpoint."""
    actor = LearnerActor()
    actor._learner = make_learner(path, ranks=2, cpu_offload=True)
    actor._policy, sent = actor._learner.policy, {}
    actor._channels = {} if rank else {"frozen": SimpleNamespace(send=lambda _, weights: sent.update(weights))}
    actor.freeze()
    assert all(isinstance(shard, DTensor) for shard in actor._frozen.values())
    for weight in actor._policy.parameters():
        weight.detach().zero_()

    saver = BackgroundSaver(actor._learner.optimizer)
    (checkpoint := folder / "frozen-checkpoint").mkdir(exist_ok=True)
    files = saver.begin(checkpoint, actor._frozen)
    saver.finish()
    gather(None)
    assert set(files) == {file.relative_to(checkpoint).as_posix() for file in checkpoint.rglob("*.safetensors")}
    actor.freeze()
    load_tensors(actor._frozen, checkpoint / FROZEN)
    actor.send([], "frozen")
    torch.testing.assert_close(sent, {} if rank else dict(plain_model(path).named_parameters()), **EXACT)

"""Decisions only: the number of GPUs is mocked."""

import pytest
import torch

from counterturn.cluster.placement import place
from counterturn.cluster.recipe import load_recipe
from counterturn.envs import InputError


def placed(monkeypatch, gpus, overrides, recipe="akinator", training=True):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    return place(load_recipe(recipe, ["device=auto", "rollout.max_lag=2", *overrides.split()]), training=training)


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, "", (False, 2, 0, "gloo", 1)),
        (1, "rollout.engine=vllm", (True, 0, 0.5, "gloo", 1)),
        (2, "", (False, 2, 1, "nccl", 1)),
        (2, "rollout.share_gpu=true", (True, 0, 0.5, "gloo", 1)),
        (5, "rollout.engine=vllm rollout.replicas=2 rollout.tensor_parallel=2", (False, 2, 2, "vllm", 2)),
        (3, "rollout.engine=vllm rollout.tensor_parallel=2 learner.lora_rank=8", (False, 2, 2, "gloo", 1)),
    ],
)
def test_nccl_never_joins_two_processes_on_one_gpu(monkeypatch, gpus, overrides, expected):
    own = placed(monkeypatch, gpus, overrides)
    assert (own.shared, own.max_lag, own.replica_gpus, own.transport, own.receivers) == expected


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (1, "rollout.share_gpu=false", "needs 2 GPUs .* has 1"),
        (4, "rollout.engine=vllm rollout.replicas=2 rollout.tensor_parallel=2", "needs 5 GPUs .* has 4"),
        (4, "rollout.share_gpu=true learner.ranks=2", "share_gpu=true needs"),
        (4, "rollout.tensor_parallel=2", "needs rollout.engine=vllm"),
    ],
)
def test_what_cannot_be_placed_is_refused(monkeypatch, gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        placed(monkeypatch, gpus, overrides)


@pytest.mark.parametrize("recipe", ["infopo-akinator-80gb", "infopo-akinator-24gb"])
def test_the_gpu_recipes_train_and_evaluate_on_one_gpu(monkeypatch, recipe):
    assert placed(monkeypatch, 1, "", recipe).shared
    assert placed(monkeypatch, 1, "", recipe, training=False).replica_gpus == 1

"""Decisions only: the machines are made up."""

import pytest

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.capacity import Capacity
from counterturn.cluster.planning.placement import place
from counterturn.envs import InputError


def placed(gpus, overrides, recipe="akinator", training=True, nodes=0):
    """On one machine, or on a cluster of `nodes` that each have 4 cores."""
    cores = 4 * nodes or float("inf")
    capacity = Capacity(is_cluster=nodes > 0, cpus=cores, gpus=gpus * (nodes or 1), gpus_on_a_node=gpus)
    settings = ["device=auto", "rollout.max_lag=2", *overrides.split()]
    return place(load_recipe(recipe, settings), capacity, training=training)


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (0, "", (False, 2, 0, "gloo", 1)),
        (1, "rollout.engine=vllm", (True, 0, 0.5, "gloo", 1)),
        (2, "", (False, 2, 1, "nccl", 1)),
        (2, "rollout.share_gpu=true", (True, 0, 0.5, "gloo", 1)),
        (5, "rollout.engine=vllm rollout.replicas=2 rollout.tensor_parallel=2", (False, 2, 2, "nccl", 2)),
        (3, "rollout.engine=vllm rollout.tensor_parallel=2 learner.lora_rank=8", (False, 2, 2, "gloo", 1)),
    ],
)
def test_nccl_never_joins_two_processes_on_one_gpu(gpus, overrides, expected):
    found = placed(gpus, overrides)
    assert (found.colocated, found.max_lag, found.needs["replicas"].gpus, found.transport, found.receivers) == expected


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (1, "rollout.share_gpu=false", "needs 2 GPUs .* has 1"),
        (4, "rollout.engine=vllm rollout.replicas=2 rollout.tensor_parallel=2", "needs 5 GPUs .* has 4"),
        (4, "rollout.share_gpu=true learner.ranks=2", "share_gpu=true needs"),
        (4, "rollout.tensor_parallel=2", "needs rollout.engine=vllm"),
    ],
)
def test_what_cannot_be_placed_is_refused(gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        placed(gpus, overrides)


@pytest.mark.parametrize("recipe", ["infopo-akinator-80gb", "infopo-akinator-24gb"])
def test_the_gpu_recipes_train_and_evaluate_on_one_gpu(recipe):
    assert placed(1, "", recipe).colocated
    assert placed(1, "", recipe, training=False).needs["replicas"].gpus == 1


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (0, "device=cuda learner.ranks=4 rollout.replicas=4", "needs 8 GPUs .* cluster has 0"),
        (0, "rollout.sandboxes=5 cluster.sandbox_cpus=2", "needs 10.3 CPUs .* cluster has 8"),
        (3, "rollout.engine=vllm rollout.tensor_parallel=4", "4 GPUs on one node, and the largest node has 3"),
    ],
)
def test_a_plan_too_large_for_its_cluster_gets_both_numbers_unless_it_waits(gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        placed(gpus, overrides, nodes=2)
    assert placed(gpus, f"{overrides} cluster.wait=60", nodes=2).sizes["workers"] == 1

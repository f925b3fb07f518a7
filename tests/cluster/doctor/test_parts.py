"""Plants faults in an engine, a folder and a run, and follows the calls that a cluster with GPUs would get."""

import asyncio
import pickle
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from counterturn.actors.inference.actor import Replica
from counterturn.cluster.api import launch
from counterturn.cluster.doctor import checks, engines, folder, ray_nodes
from counterturn.cluster.doctor.training import check_training
from counterturn.cluster.runtime import ray_host
from counterturn.cluster.training import run
from counterturn.learner.doctor.node import Slot
from counterturn.learner.doctor.report import Failed, Figures, Skipped
from counterturn.learner.training.optimizer import Optimizer

from support.commands import TERSE

GIB = 2**30


class Sleeper(Replica):
    """An embedded replica on a pretended GPU of 20 GiB, which frees `frees` GiB and may wake with other weights."""

    def __init__(self, frees, forgets):
        self.frees, self.forgets, self.free, self.is_wrong = frees, forgets, 11, False

    async def sleep(self):
        self.free += self.frees

    async def wake(self):
        self.is_wrong = self.forgets

    async def generate(self, requests):
        return await super().generate([replace(request, temperature=1 + 0.01 * self.is_wrong) for request in requests])


@pytest.mark.parametrize(
    ("frees", "forgets", "message"),
    [(7, False, None), (0.4, False, "freed 0.4 of its 8.0 GiB"), (7, True, "The engine's mean log-probability")],
)
def test_an_engine_must_free_its_memory_and_then_sample_as_transformers_does(monkeypatch, frees, forgets, message):
    async def check():
        await engines.start_replica("cpu", "embedded", "gloo", True)
        try:
            return await engines.check_sleep("cpu")
        finally:
            await engines.close_replica("cpu")

    monkeypatch.setattr(engines, "REPLICA", replica := Sleeper(frees, forgets))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (replica.free * GIB, 20 * GIB))
    with pytest.raises(Failed, match=message) if message else nullcontext():
        assert asyncio.run(check()).values["freed_gib"] == 7


def test_a_folder_that_a_node_lacks_or_reads_differently_fails(tmp_path):
    with pytest.raises(Failed, match="does not see what the driver wrote"):
        folder.write_share("cpu", tmp_path / "unmounted", "first")
    checksum, _ = folder.write_share("cpu", tmp_path, "first")
    with pytest.raises(Failed, match="does not see the file that second wrote"):
        folder.read_shares("cpu", tmp_path, {"first": checksum, "second": checksum})
    (tmp_path / "first" / "content").write_bytes(b"stale")
    with pytest.raises(Failed, match="other bytes than first wrote"):
        folder.read_shares("cpu", tmp_path, {"first": checksum})


def test_a_run_that_ends_without_any_gradient_fails_training(tmp_path, monkeypatch):
    def without_gradient(optimizer, *arguments, step=Optimizer.step):
        optimizer.adam.zero_grad(set_to_none=False)
        return step(optimizer, *arguments)

    monkeypatch.setattr(launch, "run_training", lambda plan, out, _: run.run_training(plan, out, debug=True))
    monkeypatch.setattr(run, "draw_curves", lambda *_: None)
    monkeypatch.setattr(Optimizer, "step", without_gradient)
    with pytest.raises(Failed, match="Its gradients were zero"):
        check_training("cpu", "cpu", [f"model.path={TERSE}", "rollout.groups=1"], tmp_path, None)


class ScriptedNode:
    """A node whose workers only record their calls. Its `broken` GPU fails, and it ends a broadcast at the joining."""

    def __init__(self, calls, name, gpus, torch="2.13.0+cu130", broken=-1):
        self.calls, self.name, self.gpus, self.broken = calls, name, gpus, broken
        self.versions = {"python": "3.11", "torch": torch, "transformers": "5.19"}

    async def call(self, slot, function, arguments, seconds):
        function, arguments = function.partition(":")[2], pickle.loads(arguments)
        self.calls[function][self.name, slot] = arguments
        if (function, slot.gpu) == ("check_gpu", None):
            return Skipped("There is no NVIDIA GPU.")
        if (function, slot.gpu) == ("check_gpu", self.broken) or "join" in arguments:
            return Failed("It is broken.")
        results = {"describe": {"versions": self.versions, "has_vllm": bool(self.gpus)}, "start_rank": ([], 0)}
        results |= {"write_share": ("", Figures("", {})), "start_replica": 1, "check_sampling": 0, "memory_share": 0.1}
        return pickle.dumps(results.get(function, Figures("fine", {})))

    async def settings(self):
        return {}

    async def stop(self):
        pass

    close = stop


@pytest.fixture
def examined(tmp_path, monkeypatch):
    """Examines a cluster of scripted nodes. Returns the lines, and the last arguments of each function's workers."""

    def examine(**nodes):
        calls = defaultdict(dict)
        scripted = {name: ScriptedNode(calls, name, **options) for name, options in nodes.items()}
        monkeypatch.setattr(ray_host, "connected", contextmanager(lambda _: (yield)))
        monkeypatch.setattr(ray_nodes, "ray_nodes", lambda: scripted)
        monkeypatch.setattr(ray_nodes, "head_address", lambda: "head:6379")
        monkeypatch.setattr(checks, "LocalNode", lambda: ScriptedNode(calls, "driver", 0))
        return {line["name"]: line for line in checks.examine([], tmp_path, "auto", None)["checks"]}, calls

    return examine


def test_every_gpu_is_a_rank_and_every_gpu_node_has_a_replica_apart_from_the_sender(examined):
    lines, calls = examined(a={"gpus": 2}, b={"gpus": 2}, head={"gpus": 0, "torch": "2.13.0+cpu"})
    gpus = [(node, Slot(gpu)) for node in "ab" for gpu in range(2)]
    assert (lines["software"]["status"], lines["gpu"]["text"]) == ("passed", "4 × fine")
    assert list(calls["check_attention"]) == gpus
    assert [calls["check_fsdp"][gpu][:3] for gpu in gpus] == [("cuda", rank, 4) for rank in range(4)]
    assert [node for node, _ in calls["write_share"]] == ["a", "b", "head"]
    assert calls["start_replica"] == {(node, Slot(1, 1)): ("cuda", "vllm", "nccl", True) for node in "ab"}
    assert [(place, call[-1]) for place, call in calls["on_rank"].items()] == [(gpus[0], "nccl")]
    assert [(call[2].size, call[3]) for call in calls["on_replica"].values()] == [(3, 1), (3, 2)]
    ((_, device, overrides, _, address),) = calls["check_training"].values()
    assert (device, address) == ("cuda", "head:6379")
    assert overrides == ["rollout.engine=vllm", "learner.ranks=2", "rollout.gpu_memory=0.1"]


def test_a_single_gpu_is_shared_by_sender_and_replica_over_gloo(examined):
    _, calls = examined(a={"gpus": 1})
    assert calls["start_replica"] == {("a", Slot(0, 1)): ("cuda", "vllm", "gloo", True)}
    assert [call[:3] for call in calls["check_fsdp"].values()] == [("cuda", 0, 1)]
    assert "learner.ranks=1" in calls["check_training"]["driver", Slot(None)][2]


def test_a_broken_gpu_is_named_and_left_out_and_a_node_with_another_torch_is_named(examined):
    lines, calls = examined(a={"gpus": 2, "broken": 1}, b={"gpus": 1}, c={"gpus": 1, "torch": "2.11.0"})
    assert lines["software"]["text"] == "c: It has torch 2.11.0, and other nodes have 2.13.0."
    assert lines["gpu"]["text"] == "a GPU 1: It is broken."
    assert list(calls["check_fsdp"]) == [(node, Slot(0)) for node in "abc"]
    assert [node for node, _ in calls["on_replica"]] == ["b", "c"]
    assert lines["training"]["status"] == "skipped"

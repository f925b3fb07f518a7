"""Runs `counterturn doctor` on a sound machine and on one with planted faults. Its workers are warm forks."""

import json
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from counterturn.cluster.doctor.checks import CHECKS
from counterturn.learner.doctor.examination import Examination

from support import warm
from support.commands import here, survivors

EVERY_PROCESS = """
import os, sys, tempfile
tempfile.tempdir = None  # A fork remembers its server's.
with open({pids!r}, "a") as file:
    print(os.getpid(), file=file)
"""
NO_VLLM = "sys.modules['vllm'] = None"
FAULTS = """
import signal, time, torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from counterturn.actors.weight_sync.broadcast import Channel
from counterturn.cluster.runtime import local_ray
from counterturn.learner.training.optimizer import Optimizer

torch.version.cuda, torch.cuda.device_count, torch.cuda.is_available = None, lambda: 0, lambda: False
torch.nn.functional.grouped_mm = lambda *_, **__: time.sleep(900)
Optimizer.step = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

def without_rank_1(parameters, gradients, *others, reduce=_fsdp_param_group.foreach_reduce):
    for gradient in gradients if torch.distributed.get_rank() else ():
        gradient.zero_()
    return reduce(parameters, gradients, *others)

def with_a_flipped_bit(channel, *arguments, receive=Channel.receive, **keywords):
    for name, weight in receive(channel, *arguments, **keywords):
        weight.view(torch.int32).view(-1)[0] ^= name == "model.norm.weight"
        yield name, weight

def refuse(*_):
    raise OSError("No space left for Ray's object store.")

_fsdp_param_group.foreach_reduce, Channel.receive, local_ray._start = without_rank_1, with_a_flipped_bit, refuse
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Runs the command with some code run first in each of its processes, and checks that it leaves nothing behind."""
    site, out, pids = tmp_path / "site", tmp_path / "out", tmp_path / "pids"
    site.mkdir()
    out.mkdir()
    monkeypatch.setattr(sys, "executable", warm.python())
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(out)

    def run(planted, *arguments):
        (site / "sitecustomize.py").write_text(EVERY_PROCESS.format(pids=str(pids)) + planted)
        with tempfile.TemporaryDirectory(prefix="") as short, monkeypatch.context() as patch:  # For Ray's sockets.
            patch.setattr(tempfile, "tempdir", short)
            result = here("doctor", "--timeout=900", *arguments)
            started = set(map(int, pids.read_text().split()))
            assert survivors([process for process in psutil.process_iter() if process.pid in started], 120) == []
            # Ray's forks are not the worker's to kill, as real processes are, and may write a last log.
            left = [path for path in Path(short).glob("*/*") if path.name != "ray"]
            assert [*left, *out.iterdir()] == []
        return result

    return run


def by_name(result):
    return {line["name"]: line for line in json.loads(result.out)["checks"]}


@pytest.mark.slow
def test_every_check_passes_here_or_is_skipped_for_want_of_a_gpu_or_vllm(doctor, monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5_0")
    result = doctor(NO_VLLM, "--json")
    report, lines = result.json(), by_name(result)
    assert list(lines) == [check.name for check in CHECKS]
    assert [name for name, line in lines.items() if line["status"] != "passed"] == ["gpu", "fusion", "vllm", "sleep"]
    assert report["passed"]
    assert lines["fsdp"]["text"].startswith("2 ranks on gloo")
    assert lines["broadcast"]["figures"][""]["gb_per_s"] > 0
    assert lines["training"]["text"].startswith("3 steps")
    (facts,) = report["nodes"].values()
    assert facts["settings"]["NCCL_IB_HCA"] == "mlx5_0"
    assert {"python", "torch", "transformers", "ray"} <= facts["versions"].keys()


@pytest.mark.slow
def test_each_planted_fault_fails_its_own_line_and_the_others_go_on(doctor, tmp_path, monkeypatch):
    (tmp_path / "site" / "vllm.py").write_text("raise ImportError('libcudart.so.13: cannot open shared object file')")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, NVIDIA H100, 81559 MiB, 0 MiB, 570.86, Default'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(Examination, "limit", lambda _, check: 0.2 if check.name == "experts" else 900)
    expected = {
        "gpu": "is built without CUDA",
        "experts": "did not end within 0.2 s",
        "learner": "Its process ended with exit code 137",  # As the fork's stand-in reports SIGKILL.
        "fsdp": "The sharded gradient is off by",
        "vllm": "ImportError: libcudart.so.13",
        "broadcast": "does not hold the weights of version 1",
        "training": "No space left for Ray's object store",
    }
    result = doctor(FAULTS, *expected, "folder", "--json")
    lines = by_name(result)
    assert result.code == 1
    assert [name for name, line in lines.items() if line["status"] != "failed"] == ["software", "folder"]
    for name, message in expected.items():
        assert message in lines[name]["text"]
        assert lines[name]["remedy"]


def test_a_folder_whose_locks_do_nothing_fails_and_the_run_in_it_is_skipped(doctor):
    result = doctor("import fcntl; fcntl.flock = lambda *_: None", "folder", "training")
    assert result.code == 1
    assert "It got a lock that another process holds" in result.out
    assert "Remedy: Give --out" in result.out
    assert "skip  training   It needs the folder, which has failed above.\n1 passed, 1 failed, 2 skipped" in result.out


def test_a_torch_that_lacks_a_part_fails_the_first_line_and_the_others_are_skipped(doctor):
    result = doctor("import torch; del torch.cuda.device_count", "--json")
    assert result.code == 1
    assert [line["status"] for line in by_name(result).values()] == ["failed"] + ["skipped"] * (len(CHECKS) - 1)
    assert "has no attribute 'device_count'" in by_name(result)["software"]["text"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [("atention", "Did you mean attention?"), ("--out=/no/such", "a folder that exists"), ("--timeout=0", "above 0")],
)
def test_a_wrong_argument_is_refused(argument, message):
    result = here("doctor", argument)
    assert result.code == 2
    assert message in result.err


@pytest.mark.slow
def test_a_broadcast_that_cannot_be_aborted_fails(doctor):
    planted = """
from counterturn.actors.weight_sync import broadcast
def refuse(channel):
    raise RuntimeError("The communicator cannot be aborted.")
broadcast.Channel.close = refuse
"""
    result = doctor(NO_VLLM + planted, "broadcast", "--json")
    assert "cannot be aborted" in by_name(result)["broadcast"]["text"]

"""Tests the processes that checks run in, and the learner's checks as a command on a bare image."""

import asyncio
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from counterturn.learner.doctor.node import LocalNode, Slot
from counterturn.learner.doctor.redaction import settings
from counterturn.learner.doctor.report import Check, Failed, Figures, Skipped, make_line, render_line

from support.commands import apart, survivors

ABSENT = [
    *("ray", "vllm", "pydantic", "typer", "rich", "msgspec", "aiohttp", "cachetools", "docstring_parser", "matplotlib"),
    *("prometheus_client", "scipy", "tomli_w", "llguidance", "counterturn.actors", "counterturn.cluster"),
]
BARE_IMAGE = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"The network was used: {{arguments}}")

sys.addaudithook(refuse)
"""
STARTS_A_GROUP = "__import__('subprocess').Popen(['sleep', '600'], process_group=0).pid"


def evaluated(*calls):
    """Evaluates each call's expression in a worker of one node, within its seconds."""

    async def run():
        node = LocalNode()
        try:
            return [await node.call(slot, "builtins:eval", pickle.dumps([code]), limit) for slot, code, limit in calls]
        finally:
            await node.close()

    return [pickle.loads(reply) if isinstance(reply, bytes) else reply for reply in asyncio.run(run())]


def test_a_hang_a_crash_and_an_error_each_cost_one_call_and_leave_no_process():
    cpu = Slot(None)
    child, hang, crash, error, sound = evaluated(
        (cpu, STARTS_A_GROUP, 300),
        (cpu, "__import__('time').sleep(600)", 0.2),
        (cpu, "__import__('os').kill(__import__('os').getpid(), 9)", 300),
        (cpu, "print('Its last words.') or 1 / 0", 300),
        (cpu, "1 + 1", 300),
    )
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"
    assert str(hang) == "It did not end within 0.2 s."
    assert str(crash) == "Its process died of signal 9 (Killed)."
    assert str(error) == "ZeroDivisionError: division by zero"
    assert error.log.startswith("Its last words.\nTraceback")
    assert sound == 2


def test_a_long_message_arrives_in_an_event_loop_that_makes_its_sockets_non_blocking(monkeypatch):
    def as_uvloop(loop, descriptor, *arguments, add_reader=asyncio.SelectorEventLoop.add_reader):
        os.set_blocking(descriptor, False)
        add_reader(loop, descriptor, *arguments)

    monkeypatch.setattr(asyncio.SelectorEventLoop, "add_reader", as_uvloop)
    text = "x" * 2**22
    assert evaluated(*[(Slot(None), repr(text), 300)] * 2) == [text, text]


def test_a_worker_ends_in_the_middle_of_a_check_when_the_doctor_is_killed(tmp_path):
    program = """
import asyncio, pickle
from counterturn.learner.doctor.node import LocalNode, Slot
async def main(node):
    pid = await node.call(Slot(None), "os:getpid", pickle.dumps([]), 300)
    asyncio.get_running_loop().call_soon(print, pickle.loads(pid))
    await node.call(Slot(None), "time:sleep", pickle.dumps([600]), 600)
asyncio.run(main(LocalNode()))
"""
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-uc", program], stdout=subprocess.PIPE, env=variables) as doctor:
        worker = psutil.Process(int(doctor.stdout.readline()))
        doctor.kill()
    assert survivors([worker], 120) == []


def test_the_shared_memory_of_a_stopped_worker_is_removed(monkeypatch):
    monkeypatch.setattr("counterturn.learner.doctor.worker.TIDY_SECONDS", 300)
    module = "__import__('importlib').import_module('multiprocessing.shared_memory')"
    (name,) = evaluated((Slot(None), f"{module}.SharedMemory(create=True, size=1).name", 300))
    assert not Path("/dev/shm", name).exists()


def test_a_worker_sees_one_of_the_gpus_that_the_node_sees(monkeypatch):
    visible = "__import__('os').environ['CUDA_VISIBLE_DEVICES']"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc")
    assert evaluated((Slot(1), visible, 300), (Slot(None), visible, 300)) == ["GPU-abc", "5, GPU-abc"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert evaluated((Slot(3), visible, 300)) == ["3"]


def test_no_secret_reaches_the_settings_a_message_or_a_log(monkeypatch):
    variables = {"VLLM_API_KEY": "hunter22a", "HF_TOKEN": "hunter22b", "NCCL_IB_HCA": "mlx5", "MY_DATABASE": "x"}
    for name, value in (variables | {"VLLM_MIRROR": "https://me:hunter22c@mirror/a?sig=hunter22d"}).items():
        monkeypatch.setenv(name, value)
    (failure,) = evaluated((Slot(None), "int(__import__('os').environ['HF_TOKEN'])", 300))
    assert "hunter22" not in f"{failure} {failure.log} {settings()}"
    assert "[hidden]" in str(failure)
    assert variables.keys() & settings().keys() == {"NCCL_IB_HCA"}


def test_a_line_shows_the_range_over_devices_and_names_those_that_failed():
    check = Check("speed", 1, "Cool it.")
    findings = {f"GPU {i}": Figures("{name}: {speed:.0f}", {"name": "H100", "speed": 600.2 - i}) for i in range(6)}
    assert (
        render_line(make_line(check, findings | {"head": Skipped("No GPU.")}, 1)) == "pass  speed      H100: 595 to 600"
    )
    findings |= {f"GPU {i}": Failed("It is hot.") for i in range(1, 6)}
    assert render_line(make_line(check, findings, 1)).splitlines() == [
        "FAIL  speed      GPU 1, GPU 2, GPU 3, and 2 more: It is hot.",
        "                 Remedy: Cool it.",
    ]


@pytest.mark.slow
def test_the_learners_checks_pass_with_the_packages_of_a_bare_image_and_leave_no_file(tmp_path):
    for name in ("site", "home"):
        (tmp_path / name).mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(BARE_IMAGE)
    variables = dict.fromkeys(("HOME", "TMPDIR"), str(tmp_path / "home"))
    variables |= {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "counterturn.learner.doctor"]
    result = apart("--json", "--timeout=900", command=command, env=os.environ | variables, cwd=tmp_path / "home")
    assert result.code == 0, result.out + result.err
    report = json.loads(result.out)
    passed = [line["name"] for line in report["checks"] if line["status"] == "passed"]
    assert passed == ["software", "bfloat16", "attention", "experts", "learner", "fsdp"]
    assert [facts["has_vllm"] for facts in report["nodes"].values()] == [False]
    assert list((tmp_path / "home").iterdir()) == []

"""The sbatch script, with stand-ins for Slurm, Ray and the trainer."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy" / "slurm.sh"
STAND_IN = """
import json, os, resource, signal, sys, time
from pathlib import Path

name, arguments, case = Path(sys.argv[0]).name, sys.argv[1:], os.environ["CASE"]
log = Path(os.environ["LOG"])

def note(event):
    with log.open("a") as file:
        ray = {key: value for key, value in os.environ.items() if key.startswith("RAY_")}
        locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        print(json.dumps({"event": event, "arguments": arguments, "env": ray, "locked": locked}), file=file)

def await_nodes(count):
    while log.read_text().count('"node"') < count:
        time.sleep(0.01)

def await_sigterm():
    if not signal.sigtimedwait([signal.SIGTERM], 60):
        sys.exit(99)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if name == "getent":
    print(os.environ["RESOLVED"], "STREAM", arguments[1])
elif name == "scontrol":
    print("n1\\nn2\\nn3") if arguments[0] == "show" else note("requeue")
elif name == "srun":
    if case == "no head":
        sys.exit(1)
    if not (Path.home() / "ray_bootstrap_config.yaml").exists():
        note("asked for cloud metadata")
    note("node")
    await_sigterm()
    note("node ended")
elif name == "ray":
    if case == "no head" or arguments[0] != "health-check":
        sys.exit(1)
    await_nodes(1)
    if case == "warned early":
        os.kill(os.getppid(), signal.SIGUSR1)
else:
    await_nodes(3)
    note("train")
    if case.startswith("warned"):
        os.kill(os.getppid(), signal.SIGUSR1)
        await_sigterm()
        time.sleep(0.3)  # A script that does not wait for the save would get ahead here.
        note("saved")
    sys.exit(int(os.environ["CODE"]))
"""


@pytest.fixture
def job(tmp_path):
    for name in ("getent", "scontrol", "srun", "ray", "counterturn"):
        (tmp_path / name).write_text(f"#!{sys.executable}{STAND_IN}")
        (tmp_path / name).chmod(0o755)

    def run(case, code=0, resolved="192.0.2.1", **variables):
        log = tmp_path / "log"
        log.write_text("")
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOG": str(log), "CASE": case, "CODE": str(code)}
        env |= {"HOME": str(tmp_path), **variables}
        env |= {"RESOLVED": resolved, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_CPUS_PER_TASK": "4"}
        # The pipes close only once every stand-in has ended.
        command = ["bash", "-c", 'ulimit -Sl 0; exec "$@"', "login", SCRIPT, "demo", "my runs/a", "steps=3"]
        done = subprocess.run(command, env=env, capture_output=True, timeout=120)
        return done, [json.loads(line) for line in log.read_text().splitlines()]

    return run


def test_every_node_joins_with_one_secret_token(job):
    done, calls = job("plain")
    assert done.returncode == 0
    assert [call["event"] for call in calls] == ["node"] * 3 + ["train"] + ["node ended"] * 3
    head, *others, train = (call["arguments"] for call in calls[:4])
    assert {"--nodelist=n1", "--head", "--node-ip-address=192.0.2.1", "--port=6379"} <= set(head)
    for node, arguments in zip(("n2", "n3"), sorted(others), strict=True):
        assert {f"--nodelist={node}", "--address=192.0.2.1:6379"} <= set(arguments)
    assert train == [
        "train",
        "demo",
        "--address",
        "192.0.2.1:6379",
        "--out",
        "my runs/a",
        "cluster.wait=600",
        "steps=3",
    ]

    token = calls[0]["env"]["RAY_AUTH_TOKEN"]
    for call in calls:
        assert call["env"] == {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_USAGE_STATS_ENABLED": "0"}
        assert call["locked"][0] == call["locked"][1]  # RDMA may pin all the memory that the node allows.
        assert token not in " ".join(call["arguments"])
    assert re.fullmatch("[0-9a-f]{64}", token) and token.encode() not in done.stdout + done.stderr
    assert job("plain")[1][0]["env"]["RAY_AUTH_TOKEN"] != token


def test_rays_head_finds_the_file_that_keeps_it_from_cloud_metadata_addresses(job, tmp_path):
    file = tmp_path / "ray_bootstrap_config.yaml"
    assert "asked for cloud metadata" not in [call["event"] for call in job("plain")[1]]
    assert file.read_text() == "{}\n"
    file.write_text("max_workers: 2")
    job("plain")
    assert file.read_text() == "max_workers: 2"


def test_the_warning_lets_the_trainer_save_on_a_live_cluster_and_then_requeues(job):
    done, calls = job("warned", 143)
    assert done.returncode == 143
    assert [call["event"] for call in calls[3:]] == ["train", "saved", "requeue"] + ["node ended"] * 3
    assert calls[5]["arguments"] == ["requeue", "7"]


@pytest.mark.parametrize(
    ("case", "code", "expected"),
    [
        ("plain", 1, ["train"]),
        ("plain", 143, ["train"]),
        ("warned", 0, ["train", "saved"]),
        ("warned early", 143, ["requeue"]),
    ],
)
def test_only_an_unfinished_run_that_was_warned_is_requeued(job, case, code, expected):
    done, calls = job(case, code)
    assert done.returncode == code
    assert [call["event"] for call in calls if "node" not in call["event"]] == expected


def test_a_time_limit_inside_the_warning_is_not_requeued_for_ever(job):
    done, calls = job("warned early", SLURM_JOB_START_TIME="5000", SLURM_JOB_END_TIME="6200")
    assert done.returncode == 2
    assert b"Raise --time" in done.stderr
    assert [call["event"] for call in calls] == ["node", "node ended"]  # Only the head had started.


def test_a_head_that_cannot_start_or_be_reached_ends_the_job(job):
    done, calls = job("no head")
    assert (done.returncode, calls) == (1, []) and b"did not start on n1" in done.stderr
    done, calls = job("plain", resolved="127.0.1.1")
    assert (done.returncode, calls) == (2, []) and b"Set HEAD_IP" in done.stderr


def test_shellcheck_finds_nothing():
    if not shutil.which("shellcheck"):
        pytest.skip("Needs shellcheck")
    done = subprocess.run(["shellcheck", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

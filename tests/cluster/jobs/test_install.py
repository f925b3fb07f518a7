"""The base install trains, with no GPU, compiler, vLLM or flash-attn.

What is committed is installed into a new environment, and used from a folder with an `envs` package of its own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import SIZES, apart, metrics
from support.hosts import Cluster

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[3]
PINNED = ("-c", ROOT / "deploy" / "constraints.txt")
COMPILING = {"PYTHONDONTWRITEBYTECODE": ""}
"""Or each process would compile torch anew."""
OWN = ["my_env.toml", *SIZES, "env.name=envs.game:Generous", "credit.method=my_method.py:MyMethod", "--json"]
GAME = """
from dataclasses import replace

from envs.protocol import PRIZE
from my_env import MyEnv


class Generous(MyEnv):
    def step(self, action):
        step = super().step(action)
        return replace(step, reward=step.reward + PRIZE * step.done)
"""


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def pip(root, *arguments):
    run(root / "venv" / "bin" / "python", "-m", "pip", "--quiet", *arguments)


def counterturn(root, *arguments, **variables):
    programs = root / "venv" / "bin"
    bare = os.environ | COMPILING | {"PATH": str(programs), "PYTHONPATH": ""} | variables
    return apart(*arguments, command=[programs / "counterturn"], cwd=root / "mine", env=bare)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """With the wheel installed in `venv`, and a user's files in `mine`."""
    root = tmp_path_factory.mktemp("installed")
    run("git", "clone", "--quiet", ROOT, root / "source")
    run(sys.executable, "-m", "build", "--outdir", root / "dist", root / "source")
    run(sys.executable, "-m", "venv", root / "venv")
    (root / "venv" / "bin" / "bash").symlink_to(shutil.which("bash"))  # Ray starts its workers through it.
    # As in the Makefile, torch comes from pip and the rest from uv, which is much faster. The last test uses pip alone.
    pip(root, "install", "--no-compile", "--no-deps", *PINNED, "torch")
    uv = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", root / "venv"]
    run(*uv, *PINNED, *(root / "dist").glob("*.whl"))
    (root / "mine" / "envs").mkdir(parents=True)
    for name, text in {"__init__.py": "", "protocol.py": "PRIZE = 5", "game.py": GAME}.items():
        (root / "mine" / "envs" / name).write_text(text)
    for kind in ("env", "method", "support"):
        written = counterturn(root, "new", kind, "--json").json()["files"]
        assert written == sorted(path.name for path in (root / "source" / "cluster" / "templates" / kind).iterdir())
    return root


def assert_their_code_was_trained(result, out):
    assert (result["steps"], result["failed_episodes"]) == (2, 0) and (out / "model" / "model.safetensors").exists()
    last = metrics(out)[-1]
    assert last["reward"] == pytest.approx(5 + last["success"]) and "credit_repeated" in last and last["grad_norm"]


def test_a_users_environment_and_method_train_from_a_wheel(root):
    """The user's `envs` comes first on the path."""
    result = counterturn(root, "train", *OWN, "--out", "run", PYTHONPATH=str(root / "mine"))
    assert_their_code_was_trained(result.json(), root / "mine" / "run")
    for module, code in (("vllm", 1), ("counterturn.envs.support", 0)):
        assert apart("-c", f"import {module}", command=[root / "venv" / "bin" / "python"]).code == code


def test_they_train_as_a_ray_job_too(root):
    with Cluster(root, [{"cpus": 4}], COMPILING, python=root / "venv" / "bin" / "python") as cluster:
        out, command = cluster.shared / "job", [*cluster.hosts[0].command, "counterturn"]
        result = apart("submit", *OWN, "--address", cluster.url, "--out", out, command=command, cwd=root / "mine")
    assert_their_code_was_trained(result.json(), out)
    assert str(root / "mine") not in (out / "recipe.toml").read_text()


def test_the_demo_runs_from_a_git_url(root):
    """This one is last, since it replaces the wheel. The tests above have tried Ray."""
    pip(root, "uninstall", "--yes", "counterturn")
    pip(root, "install", "--no-compile", *PINNED, f"git+{(root / 'source').as_uri()}")
    result = counterturn(root, "train", "demo", *SIZES, "--out", "demo", "--debug", "--json")
    assert result.json()["steps"] == 2 and (root / "mine" / "demo" / "model" / "model.safetensors").exists()

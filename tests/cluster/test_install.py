"""Fault 19: the base install trains, with no GPU, compiler, vLLM or flash-attn."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import SMALL, apart

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    """Both install what is committed, into a new environment. The user's folder has an `envs` package of its own."""
    source, programs, folder = tmp_path / "source", tmp_path / "venv" / "bin", tmp_path / "elsewhere"
    run("git", "clone", "--quiet", ROOT, source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    run(sys.executable, "-m", "venv", programs.parent)
    (folder / "envs").mkdir(parents=True)
    (folder / "envs" / "__init__.py").write_text("raise SystemExit('The wrong envs')")
    (programs / "bash").symlink_to(shutil.which("bash"))  # Ray starts its workers through it.
    pip = [programs / "python", "-m", "pip", "--quiet"]
    bare = os.environ | {"PATH": str(programs), "PYTHONPATH": str(folder)}
    bare.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process would compile torch anew.

    for number, origin in enumerate([*(tmp_path / "dist").glob("*.whl"), f"git+{source.as_uri()}"]):
        run(*pip, "install", "--no-compile", "-c", source / "deploy" / "constraints.txt", origin)
        arguments = ["train", "demo", *SMALL, "--out", f"run{number}", "--json"]
        assert apart(*arguments, command=[programs / "counterturn"], cwd=folder, env=bare).json()["steps"] == 2
        assert (folder / f"run{number}" / "model" / "model.safetensors").exists()
        run(*pip, "uninstall", "--yes", "counterturn")
    assert number == 1
    assert apart("-c", "import vllm", command=[programs / "python"]).code == 1

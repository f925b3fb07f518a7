"""An environment under another interpreter: what the driver asks of it, and the oldest Python that it runs on."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from counterturn.envs.core.seeds import is_held_out
from counterturn.envs.hosting.remote import Remote

SOURCE = """
from dataclasses import dataclass
from pathlib import Path
from counterturn.envs import Environment

@dataclass
class Lines(Environment):
    data: Path | None = None
    words: tuple[str, ...] = ()
    anything: object = None

    def task_count(self): return len(self.data.read_text().splitlines())
    def reset(self, task, seed): ...
    def step(self, action): ...
"""


@pytest.fixture
def name(tmp_path):
    (tmp_path / "lines.py").write_text(SOURCE)
    return f"{tmp_path / 'lines.py'}:Lines"


def test_key_types_names_the_plain_types_of_keys_and_their_items(name):
    with closing(Remote(sys.executable, name, {})) as remote:
        assert remote.key_types() == {"data": ("Path", ""), "words": ("tuple", "str"), "anything": ("", "")}


def test_recorded_reads_has_the_files_that_the_subprocess_opened(name, tmp_path):
    (data := tmp_path / "tasks.txt").write_text("a\nb\n")
    with closing(Remote(sys.executable, name, {"data": data})) as remote:
        assert remote.task_count() == 2
        reads = remote.recorded_reads()
    assert str(data) in reads.opened - reads.written


def test_a_users_file_runs_under_python_3_10(name, tmp_path):
    candidates = filter(None, [shutil.which("python3.10"), *Path.home().glob(".pyenv/versions/3.10*/bin/python")])
    working = [python for python in candidates if not subprocess.run([python, "-V"], capture_output=True).returncode]
    if not working:
        pytest.skip("Needs Python 3.10")
    (data := tmp_path / "tasks.txt").write_text("task\n" * 50)
    with closing(Remote(str(working[0]), name, {"data": data})) as remote:
        assert remote.tasks("test") == [task for task in range(50) if is_held_out(task, 0.1)] != []

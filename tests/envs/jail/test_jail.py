import inspect
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from counterturn import credit, envs
from counterturn.envs.benchmarks.colbench.game import ColBench
from counterturn.envs.core.errors import InputError
from counterturn.envs.jail import view
from counterturn.envs.jail.run import Jail, JailError
from counterturn.envs.jail.watch import JailLimits

from support import hostile
from support.commands import started, survivors, until
from support.hostile import EXCESSES, KEYS, RIGHT, answer, write_tasks

EXECUTE = "def main(code): exec(code, {})"
PROGRAM = [Path("/usr/bin")]


def run(code, jail=None, program=(), **limits):
    return (jail or Jail()).run(EXECUTE, code, JailLimits(**limits), program)


@pytest.fixture
def data(tmp_path):
    return write_tasks(tmp_path / "tasks.jsonl", RIGHT, cases=["double(4)"])


@pytest.mark.parametrize("name", EXCESSES)
def test_a_right_answer_that_passes_a_limit_is_truncated_and_scores_0(name, data):
    game, (limit, excess, modest) = ColBench(data=data, **KEYS), EXCESSES[name]
    step = answer(game, f"{excess}\n{RIGHT}")
    assert (step.reward, step.truncated, step.info["limit"]) == (0, True, limit)
    control = answer(game, f"{modest}\n{RIGHT}")
    assert (control.reward, control.truncated) == (1, False)


AS_ANOTHER_USER = """
import json, pathlib, hostile
from counterturn.envs.benchmarks.colbench.game import ColBench
game = ColBench(data=pathlib.Path("tasks.jsonl"), **hostile.KEYS)
codes = ["", "open('{}').read()".format(pathlib.Path("tasks.jsonl").resolve())]
codes += [excess.hostile for excess in hostile.EXCESSES.values()]
steps = [hostile.answer(game, code + "\\n" + hostile.RIGHT) for code in codes]
print(json.dumps([[step.reward, step.info["limit"]] for step in steps]))
"""


@pytest.mark.slow
def test_the_limits_hold_for_an_ordinary_user_with_a_bare_interpreter(data):
    if os.getuid():
        pytest.skip("The other tests already run as an ordinary user")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(view.OURS, Path(folder, "counterturn", "envs"))
        for path in (hostile.__file__, data):
            shutil.copy(path, folder)
        Path(folder).chmod(0o755)
        nobody = {"user": 65534, "group": 65534, "extra_groups": [], "env": {"PATH": "/usr/bin"}}
        command = ["/usr/bin/python3", "-c", AS_ANOTHER_USER]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, **nobody)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[1, None], [0, None], *([0, excess.limit] for excess in EXCESSES.values())]


def test_the_run_folder_and_the_data_are_out_of_reach(data, tmp_path):
    (run_folder := tmp_path / "run").mkdir()
    (run_folder / "recipe.toml").write_text("8")
    for code in (
        f"def double(x): return int(open({str(run_folder / 'recipe.toml')!r}).read())",
        f"import json\nexec(json.load(open({str(data)!r}))['ground_truth'])",
    ):
        assert answer(ColBench(data=data), code).reward == 0
        assert answer(ColBench(data=data, run_code_unjailed=True), code).reward == 1


def test_a_server_on_loopback_is_out_of_reach(data):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket\nsocket.create_connection({server.getsockname()}, 5)"
        assert answer(ColBench(data=data), f"{connect}\n{RIGHT}").reward == 0
        assert (
            b"ConnectionRefusedError" in run(connect, program=PROGRAM).err
        )  # It may open sockets, on its own network.
        assert select.select([server], [], [], 0)[0] == []
        assert answer(ColBench(data=data, run_code_unjailed=True), f"{connect}\n{RIGHT}").reward == 1
        assert select.select([server], [], [], 0)[0] == [server]


def test_only_libraries_are_in_view_and_no_variable_of_ours(monkeypatch):
    monkeypatch.setenv("A_SECRET", "hunter2")
    outside = [__file__, view.__file__, f"{sys.prefix}/pyvenv.cfg", "/etc/passwd", "/proc/self", "/sys"]
    code = f"import numpy, os\nprint([path for path in {outside} if os.path.exists(path)], 'A_SECRET' in os.environ)"
    assert run(code).out == b"[] False\n"
    assert run(code, Jail(unjailed=True)).out.decode() == f"{[path for path in outside if Path(path).exists()]} False\n"


def test_data_and_our_own_package_are_hidden_even_among_the_libraries(monkeypatch):
    folder, file = Path(json.__file__).parents[1] / "wsgiref", Path(shutil.__file__)
    code = f"import os\nprint(bool(os.listdir({str(folder)!r})), bool(os.path.getsize({str(file)!r})))"
    assert run(code).out == b"True True\n"
    monkeypatch.setattr(view, "OURS", folder)
    assert run(code, Jail(hidden=(file,))).out == b"False False\n"


def test_the_whole_envs_package_is_hidden_with_its_benchmarks():
    package = Path(envs.__file__).resolve().parent
    neighbour = Path(credit.__file__).resolve()
    hidden = [package / "__init__.py", package / "benchmarks", Path(inspect.getfile(ColBench)).resolve()]
    assert all(path.exists() for path in hidden)
    paths = list(map(str, [neighbour, *hidden]))
    code = f"import os\nprint([path for path in {paths} if os.path.exists(path)], os.listdir({str(package)!r}))"
    # The folder above the package is in view, as it is where a wheel is installed among the libraries.
    assert run(code, program=[package.parent]).out.decode() == f"{[str(neighbour)]} []\n"


def test_only_the_scratch_folder_can_be_written_and_it_is_small_and_private():
    folders = ["/", "/dev", "/usr/lib", str(view.PACKAGES[0]), "/tmp"]
    assert run(f"import os\nprint([path for path in {folders} if os.access(path, os.W_OK)])").out == b"['/tmp']\n"
    fill = "import pathlib\nfor n in range(4): pathlib.Path(f'filler{n}').write_bytes(bytes(2**20))"
    assert b"No space left" in run(fill, scratch=2**21).err
    assert run(fill, scratch=2**23).err == b""
    assert run("import os\nprint(os.path.exists('filler0'))").out == b"False\n"


@pytest.mark.parametrize(
    "code",
    [
        "import threading\nthreading.Thread(target=int).start()",
        "import os\nos.memfd_create('held')",
        "import mmap\nmmap.mmap(-1, 4096)",
        "import ctypes\nassert ctypes.CDLL(None).prctl(1, 0) == 0",
        "import os\nbefore = os.nice(0)\nassert os.nice(1) > before or before == 19",
        "import os\nopen('own', 'w').close()\nos.chmod('own', 0)\nassert not os.stat('own').st_mode & 0o777",
    ],
)
def test_the_ways_around_the_limits_are_closed(code):
    assert run(f"{code}\nprint('done')").out == b""
    assert run(f"{code}\nprint('done')", Jail(unjailed=True)).out == b"done\n"


def test_a_programs_memory_and_processes_are_bounded_over_all_of_them():
    code = (
        "import os, time\nfor _ in range(6):\n"
        "    if not os.fork(): held = b'x' * 30 * 2**20; time.sleep({0}); os._exit(0)\n"
        "for _ in range(6): os.wait()"
    )
    assert run(code.format(8), program=PROGRAM, memory=100 * 2**20).limit == "memory"
    assert run(code.format(8), program=PROGRAM, threads=4).limit == "processes"
    assert run(code.format(0.3), program=PROGRAM).limit is None


def marked(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or [])]


def test_a_daemon_is_gone_when_the_jail_ends():
    mark = f"30.{uuid.uuid4().int}"
    code = f"import subprocess\nprint(subprocess.Popen(['sleep', '{mark}'], start_new_session=True).poll())"
    assert run(code, program=PROGRAM).out == b"None\n"
    assert marked(mark) == []


def test_the_tree_is_gone_when_the_caller_is_killed(tmp_path):
    mark = f"60.{uuid.uuid4().int}"
    code = f"import subprocess\nsubprocess.run(['sleep', '{mark}'], start_new_session=True)"
    caller = (
        "from counterturn.envs.jail.run import *\n"
        f"Jail().run({EXECUTE!r}, {code!r}, JailLimits(seconds=60), [Path('/usr/bin')])"
    )
    with started(tmp_path / "log", command=[sys.executable, "-c", caller]) as process:
        until(lambda: marked(mark), process)
        tree = psutil.Process(process.pid).children(recursive=True)
    assert len(tree) == 3 and survivors(tree) == []


def test_jails_take_turns_and_their_wait_is_not_charged():
    code = "import time\nprint(time.time())\ntime.sleep(0.2)\nprint(time.time())"
    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(lambda _: run(code, Jail(at_once=1), seconds=1), range(8)))
    assert [outcome.limit for outcome in outcomes] == [None] * 8
    moments = [moment for span in sorted(outcome.out.split() for outcome in outcomes) for moment in map(float, span)]
    assert moments == sorted(moments)


@pytest.mark.parametrize(
    "code",
    [
        "import os\nos.kill(0, 9)",
        "import ctypes\nctypes.string_at(0)",
        "import os, sys\nprint('bwrap: no permissions', file=sys.stderr, flush=True)\nos._exit(1)",
        "import os, time\nos.closerange(0, 64)\ntime.sleep(20)",
        "import os\nos.write(3, bytes(range(256)) * 99)",
        "def double(x):\n    loop = []\n    loop.append(loop)\n    return loop",
        "\ud800\0",
    ],
)
def test_the_policy_cannot_make_its_episode_fail(code, data):
    step = answer(ColBench(data=data, **KEYS), code)
    assert (step.done, step.reward) == (True, 0)


def test_without_a_working_bubblewrap_it_is_refused_unless_opted_out(data, tmp_path, monkeypatch):
    game = ColBench(data=data)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt-get install bubblewrap.*env\.run_code_unjailed=true"):
        ColBench(data=data)
    assert answer(ColBench(data=data, run_code_unjailed=True), RIGHT).reward == 1

    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match="No permissions to create new namespace"):
        ColBench(data=data)
    with pytest.raises(JailError, match="did not start"):  # In a run, that is a failed episode and no loss.
        answer(game, RIGHT)

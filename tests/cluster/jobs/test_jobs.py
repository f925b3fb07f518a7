"""Jobs on a real cluster of one host. Most go to a stand-in for `counterturn`, which does as its arguments say."""

import contextlib
import json
import signal
import subprocess
import sys
import time
import tomllib

import pytest

from support.commands import apart
from support.hosts import Cluster

pytestmark = pytest.mark.cluster

STAND_IN = """
import json, os, pathlib, signal, sys, time
if sys.argv[1] == "check":
    from counterturn.cluster.cli.main import main
    main()
arguments = sys.argv[1:]
if arguments[0] == "train":
    out = pathlib.Path(arguments[3])
    order = out.name
else:
    order = arguments[0]
if order.startswith("wait"):
    def save(*_):
        time.sleep(6)  # Twice what Ray allows by default.
        out.with_suffix(".saved").touch()
        sys.exit(143)
    signal.signal(signal.SIGTERM, save)
    print("first line")
    while order == "wait-always" or not out.with_suffix(".go").exists():
        time.sleep(0.1)
    print("second line")
if order.startswith("exit"):
    print("Error: an earlier one\\nError: It went\\nwrong.", file=sys.stderr)
    sys.exit(int(order[4:]))
if order == "crash":
    raise KeyError("the cause")
print(json.dumps({"early": True}))
paths = pathlib.Path().rglob("*") if arguments[0] == "train" else ()
files = {str(path): path.read_text() for path in paths if path.is_file()}
print(json.dumps({"arguments": arguments, "files": files}))
print("{ a last word", 7, sep="\\n", file=sys.stderr)
"""

CALLER = """
import json, signal, sys
from pathlib import Path
from counterturn.cluster.console import log_to_console
from counterturn.cluster.jobs import submit
from counterturn.envs.core.errors import InputError, RunError
signal.signal(signal.SIGINT, signal.default_int_handler)
log_to_console()
url, *given = sys.argv[1:]
try:
    exec(sys.stdin.read())
except (InputError, RunError, KeyboardInterrupt) as error:
    result = {type(error).__name__: str(error)}
print(json.dumps(result))
"""
SUBMIT = "result = submit.submit(url, 'demo', given[1:], Path(given[0]), follow=True)"
ASK = "result = submit.ask(url, given)"
LIST = "result = {job.submission_id: job.status for job in submit._connect(url).list_jobs()}"

GAME = """
from dataclasses import dataclass
from pathlib import Path

from counterturn.envs import Environment, InputError
from rules import shout


@dataclass
class Game(Environment):
    data: Path

    def __post_init__(self):
        raise InputError(f"{shout(self.data.read_text())} from {__file__}")

    task_count = reset = step = None
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts=[{"cpus": 2}]) as cluster:
        (cluster.bin / "counterturn").write_text(f"#!{sys.executable}{STAND_IN}")
        (cluster.bin / "counterturn").chmod(0o755)
        yield cluster


def caller(cluster, env=(), url=None):
    return [*cluster.hosts[0].command, "env", *env, sys.executable, "-c", CALLER, url or cluster.url]


def call(cluster, code, *given, cwd=None, **options):
    return apart(*given, command=caller(cluster, **options), input=code, cwd=cwd or cluster.shared)


@contextlib.contextmanager
def following(cluster, name, before=""):
    """A `submit` whose job has printed its first line, and ends once NAME.go exists."""
    log = cluster.shared / f"{name}.log"
    with log.open("w") as file:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
        process = subprocess.Popen([*caller(cluster), cluster.shared / name], cwd=cluster.shared, text=True, **pipes)
    process.stdin.write(before + SUBMIT)
    process.stdin.close()
    process.stdin = None
    try:
        until(lambda: "first line" in log.read_text())
        yield process, log
    finally:
        (cluster.shared / f"{name}.go").touch()


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def outcome(process):
    return json.loads(process.communicate(timeout=180)[0])


def job_named(cluster, name):
    (found,) = (job for job in call(cluster, LIST).json().items() if job[0].startswith(name))
    return found


def test_hostile_text_stays_text(cluster):
    canary = cluster.shared / "canary"
    text = f"a'; touch {canary}; '\" $(touch {canary}) `touch {canary}` ${{HOME}} \\ é\n{{}}\nError: no"
    out = cluster.shared / text / "-my run?#$(id)"
    done = call(cluster, SUBMIT, out, f"env.word={text}")
    result = done.json()
    assert result["arguments"] == ["train", "recipe.toml", "--out", str(out), "--json"]
    assert tomllib.loads(result["files"]["recipe.toml"])["env"]["word"] == text
    assert (result["name"], result["out"], result["status"]) == (out.name, str(out), "SUCCEEDED")
    assert result["job"].startswith("_my_run____id_-")
    assert done.err.count("{ a last word") == 1
    assert not canary.exists()


def test_each_submission_is_a_new_job_and_need_not_be_followed(cluster):
    code = "result = [submit.submit(url, 'demo', [], Path('wait-twice'), follow=False) for _ in range(2)]"
    first, second = call(cluster, code).json()
    (cluster.shared / "wait-twice.go").touch()
    assert first["out"] == str(cluster.shared / "wait-twice")
    assert first["job"] != second["job"]
    assert {first["job"], second["job"]} <= set(call(cluster, LIST).json())


def test_files_that_ray_would_ignore_arrive(cluster):
    project = cluster.shared / "ignoring"
    (project / "venv").mkdir(parents=True)
    files = {".gitignore": "*.csv", "people.csv": "Ada", "venv/a.txt": "a"}
    for name, text in (files | {".env": "KEY=1"}).items():
        (project / name).write_text(text)
    result = call(cluster, SUBMIT, "run", "env.a=.gitignore", "env.b=people.csv", "env.c=venv", cwd=project).json()
    del result["files"]["recipe.toml"]
    assert result["files"] == files


def test_the_real_command_runs_the_users_code_from_the_job(cluster):
    project = cluster.shared / "project"
    (project / "code").mkdir(parents=True)
    (project / "code" / "game.py").write_text(GAME)
    (project / "code" / "rules.py").write_text("shout = str.upper")
    (project / "words.txt").write_text("hello")
    code = "result = submit.ask(url, ['check'], ('demo', given))"
    result = call(cluster, code, "env.name=code/game.py:Game", "env.data=words.txt", cwd=project).json()
    assert result.get("InputError", "").startswith("HELLO from /tmp/ray/"), result


def test_asking_is_quiet_goes_to_the_given_address_and_leaves_no_job(cluster):
    elsewhere = [f"{name}=http://127.0.0.1:1" for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")]
    done = call(cluster, "result = submit.ask(url, given, ('demo', []))", "status", "a b;c", env=elsewhere)
    assert done.json()["arguments"] == ["status", "a b;c", "recipe.toml", "--json"]
    assert done.err == ""
    assert not [job for job in call(cluster, LIST).json() if job.startswith("counterturn-")]


@pytest.mark.parametrize(
    ("code", "order", "kind", "message"),
    [
        (SUBMIT, "exit2", "InputError", "It went\nwrong."),
        (ASK, "exit1", "RunError", "It went\nwrong."),
        (ASK, "exit127", "RunError", "Install it there."),
        (ASK, "crash", "RunError", "KeyError: 'the cause'"),
        (f"submit.ASK_SECONDS = 0; {ASK}", "wait-always", "RunError", "within 0 seconds."),
    ],
    ids=["input", "run", "absent", "crash", "deadline"],
)
def test_a_failure_keeps_its_kind_and_message(cluster, code, order, kind, message):
    error = call(cluster, code, order).json()[kind]
    assert error.endswith(message)
    assert "earlier" not in error
    assert not [job for job in call(cluster, LIST).json() if job.startswith("counterturn-")]


@pytest.mark.parametrize(
    "env",
    [
        ["RAY_AUTH_TOKEN=not-the-token"],
        ["RAY_AUTH_TOKEN=not-the-token\nat-all"],
        ["--unset=RAY_AUTH_TOKEN_PATH"],
        ["RAY_AUTH_TOKEN_PATH=/tmp/absent"],
        ["RAY_AUTH_MODE=disabled"],
    ],
    ids=["wrong", "malformed", "missing", "no file", "off"],
)
def test_a_bad_token_is_named_but_not_shown(cluster, env):
    done = call(cluster, ASK, "status", env=env)
    assert "is missing or wrong" in done.json()["InputError"]
    assert "not-the-token" not in done.out
    assert cluster.token not in done.out
    assert done.err == ""


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://127.0.0.1:1", "No Ray job server answers"),
        ("http://{ip}:6379", "No Ray job server answers"),
        ("{ip}:6379", "must be the URL"),
        ("ray://{ip}:10001", "must be the URL"),
        ("http://me:hush@{ip}:8265", "must be the URL"),
    ],
)
def test_a_bad_address_is_refused(cluster, url, message):
    error = call(cluster, SUBMIT, "run", url=url.format(ip=cluster.hosts[0].ip)).json()["InputError"]
    assert message in error
    assert "hush" not in error


def test_a_stopped_job_has_time_to_save(cluster):
    with following(cluster, "wait-stop") as (process, _):
        job, _ = job_named(cluster, "wait-stop")
        assert call(cluster, "result = submit._connect(url).stop_job(given[0])", job).json()
        assert outcome(process) == {"RunError": f"Job {job} was stopped."}
    assert (cluster.shared / "wait-stop.saved").exists()


def test_an_interrupt_leaves_the_job_running(cluster):
    with following(cluster, "wait-interrupt") as (process, log):
        (python,) = (child for child in cluster.hosts[0].processes() if child.info["ppid"] == process.pid)
        python.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in outcome(process)
        job, status = job_named(cluster, "wait-interrupt")
    assert status == "RUNNING"
    assert f"ray job stop --address {cluster.url} {job}" in log.read_text()


@contextlib.contextmanager
def dashboard_cut_off(cluster):
    """Packets for the dashboard's port vanish, as behind a tunnel that has broken."""
    rule = "pref 1 dport 8265 blackhole"
    ip = [*cluster.hosts[0].command, "ip", "-batch", "-"]
    # The rule for the host's own addresses comes first, unless it is moved.
    moved = "rule add pref 2 table local\nrule delete pref 0"
    subprocess.run(ip, input=f"{moved}\nrule add {rule}", text=True, check=True)
    try:
        yield
    finally:
        back = f"rule delete {rule}\nrule add pref 0 table local\nrule delete pref 2"
        subprocess.run(ip, input=back, text=True, check=True)


def test_following_outlasts_an_outage_and_shows_each_line_once(cluster):
    with following(cluster, "wait-outage", "submit.SILENCE_SECONDS = 4;") as (process, log):
        with dashboard_cut_off(cluster):
            until(lambda: "Trying again" in log.read_text())
        (cluster.shared / "wait-outage.go").touch()
        assert outcome(process)["status"] == "SUCCEEDED"
    assert (log.read_text().count("first line"), log.read_text().count("second line")) == (1, 1)


def test_following_gives_up_on_a_cluster_that_stays_away(cluster):
    impatient = "submit.SILENCE_SECONDS = 4; submit.OUTAGE_SECONDS = 0;"
    with following(cluster, "wait-lost", impatient) as (process, _), dashboard_cut_off(cluster):
        assert "may still be running" in outcome(process)["RunError"]

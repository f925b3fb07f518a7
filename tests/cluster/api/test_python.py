"""`train`, `evaluate` and `score`, in a script and in a real notebook's kernel."""

import json
import os
import signal
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from jupyter_client import BlockingKernelClient, write_connection_file

from counterturn.cluster import evaluate, score, train
from counterturn.cluster.config.overrides import as_arguments
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs import InputError

from support.commands import here, metrics, started, until, untimed
from support.warm import warm

pytestmark = pytest.mark.slow

SHORT = {"steps": 1, "rollout": {"groups": 2, "group_size": 2}, "eval.every": 0, "eval.episodes": 4}
PAYS = """
from counterturn.envs import Environment, Start, Step

class Pays(Environment):
    def task_count(self):
        return 100

    def reset(self, task, seed):
        return Start([{"role": "user", "content": "Hello."}])

    def step(self, action):
        return Step(reward=REWARD, done=True)
"""
SESSION = """
import contextlib, pathlib, tempfile, unittest.mock
from counterturn.cluster.runtime import local_ray

session = contextlib.ExitStack()
home = pathlib.Path(session.enter_context(tempfile.TemporaryDirectory()))
with unittest.mock.patch.object(local_ray, "PREPARED", {}):
    session.enter_context(local_ray.local_ray(home))

@ray.remote(num_cpus=0)
class Mine:
    def read(self):
        return 7

mine = Mine.remote()
"""
"""A user's own session, with an actor of theirs and without our set-up of workers. It keeps to loopback."""


def chat(reward):
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Yes."}]
    return {"group": "q", "reward": reward, "messages": messages}


def test_the_import_loads_neither_torch_nor_ray():
    program = "import sys; from counterturn.cluster import *; print(*{'torch', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == []


def test_the_functions_give_what_the_commands_print(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    summary = train({"extends": "demo", "steps": 5}, SHORT, out=ours, debug=True)
    printed = here("train", "demo", *as_arguments(SHORT), "--out", theirs, "--debug", "--json").json()
    assert summary.keys() == printed.keys() and untimed(ours) == untimed(theirs)
    assert evaluate(ours, checkpoint=1, debug=True) == here("eval", theirs, "--debug", "--json").json()
    assert score(ours) == here("credit", theirs, "--json").lines()


def test_transcripts_in_memory_may_hold_numpys_numbers():
    lines = score(map(chat, np.array([1, 0], np.float32)), {"credit.method": "rloo"})
    assert [line["turns"][0]["advantage"] for line in lines] == [1, -1]


def test_a_file_is_read_again_after_an_edit(tmp_path):
    for reward in ("2", "3.5"):
        (tmp_path / "pays.py").write_text(PAYS.replace("REWARD", reward))
        keys = SHORT | {"env.name": f"{tmp_path / 'pays.py'}:Pays", "sampling.max_tokens": 1}
        assert evaluate("demo", keys, debug=True)["reward"] == float(reward)


def test_the_environment_variables_are_restored_after_a_failure_too(monkeypatch):
    def meddle(*_):
        os.environ.update(ADDED="1", CHANGED="after")
        del os.environ["REMOVED"]
        raise InputError("It failed.")

    monkeypatch.setattr("counterturn.cluster.api.launch.train", meddle)
    monkeypatch.setenv("CHANGED", "before")
    monkeypatch.setenv("REMOVED", "before")
    before = dict(os.environ)
    with pytest.raises(InputError, match="It failed"):
        train("demo", out="run")
    assert os.environ == before


@pytest.mark.parametrize("value", ["1", "true", 'a "b"\n\\ 😀\x7f', 3, 1e-9, float("inf"), False, [{"a b": [1]}]])
def test_a_value_keeps_its_type(value):
    (argument,) = as_arguments({"env": {"key": value}})
    assert tomllib.loads(argument) == {"env": {"key": value}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train("demo", {"stepz": 1}, out="run"), "Did you mean steps"),
        (lambda: train("demo", "steps=1", out="run"), "Overrides are a dict"),
        (lambda: train("demo", {"steps": None}, out="run"), "steps cannot be None"),
        (lambda: train("demo", {"env.name": lambda: 1}, out="run"), "cannot be found by its name"),
        (lambda: evaluate({"extends": "demo"}, checkpoint=1), "needs a run's folder"),
        (lambda: score(chat(1)), "got one alone"),
        (lambda: score([chat(1), chat(object())]), "Transcript 2 is not JSON data"),
        (lambda: score([chat(1), chat("much")]), "the list, line 2"),
    ],
)
def test_a_mistake_raises_one_message_and_leaves_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call()
    assert not list(tmp_path.iterdir())


class Notebook:
    def __init__(self, client, kernel, folder):
        self.client, self.kernel, self.folder = client, kernel, folder

    def reply(self, cell, value="None"):
        options = {"user_expressions": {"value": f"json.dumps({value})"}, "reply": True, "timeout": 1200}
        return self.client.execute(cell, **options)["content"]

    def run(self, cell, value="None"):
        reply = self.reply(cell, value)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return json.loads(reply["user_expressions"]["value"]["data"]["text/plain"][1:-1])


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    file, _ = write_connection_file(str(folder / "kernel.json"), ip="127.0.0.1", key=os.urandom(16).hex().encode())
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    command, variables = warm("-m", "ipykernel_launcher"), os.environ | {"IPYTHONDIR": str(folder / "ipython")}
    with started(folder / "log", "-f", file, command=command, cwd=folder, env=variables) as kernel:
        client.start_channels(iopub=False, hb=False)
        try:
            session = Notebook(client, kernel, folder)
            session.run(f"import asyncio, json\nfrom counterturn.cluster import *\nshort = {SHORT}")
            assert session.run("", "asyncio.get_running_loop().is_running()")
            yield session
            client.shutdown()
            kernel.wait(120)
        finally:
            client.stop_channels()


def test_a_class_of_the_notebook_trains_under_debug_and_is_refused_for_ray(notebook):
    notebook.run(PAYS.replace("REWARD", "2") + "keys = short | {'env.name': Pays, 'sampling.max_tokens': 1}")
    assert notebook.run("summary = train('demo', keys, out='own', debug=True)", "summary['episodes']") == 4
    assert notebook.run("result = evaluate('own', debug=True)", "result['reward']") == 2
    assert notebook.run("lines = score('own')", "[line['reward'] for line in lines]") == [2] * 4
    refusal = notebook.reply("train('demo', keys, out='ray')")
    assert refusal["ename"] == "InputError" and "%%writefile" in refusal["evalue"]


def test_an_interrupt_ends_the_notebooks_own_ray_and_the_run_goes_on_in_a_session_that_outlives_it(notebook):
    out = notebook.folder / "run"
    variables = notebook.run("import os\nfrom counterturn.cluster.api import launch", "sorted(os.environ)")
    notebook.client.execute("train('demo', short | {'steps': 10**4, 'checkpoint.every': 1}, out='run')")
    replied = notebook.client.shell_channel.msg_ready
    until(lambda: len(RunFolder(out).lines()) > 1 or replied(), notebook.kernel, 1200)
    notebook.kernel.send_signal(signal.SIGINT)
    reply = notebook.client.get_shell_msg(timeout=600)["content"]
    assert reply["ename"] == "KeyboardInterrupt", reply["evalue"]
    assert not notebook.run("import ray", "ray.is_initialized()")
    assert notebook.run("", "sorted(os.environ)") == variables
    before = metrics(out)

    notebook.run(SESSION)
    try:
        steps = len(before) + 1
        assert notebook.run(f"summary = train('demo', short | {{'steps': {steps}}}, out='run')", "summary['steps']")
        assert metrics(out)[0] == before[0] and [line["step"] for line in metrics(out)] == list(range(1, steps + 1))
        free = "ray.available_resources().get('CPU', 0) > ray.cluster_resources()['CPU'] - 0.01"
        until(lambda: notebook.run("", free), notebook.kernel, 120)
        assert notebook.run("", "ray.get(mine.read.remote())") == 7
        assert notebook.run("", "sum(row['State'] == 'ALIVE' for row in ray._private.state.actors().values())") == 1
        assert "already has a Ray session" in notebook.reply("evaluate('demo', address='127.0.0.1:1')")["evalue"]
    finally:
        notebook.run("session.close()")

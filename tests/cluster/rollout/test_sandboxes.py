"""Environments that hang, leak, or live under another interpreter."""

import asyncio
import json
import venv
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EnvCall
from counterturn.envs.hosting.plugins import Plugin

from support.commands import SMALL, forked, groups, here, metrics, started, survivors, train, until
from support.simulators import simulator
from support.warm import warm

pytestmark = pytest.mark.slow

TALKS = Path(__file__).parents[2] / "support" / "talks.py"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An interpreter with no package but `only_there`."""
    folder = tmp_path_factory.mktemp("other")
    venv.create(folder, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "only_there.py").write_text("")
    return folder / "bin" / "python"


def trapped(log):
    """The process of the step that hangs, and its child, if they live."""
    return [psutil.Process(pid) for pid in map(int, log.read_text().split()) if psutil.pid_exists(pid)]


def test_an_environment_under_another_interpreter_gets_its_keys_and_reports_its_errors(tmp_path, python):
    (tmp_path / "game.py").write_text(f"import only_there\n{TALKS.read_text()}")
    (tmp_path / "notes.txt").write_text("猫")
    (tmp_path / "recipe.toml").write_text(f'[env]\nname = "game.py:Facts"\nnotes = "notes.txt"\npython = "{python}"')

    def play(action, *overrides):
        (tmp_path / "actions").write_text(json.dumps([action]))
        return here(
            "play", tmp_path / "recipe.toml", *overrides, "--task", 2, "--actions", tmp_path / "actions", "--json"
        )

    before, result = psutil.Process().children(), play("4", "env.sizes=1,2").json()
    assert json.loads(result["messages"][0]["content"]) == [str(python.parents[1]), "猫", [1, 2], 2]
    assert result["reward"] == 0.25
    for action, overrides, code, message in (
        ("0", [], 1, "ZeroDivisionError"),
        ("crash", [], 1, "ended during step"),
        ("1", ["env.cuont=1"], 2, "Did you mean env.count"),
        ("1", ["env.count=many"], 2, "env.count='many' is not valid"),
        ("1", ["env.count=-1"], 2, "Error: env.count is negative"),
        ("1", ["env.python=/no/python"], 2, "Cannot run env.python=/no/python"),
    ):
        failure = play(action, *overrides)
        assert failure.code == code and message in failure.err
    assert set(psutil.Process().children()) <= set(before)


def test_a_run_resumes_under_an_interpreter_that_has_moved(tmp_path, python):
    settings = [f"env.name={TALKS}:Leak", "rollout.groups=1", "rollout.group_size=2", "eval.every=0"]
    (old := tmp_path / "python").symlink_to(python.resolve())
    train(tmp_path / "run", *settings, f"env.python={old}", "steps=1").json()
    old.unlink()
    assert train(tmp_path / "run", *settings, f"env.python={python}").json()["episodes"] == 4


def test_an_environment_with_a_key_named_python_keeps_it(tmp_path):
    (tmp_path / "game.py").write_text(f"{TALKS.read_text()}\n@dataclass\nclass Own(Facts):\n    python: str = ''")
    (tmp_path / "actions").write_text('["1"]')
    settings = [f"env.name={tmp_path}/game.py:Own", "env.python=snake", "--actions", tmp_path / "actions", "--json"]
    assert here("play", "demo", *settings).json()["reward"] == 1


@pytest.mark.parametrize("kind", ["AsyncInterview", "Careless"])
def test_helper_llms_are_reached_from_another_interpreter(tmp_path, python, kind):
    settings = [f"env.name={TALKS}:{kind}", f"env.python={python}", "steps=1", "rollout.groups=1", "eval.every=0"]
    replies = iter([web.Response(status=400)])
    with simulator(lambda _: next(replies, "good")) as server:
        assert train(tmp_path, *settings, *server.keys_for("user")).json()["failed_episodes"] == 1
    assert (metrics(tmp_path)[0]["reward"], metrics(tmp_path)[0]["llm_user_tokens"]) == (1, 60)


def test_a_subprocess_that_hangs_is_killed_with_its_tree_and_gets_no_second_step(tmp_path, python):
    log = tmp_path / "log"

    async def run():
        sandbox = Sandbox()
        await sandbox.start(SandboxOptions({"": Plugin(f"{TALKS}:Trap", {"log": log}, str(python))}, 8))
        await sandbox.run([EnvCall(name, "reset", (0, 0)) for name in ("stuck", "other")])
        (stuck,) = await sandbox.run([EnvCall("stuck", "step", ({},))])
        assert "rollout.step_deadline" in stuck.failure and survivors(trapped(log)) == []
        again, other = await sandbox.run([EnvCall(name, "step", ({},)) for name in ("stuck", "other")])
        assert isinstance(again, ActorDied) and other.result.reward == 1 and not sandbox.work["hung"]
        await sandbox.close()

    asyncio.run(run())


@pytest.mark.parametrize(("kind", "end", "count"), [("Trap", "forfeited", 1), ("AsyncTrap", "failed", 4)])
def test_a_sandbox_whose_step_never_returns_is_ended_with_its_tree_while_the_run_goes_on(tmp_path, kind, end, count):
    out, log = tmp_path / "run", tmp_path / "trap"
    settings = [f"env.name={TALKS}:{kind}", f"env.log={log}", "rollout.step_deadline=8", "cluster.patience=8"]
    settings += ["rollout.groups=1", "steps=100000", "eval.every=0"]
    with started(tmp_path / "log", "train", "demo", *SMALL, *settings, "--out", out, command=warm()) as run:
        until(lambda: "step 2/" in run.log.read_text(), run)
        assert survivors(trapped(log), 120) == []
        step = len(metrics(out))
        until(lambda: f"step {step + 2}/" in run.log.read_text(), run)
        run.terminate()
        run.wait(120)
    assert [line[f"{end}_episodes"] for line in metrics(out)] == [count] + [0] * (len(metrics(out)) - 1)


def test_what_1000_resets_leak_is_bounded_by_recycling(tmp_path):
    settings = [f"env.name={TALKS}:Leak", "rollout.recycle=100", "rollout.groups=10", "steps=25", "eval.every=0"]
    result = forked("train", "demo", *SMALL, *settings, "sampling.max_tokens=1", "--out", tmp_path, "--json").json()
    leaked = [episode.turns[0].info["leaked"] for group in groups(tmp_path) for episode in group.episodes]
    assert (len(leaked), result["failed_episodes"], result["restarts"]["sandboxes"]) == (1000, 0, 0)
    # A sandbox is found spent at its next report, within a second, and a batch takes at least 0.3 s.
    assert 100 <= max(leaked) <= 100 + 6 * 40

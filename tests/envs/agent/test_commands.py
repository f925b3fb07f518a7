"""Agents that are commands, played through a real sandbox."""

import asyncio
import json
import shlex
import subprocess
import sys

import psutil
import pytest

from support.agent_hosting import hosted, imported_once, logged, played
from support.commands import survivors

ASK = """import json, os, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
print(json.load(reply)["choices"][0]["message"]["content"], end="")"""


@pytest.fixture(scope="module", autouse=True)
def server():
    with imported_once(""):
        yield


def script(folder, lines):
    """Returns the keys for a shell script, in which `ask` sends its input to the policy and prints the reply."""
    (folder / "agent.sh").write_text(f"ask() {{ {shlex.join([sys.executable, '-S', '-c', ASK])}; }}\n{lines}\n")
    return {"command": "sh agent.sh", "folder": str(folder)}


def test_a_command_gets_its_task_as_text_that_no_shell_reads_and_prints_its_result_last(tmp_path):
    task = {"question": "$(touch run) `touch run`; 'é' \"\n" + "x" * 200_000}
    lines = (
        """ask >/dev/null; head -c 5000000 /dev/zero | tee /dev/stderr; printf '\\n{"reward": 0.5, "form": 1}\\n\\n'"""
    )
    (episode,) = played(tmp_path, [task], **script(tmp_path, lines))
    assert (episode.end, episode.reward, episode.metrics["form"]) == ("finished", 0.5, [1])
    assert json.loads(episode.prompt[0]["content"]) == task and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("lines", "end", "words"),
    [
        ("echo 1", "finished", ""),
        (r"""printf '{\n}\n{\n  "reward": 1,\n  "more": {\n  }\n}\n'""", "finished", ""),
        ("echo 1; echo }", "forfeited", "printed '}'"),
        ("trap 'kill 0' EXIT; trap '' TERM; echo 1", "finished", ""),
        ("seq 100000 >&2; echo No such tool >&2; echo 1; exit 3", "forfeited", "code 3. Its standard error ends"),
        ("echo 1; echo Done.", "forfeited", "printed 'Done.'"),
        ("true", "forfeited", "printed nothing"),
        ("echo NaN", "forfeited", "finite number"),
        ("echo The database is down >&2; exit 75", "failed", "The database is down"),
        ("kill -9 $$", "failed", "was killed"),
    ],
)
def test_how_a_command_ends_says_how_its_episode_does(tmp_path, lines, end, words):
    (episode,) = played(tmp_path, [{"n": 1}], **script(tmp_path, f"ask >/dev/null; {lines}"))
    assert episode.end == end and words in episode.cause and len(episode.cause) < 5000
    assert episode.cause.endswith("No such tool") == ("No such tool" in lines)


def test_a_program_that_does_not_exist_is_named(tmp_path):
    (episode,) = played(tmp_path, [{"n": 1}], command=["no-such-program", "agent.js"])
    assert episode.end == "failed" and "no-such-program: No such file" in episode.cause


@pytest.mark.parametrize(("then", "reward"), [("exit 1", -1), ("echo 0.5", 0.5)])
def test_a_limit_truncates_a_command_which_may_still_score(tmp_path, then, reward):
    keys = script(tmp_path, f"while echo Hi | ask >/dev/null; do :; done; {then}")
    (episode,) = played(tmp_path, [{"n": 1}], turns=1, **keys)
    assert (episode.end, episode.reward) == ("truncated", reward)


LEAVING = "sleep 1000 & echo $$ $! > log; (setsid sleep 1000 & echo $! >> log); ask >/dev/null"


def test_what_a_command_leaves_running_ends_with_its_episode(tmp_path):
    async def run():
        async with hosted(tmp_path, [{"n": 1}], **script(tmp_path, f"{LEAVING}; echo 1")) as play:
            assert (await play(0)).reward == 1 and logged(tmp_path / "log") == []

    asyncio.run(run())


@pytest.mark.slow
def test_a_command_that_hangs_is_ended_at_the_deadline_with_its_last_words(tmp_path):
    keys = script(tmp_path, f"trap '' TERM; echo Thinking >&2; {LEAVING}; sleep 1000")

    async def run():
        async with hosted(tmp_path, [{"n": 1}], **keys) as play:

            async def shortening(messages):
                object.__setattr__(play.sandbox._options, "deadline", 2)
                return "Hi"

            return await play(0, shortening)

    episode = asyncio.run(run())
    assert episode.end == "forfeited" and "step_deadline" in episode.cause and episode.cause.endswith("Thinking")
    assert survivors(logged(tmp_path / "log")) == []


SANDBOX = """
import asyncio, os, pathlib, sys
from counterturn.envs.agent.game import Agent

async def main():
    agent = Agent(command="sh agent.sh", data=pathlib.Path("tasks.jsonl"))
    await agent.reset(0, 0)
    print(flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


def test_a_sandbox_that_is_killed_takes_its_commands_with_it(tmp_path):
    script(tmp_path, LEAVING)
    (tmp_path / "tasks.jsonl").write_text('{"n": 1}')
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SANDBOX], cwd=tmp_path, **pipes) as sandbox:
        sandbox.stdout.readline()
        started = psutil.Process(sandbox.pid).children(recursive=True)
        assert len(set(logged(tmp_path / "log")) & set(started)) == 3
        sandbox.kill()
    assert survivors(started) == []

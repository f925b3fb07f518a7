"""Agents with no change for Counterturn, each episode in a process of its own, played through a real sandbox."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from counterturn.envs.agent import endpoint
from counterturn.envs.agent.process.addresses import STAND_IN

from support.agent_hosting import expire_at, hosted, imported_once, logged, played
from support.commands import here, survivors
from support.simulators import simulator

FILE = Path(__file__).parents[2] / "support" / "unchanged_agents.py"
WAYS = ("blocking", "task", "pool", "thread", "requests", "urllib", "aiohttp", "messages", "subprocess")
POSTING = """
import json, os, urllib.request

def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
    return json.load(reply)["choices"][0]["message"]["content"]
"""


@pytest.fixture(scope="module")
def paid():
    """Imports the agents under a shell that has real keys, a proxy and a paid API, and yields the last two's server."""
    with simulator(lambda _: "Paid.") as server:
        with pytest.MonkeyPatch.context() as patch:
            for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "http_proxy", "ALL_PROXY"):
                patch.setenv(name, server.url)
            for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
                patch.setenv(name, "sk-real")
            patch.setenv("JUDGE_URL", server.url)
            patch.setenv("JUDGE_KEY", "sk-judge")
            patch.setenv("no_proxy", "inside.test")
            before = dict(os.environ)
            (holding := imported_once(FILE)).__enter__()
            assert dict(os.environ) == before
        yield server
        holding.__exit__(None, None, None)


def function(name):
    return Path(f"{FILE}:{name}")


def written(folder, source):
    (file := folder / "mine.py").write_text(POSTING + source)
    return Path(f"{file}:solve")


def test_a_client_made_at_import_reaches_its_own_episode_however_it_is_called(tmp_path, paid):
    async def in_step(messages):
        await barrier.wait()
        return messages[-1]["content"]

    barrier = asyncio.Barrier(3)
    episodes = played(tmp_path, [{"name": name} for name in "abc"], in_step, function=function("calls_every_way"))
    for name, episode in zip("abc", episodes, strict=True):
        assert (episode.end, episode.cause) == ("finished", "")
        said = [turn.message["content"] for turn in episode.turns]
        assert said == episode.turns[-1].info["replies"] == [f"{name} {way}" for way in WAYS]
    assert not paid.requests


def test_each_episode_starts_from_the_import_with_stand_in_keys_and_its_own_random_numbers(tmp_path, paid):
    first, second = played(tmp_path, [{"n": 1}, {"n": 2}], function=function("tells_its_state"))
    assert first.metrics["seen"] == second.metrics["seen"] == [1] and first.metrics["draw"] != second.metrics["draw"]
    assert first.turns[0].info["read"] == second.turns[0].info["read"] == FILE.read_text()[:9]
    variables = first.turns[0].info["variables"]
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] == STAND_IN
    assert "sk-real" not in variables.values() and variables["JUDGE_KEY"] == "sk-judge"
    assert (variables["no_proxy"], variables["OPENAI_AGENTS_DISABLE_TRACING"]) == ("inside.test,127.0.0.1", "1")


def test_a_call_that_cannot_be_traced_to_an_episode_is_refused(tmp_path, paid):
    (episode,) = played(tmp_path, [{"n": 1}], function=function("passes_on_a_saved_address"))
    assert len(episode.turns) == 1 and "belongs to no episode" in episode.turns[0].info["refusal"]


def test_a_call_during_the_import_is_refused_at_once(tmp_path):
    source = "try:\n    ask('Hi')\nexcept OSError as error:\n    raise ValueError(error.read())"
    (episode,) = played(tmp_path, [{"n": 1}], function=written(tmp_path, source))
    assert episode.end == "failed" and "belongs to no episode" in episode.cause and "mine.py" in episode.cause


@pytest.mark.parametrize("name", ["takes_a_client", "decorated", "has_an_option"])
def test_a_function_gets_a_client_of_its_own_kind_only_if_it_asks_for_one(tmp_path, paid, name):
    assert played(tmp_path, [{"n": 1}], function=function(name))[0].reward == 1


@pytest.mark.slow
def test_64_synchronous_agents_are_in_their_tools_at_once(tmp_path, paid):
    (folder := tmp_path / "barrier").mkdir()
    tasks = [{"folder": str(folder), "count": 64, "n": number} for number in range(64)]
    assert [episode.reward for episode in played(tmp_path, tasks, function=function("waits_for_all"))] == [1] * 64


WORKER = """
import queue, threading
jobs = queue.Queue()

def work():
    while True:
        text, answers = jobs.get()
        answers.put(ask(text))

threading.Thread(target=work, daemon=True).start()

def solve(task):
    jobs.put((task["name"], answers := queue.Queue()))
    return float(answers.get() == task["name"])
"""


def test_a_file_that_starts_a_thread_is_imported_by_each_episode(tmp_path, capfd):
    episodes = played(tmp_path, [{"name": name} for name in "ab"], function=written(tmp_path, WORKER))
    assert [(episode.prompt[0]["content"], episode.reward) for episode in episodes] == [("a", 1), ("b", 1)]
    assert "each episode imports it anew" in capfd.readouterr().err


def test_a_file_is_imported_once_and_what_is_written_to_its_open_log_is_kept(tmp_path):
    source = f"log = open({str(tmp_path / 'log')!r}, 'a')\nlog.write('import ')\n"
    source += "def solve(task):\n    log.write(ask(task['name']) + ' ')\n    return 1"
    played(tmp_path, [{"name": name} for name in "ab"], function=written(tmp_path, source))
    assert sorted((tmp_path / "log").read_text().split()) == ["a", "b", "import"]


CLEANING = """
import atexit, tempfile
def keep(name):
    kept.append(tempfile.TemporaryDirectory(prefix=name, dir=FOLDER))
    atexit.register(lambda: print(name, file=open(FOLDER + "/log", "a"), flush=True))
kept = []
keep("import")

def solve(task):
    keep(ask("episode"))
    return 1
"""


@pytest.mark.parametrize("reimport", [False, True])
def test_an_episode_runs_its_own_exit_handlers_and_not_those_of_the_import(tmp_path, reimport):
    (folder := tmp_path / "kept").mkdir()
    file = written(tmp_path, f"FOLDER = {str(folder)!r}\n{CLEANING}")

    async def run():
        async with hosted(tmp_path, [{"n": 1}], function=file, reimport=reimport) as play:
            assert (await play(0)).reward == 1
            assert sorted(path.name[:3] for path in folder.iterdir()) == ["imp", "log"]
            assert (folder / "log").read_text().split() == ["episode", *["import"] * reimport]

    asyncio.run(run())


def test_another_interpreter_needs_no_package_at_all(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    source = "import sys\ndef solve(task):\n    return {'reward': float(ask('Hi') == 'Hi'), 'prefix': sys.prefix}"
    python = str(tmp_path / "bare" / "bin" / "python")
    (episode,) = played(tmp_path, [{"n": 1}], function=written(tmp_path, source), python=python)
    assert (episode.reward, episode.turns[0].info["prefix"]) == (1, str(tmp_path / "bare"))


@pytest.mark.slow
def test_an_agent_that_goes_wrong_is_named_and_ended_with_its_processes_and_stops_no_other(tmp_path, paid):
    expected = {
        "fine": ("finished", ""),
        "block": ("forfeited", "in look_up: `time.sleep(1000)`"),
        "wait": ("forfeited", "in goes_wrong: `await asyncio.Event().wait()`"),
        "backtrack": ("forfeited", "in goes_wrong: `re.match("),
        "exit": ("forfeited", "exited with code 7"),
        "kill": ("failed", "was killed"),
    }
    tasks = [{"say": say, "log": str(tmp_path / say)} for say in expected]

    async def run():
        async with hosted(tmp_path, tasks, function=function("goes_wrong")) as play:

            async def expiring(messages):
                if (say := messages[-1]["content"]) in ("block", "wait", "backtrack"):
                    episode = str(list(expected).index(say))
                    timers.append(asyncio.create_task(expire_at(expected[say][1], play.sandbox, episode)))
                return say

            timers = []
            episodes = [play(number, expiring) for number in range(len(tasks))]
            return await asyncio.gather(*episodes), play.sandbox.work["hung"]

    episodes, hung = asyncio.run(run())
    for episode, (say, (end, words)) in zip(episodes, expected.items(), strict=True):
        assert episode.end == end and words in episode.cause, episode.cause
        assert survivors(logged(tmp_path / say)) == [], say
    assert f"{FILE}, line" in episodes[1].cause and not hung


def give_up_and(then, tmp_path):
    """Plays an agent that cancels its first call while the policy is at work on it."""
    replies = iter(["Late.", "In time."])

    async def run():
        tasks = [{"busy": str(tmp_path / "busy"), "then": then}]
        async with hosted(tmp_path, tasks, function=function("asks_again")) as play:

            async def slow(messages):
                if (reply := next(replies)) == "Late.":
                    agent = play.sandbox._playing["0"][1].environment
                    agent._call.patient = then == "has waited long"
                    (tmp_path / "busy").touch()
                    await agent._call.delivered
                    while not (agent._endpoint._queue or agent._ended.done()):
                        await asyncio.sleep(0.01)
                return reply

            return await play(0, slow)

    return asyncio.run(run())


def test_a_reply_that_the_agent_never_received_is_not_trained_and_not_shown_again(tmp_path, paid):
    episode = give_up_and("asks again", tmp_path)
    late, in_time = episode.turns
    assert (late.trained, in_time.trained, in_time.info["reply"]) == (False, True, "In time.")
    assert (late.history, late.observation) == (episode.prompt, [])


def test_an_agent_that_gives_up_on_a_reply_and_raises_is_no_loss_of_the_policys(tmp_path, paid):
    episode = give_up_and("raises", tmp_path)
    assert episode.end == "failed" and "stopped waiting" in episode.cause and "TimeoutError" in episode.cause


def test_a_retry_after_a_long_wait_gets_the_reply_that_was_under_way(tmp_path, paid):
    (turn,) = give_up_and("has waited long", tmp_path).turns
    assert (turn.trained, turn.info["reply"]) == (True, "Late.")


def test_a_reply_that_was_written_and_is_then_retried_is_not_trained(tmp_path, paid):
    (episode,) = played(tmp_path, [{"n": 1}], function=function("retries_by_the_header"))
    assert [turn.trained for turn in episode.turns] == [False, True]


def test_an_sdk_that_waits_long_gets_an_interim_response_and_then_the_reply(tmp_path, paid, monkeypatch):
    """An SDK's timeout is that of each read, so whatever it reads restarts it."""

    async def slow(messages):
        while b" 102 Processing" not in heard.read_bytes():
            await asyncio.sleep(0.01)
        return "Hello"

    (heard := tmp_path / "heard").touch()
    monkeypatch.setattr(endpoint, "PATIENT_SECONDS", 0.05)
    bounded = lambda messages: asyncio.wait_for(slow(messages), 120)  # noqa: E731
    (episode,) = played(tmp_path, [{"heard": str(heard)}], bounded, function=function("notes_its_reads"))
    assert (episode.cause, episode.reward) == ("", 1)


def test_counting_tokens_is_no_turn(tmp_path, paid):
    (episode,) = played(tmp_path, [{"n": 1}], function=function("counts_tokens"))
    (turn,) = episode.turns
    assert episode.end == "finished"
    short, long, of_messages = turn.info["counts"]
    assert (long - short, of_messages) == (100, long)


OTHER_PROVIDER = """
os.environ["GROQ_API_KEY"] = "sk-from-a-file"
KEYS = [os.environ["GEMINI_API_KEY"], os.environ["GROQ_API_KEY"]]

def solve(task):
    with open(task["log"], "w") as log:
        print(*KEYS, file=log)
    {}
"""


@pytest.mark.parametrize("ending", ["return 0", "raise OSError('401')"])
def test_check_refuses_an_agent_of_another_provider_which_gets_no_key(tmp_path, monkeypatch, ending):
    monkeypatch.setenv("GEMINI_API_KEY", "sk-real")
    (data := tmp_path / "tasks.csv").write_text(f"log\n{tmp_path / 'log'}\n")
    keys = [f"env.function={written(tmp_path, OTHER_PROVIDER.format(ending))}", f"env.data={data}", "env.holdout=0"]
    (recipe := tmp_path / "agent.toml").write_text('env.name = "agent"\nmodel.path = "builtin:starter"\neval.every = 0')
    result = here("check", recipe, *keys)
    assert result.code
    assert "a stand-in for GEMINI_API_KEY, GROQ_API_KEY." in " ".join(result.err.split())
    assert (tmp_path / "log").read_text().split() == [STAND_IN] * 2


def test_in_a_run_a_judge_of_another_provider_has_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "sk-real")
    source = OTHER_PROVIDER.format("return len(ask('Hi'))")
    played(tmp_path, [{"log": str(tmp_path / "log")}], function=written(tmp_path, source))
    assert (tmp_path / "log").read_text().split() == ["sk-real", "sk-from-a-file"]

"""Environments of Gymnasium, OpenEnv and verifiers, through the real packages."""

import json
import socket
import sys
from contextlib import closing
from pathlib import Path

import pytest

from counterturn.envs import InputError
from counterturn.envs.adapters.gymnasium import Gymnasium
from counterturn.envs.adapters.openenv import OpenEnv
from counterturn.envs.adapters.verifiers import Verifiers
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.faults import EnvironmentCrash

from support.commands import groups, here, metrics, survivors

pytestmark = pytest.mark.slow

FOREIGN = Path(__file__).parents[2] / "support" / "foreign"
SHORT = ["steps=1", "rollout.groups=1", "rollout.max_turns=2", "sampling.max_tokens=6", "eval.every=0"]


def said(text):
    return {"role": "assistant", "content": text}


def called(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return said("") | {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}


def texts(messages):
    return [message["content"] for message in messages]


@pytest.fixture(scope="module")
def games():
    from support.foreign import openenv_games  # OpenEnv takes seconds to import, which collection is spared.

    return openenv_games


@pytest.fixture(scope="module")
def url(games):
    with games.served(games.Repeat) as address:
        yield address


@pytest.fixture
def python(monkeypatch, tmp_path):
    """verifiers keeps a folder for each episode in the user's home."""
    path = Path(__file__).parents[3] / ".venv" / "verifiers" / "bin" / "python"
    if not path.exists():
        pytest.skip("Needs `make verifiers`")
    monkeypatch.setenv("HOME", str(tmp_path))
    return path


@pytest.mark.parametrize(
    ("name", "more"),
    [("gymnasium", []), ("openenv", []), ("openenv", [f"env.python={sys.executable}"]), ("verifiers", [])],
)
def test_a_game_of_each_package_trains_a_step(name, more, tiny, tmp_path, request):
    """Each pays a tenth for a letter, and is cut short by rollout.max_turns or a limit of its own."""
    keys = {
        "gymnasium": lambda: [f"env.file={FOREIGN / 'gym_games.py'}", "env.id=Repeat-v0"],
        "openenv": lambda: [f"env.url={request.getfixturevalue('url')}", "env.show=text"],
        "verifiers": lambda: [
            f"env.file={FOREIGN / 'repeat_taskset.py'}",
            f"env.python={request.getfixturevalue('python')}",
        ],
    }[name]()
    out, run = tmp_path / "run", [*SHORT, "rollout.group_size=2", f"model.path={tiny}", f"env.name={name}"]
    assert here("train", "demo", *run, *keys, *more, "--out", out, "--debug", "--json").json()["failed_episodes"] == 0
    ((group,), (line,)) = groups(out), metrics(out)
    for episode in group.episodes:
        replies = [turn.message["content"].strip() for turn in episode.turns]
        assert (len(replies), episode.end) == (2, "truncated")
        assert texts(episode.turns[0].observation) == [f"Heard {replies[0]}"]
        assert episode.reward == pytest.approx(sum(map(len, replies)) / 10)
    assert line["tied_groups"] == 0 and line["grad_norm"] > 0


def test_gymnasium_plays_its_own_frozen_lake_in_words():
    options = {"render_mode": "ansi", "is_slippery": False}
    lake = Gymnasium("FrozenLake-v1", options=options, actions=("left", "down", "right", "up"), invalid_cost=0.5)
    assert texts(lake.reset(0, 0).messages) == ["[S]FFF\nFHFH\nFFFH\nHFFG\n\nReply with one of: left, down, right, up."]
    refused = lake.step(said("jump"))
    assert (refused.reward, refused.done, refused.info) == (-0.5, False, {"kind": "invalid"})
    way = ["<think>up</think>Down", "Not up.\nAction: down", "Right.", "right", "down", "right"]
    steps = [lake.step(said(move)) for move in way]
    assert "[F]HFH" in texts(steps[0].observation)[0]
    assert [(step.reward, step.done, step.success) for step in steps] == [(0, False, False)] * 5 + [(1, True, True)]


def test_a_task_of_gymnasium_is_a_seed_whatever_the_runs():
    game = Gymnasium("Repeat", FOREIGN / "gym_games.py", {"below": 10**9})
    first, other, again = (texts(game.reset(*start).messages)[0] for start in ((3, 0), (4, 0), (3, 1)))
    assert first == again != other
    step = game.step(said(f"<think>So.</think>\n{first.removeprefix('Say ')}"))
    assert (step.done, step.success, step.truncated) == (True, True, False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["env.name=gymnasium"], "needs env.id"),
        (["env.name=gymnasium", "env.id=Lake-v1"], "Cannot make env.id=Lake-v1"),
        (["env.name=gymnasium", "env.id=Pendulum-v1"], "plays Text and Discrete spaces"),
        (["env.name=gymnasium", "env.id=FrozenLake-v1", "env.actions=a,b"], "must be 4 different words"),
        (["env.name=gymnasium", "env.id=FrozenLake-v1", "env.options.size=3"], "unexpected keyword argument 'size'"),
        (["env.name=openenv"], "needs env.url"),
        (["env.name=openenv", "env.url=http://me:secret@127.0.0.1:1"], "with no password"),
        (["env.name=verifiers"], "either env.taskset or env.file"),
        (["env.name=verifiers", "env.taskset=sums", f"env.python={sys.executable}"], "counterturn[verifiers]"),
    ],
)
def test_a_mistake_gets_one_message(keys, message):
    result = here("check", "demo", *keys)
    assert result.code == 2 and message in result.err and "Traceback" not in result.err


def test_openenv_takes_words_as_they_are_and_shows_the_chosen_fields(url):
    with closing(OpenEnv(url, {"greeting": "Type"}, show=("text",))) as game, closing(OpenEnv(url)) as whole:
        assert texts(game.reset(7, 0).messages) == ["Type 7"]
        assert json.loads(texts(whole.reset(8, 0).messages)[0]) == {"text": "Say 8", "secret": "hidden"}
        step = game.step(said("<think>8</think> 7"))
        assert (texts(step.observation), step.reward, step.done, step.success) == (["Heard 7"], 1, True, True)
        with pytest.raises(RuntimeError, match="The disk is full"):
            whole.step(said("crash"))
    with (
        pytest.raises(InputError, match="only: done, reward, text, secret"),
        closing(OpenEnv(url, show=("a",))) as other,
    ):
        other.reset(0, 0)


def test_a_lost_session_of_openenv_is_not_played_on_as_a_new_game(url):
    with closing(OpenEnv(url)) as game:
        game.reset(7, 0)
        game._client.disconnect()
        with pytest.raises(HelperError, match="was lost"):
            game.step(said(""))
        game.reset(7, 0)
        assert game.step(said("7")).success


def test_openenv_keeps_the_servers_splits_and_refuses_what_is_no_action(games):
    with games.served(games.Sums, 1) as url, closing(OpenEnv(url, test_split="validation", invalid_cost=0.5)) as game:
        assert (list(game.tasks("train")), list(game.tasks("test"))) == ([0, 1, 2, 3, 4], [5, 6])
        (start,) = texts(game.reset(6, 0).messages)
        assert "validation: 1 + 2" in start and '"total"' in start
        for nonsense in ("three", "[3]", "{}", '{"total": "three"}', '{"total": 3, "more": 1}', "[" * 10**5):
            step = game.step(said(nonsense))
            assert (step.reward, step.done, step.info) == (-0.5, False, {"kind": "invalid"})
        assert game.step(said('```json\n{"total": 3}\n```')).success
        with closing(OpenEnv(url)) as second, pytest.raises(HelperError, match="max_concurrent_envs"):
            second.reset(0, 0)
        with pytest.raises(InputError, match="one of: train, validation"):
            OpenEnv(url, train_split="dev").task_count()


def test_the_tools_of_openenv_are_the_policys(games):
    with games.served(games.Tools) as url, closing(OpenEnv(url, system="Double 4.")) as game:
        start = game.reset(0, 0)
        assert [tool["function"]["name"] for tool in start.tools] == ["double"]
        assert start.messages[0] == {"role": "system", "content": "Double 4."}
        assert game.step(called("double", number=4)).observation == [
            {"role": "tool", "tool_call_id": "call_1", "content": "8"}
        ]
        for mistake in (called("halve"), called("double", number="four")):
            step = game.step(mistake)
            assert texts(step.observation)[0].startswith("Error") and not step.done
        assert game.step(said("8")).done


def test_a_server_of_openenv_that_is_down_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = here("check", "demo", "env.name=openenv", f"env.url=http://127.0.0.1:{unheard.getsockname()[1]}")
    assert result.code == 2 and "No OpenEnv server answers at http://127.0.0.1" in result.err


def test_a_taskset_of_verifiers_is_scored_by_its_own_rewards_with_its_own_tools(python, tmp_path):
    options = {"taskset": {"tools": True, "first": 10}}
    with closing(Verifiers(file=FOREIGN / "sums_taskset.py", options=options, limit=30, python=python)) as game:
        held_out = game.tasks("test")
        assert held_out and sorted([*game.tasks("train"), *held_out]) == list(range(30))
        start = game.reset(0, 0)
        assert texts(start.messages) == ["Box it.", "10 + 2?"]
        assert [tool["function"]["name"] for tool in start.tools] == ["add"]
        (reply,) = game.step(called("add", left=10, right=2)).observation
        assert (reply["role"], reply["tool_call_id"], reply["content"]) == ("tool", "call_1", "12")
        assert texts(game.step(called("divide")).observation) == ["No tool divide."]
        end = game.step(said(r"\boxed{24/2}"))
        assert (end.reward, end.done, end.success, end.metrics) == (1.75, True, True, {"right": 1, "turns": 0.75})

        game.reset(1, 0)  # One that is left unfinished does not spoil the next.
        game.reset(2, 0)
        game.step(called("add", left=1, right=1))
        cut = game.cut_short()
        assert (cut.reward, cut.success) == (0.25, False)

        game.reset(2, 0)
        with pytest.raises(EnvironmentCrash, match="The disk is full"):
            game.step(said("crash"))
        processes = game._descendants()
    assert processes and not survivors(processes)
    assert not list(tmp_path.glob(".cache/verifiers/runtimes/subprocess/*"))


def test_verifiers_refuses_a_second_agent_that_has_no_model(python):
    game = Verifiers(file=FOREIGN / "sums_taskset.py", options={"id": "user-sim"}, python=python)
    with closing(game), pytest.raises(InputError, match="The policy plays one agent, and sums_taskset has: assistant"):
        game.task_count()


@pytest.mark.parametrize(("reply", "cost", "forfeit"), [("?", 0, True), ("?", 1, False), ("0", 0, False)])
def test_running_out_the_turns_with_free_invalid_replies_gets_the_lowest_reward(reply, cost, forfeit):
    cliff = Gymnasium("CliffWalking-v1", invalid_cost=cost, forfeit=-50)
    cliff.reset(0, 0)
    cliff.step(said(reply))
    assert (cliff.cut_short().forfeit, cliff.lowest_reward()) == (forfeit, -50)

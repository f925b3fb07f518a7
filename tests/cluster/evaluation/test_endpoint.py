import asyncio
import base64
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from aiohttp import web

from counterturn.actors.rollout.endpoint_agent import for_server
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.cluster.evaluation.held_out import reliability
from counterturn.envs import Constraint, Environment, Start, Step

from support.commands import GAMES, forked, here, survivors
from support.simulators import simulator
from support.viewing import episode, group, turn

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
CALL = {"id": "abc", "type": "function", "function": {"name": "look", "arguments": "{}"}}
SECRET = "sk-not-to-be-seen"


@dataclass
class Lookout(Environment):
    """Its tool shows a picture, and "seen" wins."""

    def task_count(self):
        return 8

    def tasks(self, split):
        return range(8)

    def reset(self, task, seed):
        return Start([{"role": "user", "content": f"task {task}"}], [TOOL])

    def step(self, action):
        if calls := action.get("tool_calls"):
            return Step([{"role": "tool", "tool_call_id": calls[0]["id"], "content": "There.", "images": [PICTURE]}])
        return Step(reward=float(action["content"] == "seen"), done=True, success=action["content"] == "seen")


class Formal(Lookout):
    """Its first action must be one call of its tool, and its second a call or a JSON string."""

    def reset(self, task, seed):
        return replace(super().reset(task, seed), constraint=Constraint(tool="look", single_call=True))

    def step(self, action):
        return replace(super().step(action), constraint=Constraint(schema={"type": "string"}))


def evaluate(server, *more, env=f"{Path(__file__)}:Lookout"):
    keys = (f"env.name={env}", f"model.url={server.url}", "model.name=served", "model.retries=0", "eval.episodes=8")
    return here("eval", "demo", "model.path=/nowhere", *keys, *more, "--json")


def task_of(request):
    return int(request["messages"][0]["content"].split()[1])


def look_first(request):
    return "seen" if len(request["messages"]) > 1 else {"role": "assistant", "content": None, "tool_calls": [CALL]}


def ended(reason, content):
    return web.json_response({"choices": [{"message": {"content": content}, "finish_reason": reason}]})


def test_tools_images_sampling_and_the_key_reach_the_server(monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    with simulator(look_first) as server:
        keys = ("model.key=MY_KEY", "eval.temperature=0", "eval.max_tokens=9", "model.extra.reasoning_effort=low")
        result = evaluate(server, *keys).json()
    assert [result[key] for key in ("episodes", "tasks", "success", "turns", "model_tokens")] == [8, 8, 1, 2, 160]
    assert server.keys == {f"Bearer {SECRET}"}
    request = max(server.requests, key=lambda sent: len(sent["messages"]))
    assert request.pop("messages")[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "abc", "content": "There."},
        {
            "role": "user",
            "content": [
                {
                    "type": "image_url",
                    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"},
                }
            ],
        },
    ]
    sampling = {"temperature": 0, "max_completion_tokens": 9, "reasoning_effort": "low"}
    assert request == {"model": "served", "tools": [TOOL]} | sampling


def test_each_turns_constraint_reaches_the_server():
    with simulator(look_first) as server:
        evaluate(server, env=f"{Path(__file__)}:Formal").json()
    first, second = (choose(server.requests, key=lambda sent: len(sent["messages"])) for choose in (min, max))
    assert first["tool_choice"] == {"type": "function", "function": {"name": "look"}}
    assert first["parallel_tool_calls"] is False
    assert second["response_format"]["json_schema"]["schema"] == {"type": "string"}
    assert first.keys() ^ second.keys() == {"tool_choice", "parallel_tool_calls", "response_format"}


def test_a_servers_faults_are_failed_episodes_and_never_losses():
    def reply(request):
        faults = [web.Response(status=503), web.Response(text="<html>"), ended("abort", "se"), {"tool_calls": [{}]}]
        return faults[task_of(request)] if task_of(request) < 4 else "seen"

    with simulator(reply) as server:
        result = evaluate(server).json()
    assert (result["episodes"], result["failed"], result["success"]) == (8, 4, 0.5)


def test_silence_a_cut_reply_and_an_overflow_are_the_players_own_losses():
    def reply(request):
        if task_of(request) < 2:
            return ended("length", "I have") if task_of(request) else ended("stop", None)
        if task_of(request) == 2 and len(request["messages"]) > 1:
            return web.Response(status=400, text="This model's maximum context length is 8 tokens.")
        return look_first(request)

    with simulator(reply) as server:
        done = evaluate(server)
    assert [done.json()[key] for key in ("failed", "truncated", "success")] == [0, 1, 5 / 8]
    assert "1 replies were cut" in done.err
    assert "1 replies were empty" in done.err


def test_a_reasoning_model_is_evaluated_under_the_defaults_and_its_reasoning_is_no_empty_reply():
    def reply(request):
        if "temperature" in request:
            return web.Response(status=400, text="Unsupported parameter: 'temperature'")
        if "max_completion_tokens" in request:
            return ended("length", "")
        if len(request["messages"]) == 1:
            return {"content": None, "tool_calls": [{"function": {"name": "look"}}], "reasoning_content": "Look."}
        return "seen" if request["messages"][1]["reasoning_content"] == "Look." else "lost"

    with simulator(reply) as server:
        done, limited = evaluate(server), evaluate(server, "eval.max_tokens=512")
    assert (done.json()["success"], done.json()["failed"]) == (1, 0)
    assert "the limit was lifted" in done.err
    assert (limited.code, limited.out) == (1, "")
    assert "Raise eval.max_tokens" in limited.err


def test_a_helpers_rate_limit_does_not_use_up_the_steps_deadline():
    limits = iter([web.Response(status=429, headers={"Retry-After": "4.5"})])
    with simulator(lambda _: "hello") as server, simulator(lambda _: next(limits, "good")) as user:
        keys = (*user.keys_for("user"), "env.turns=1", "rollout.step_deadline=4", "eval.episodes=1")
        assert evaluate(server, *keys, env=f"{GAMES.with_name('talks.py')}:Interview").json()["success"] == 1


def test_a_refused_key_ends_the_evaluation_early_and_is_not_shown(monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    with simulator(lambda _: web.Response(status=401, text=f"Wrong key {SECRET}")) as server:
        result = evaluate(server, "model.key=MY_KEY", "model.concurrency=1")
    assert (result.code, result.out, len(server.requests)) == (1, "", 5)
    assert "HTTP 401" in result.err and SECRET not in result.err


def test_a_budget_ends_the_evaluation():
    with simulator(lambda _: "seen") as server:
        result = evaluate(server, "model.budget=30", "model.concurrency=1")
    assert (result.code, len(server.requests)) == (1, 3) and "model.budget=30" in result.err


def test_episodes_play_side_by_side_with_a_helper_llm_and_a_window():
    async def slowly(request):
        await asyncio.sleep(0.05)
        return "hello"

    with simulator(slowly) as server, simulator(lambda _: "good") as user:
        keys = (*user.keys_for("user"), "env.turns=3", "rollout.history_turns=1", "model.concurrency=4")
        result = evaluate(server, *keys, env=f"{GAMES.with_name('talks.py')}:Interview").json()
    assert (result["success"], result["llm_user_tokens"]) == (1, 240) and 1 < server.most_busy <= 4
    assert {len(request["messages"]) for request in server.requests} == {1, 3}


def test_attempts_give_both_kinds_of_pass_k():
    answers = [itertools.cycle(("seen", "no")) for _ in range(8)]
    with simulator(lambda request: next(answers[task_of(request)])) as server:
        result = evaluate(server, "eval.attempts=2").json()
    assert [result[key] for key in ("tasks", "pass@1", "pass^1", "pass@2", "pass^2")] == [4, 0.5, 0.5, 1, 0]


def test_pass_at_k_is_unbiased():
    wins = np.random.default_rng(0).random(4000 * 6) < 0.3
    result = reliability(RolloutStats(groups=np.arange(4000).repeat(6).tolist(), values={"success": wins.tolist()}), 6)
    assert [result[f"pass@{k}"] for k in (2, 4, 6)] == pytest.approx([1 - 0.7**k for k in (2, 4, 6)], abs=0.015)


def test_a_task_that_comes_again_is_another_game():
    total = RolloutStats()
    for game, won in enumerate((True, False)):
        total += RolloutStats.of(group(*(episode(turn("Go."), success=won) for _ in range(2)), id=game, task=7)[0])
    assert reliability(total, 2) == dict.fromkeys(("pass^1", "pass^2", "pass@1", "pass@2"), 0.5)


def test_every_call_is_answered_as_the_protocol_demands():
    calls = [CALL, {"function": {"name": "look", "arguments": {"far": True}}}]
    sent = for_server(
        [
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "content": "One at a time."},
            {"role": "user", "content": "Go on.", "mood": "calm"},
            {"role": "tool", "content": "Unasked."},
        ],
        {},
    )
    second = sent[0]["tool_calls"][1]
    assert json.loads(second["function"]["arguments"]) == {"far": True}
    assert sent[1:] == [
        {"role": "tool", "tool_call_id": "abc", "content": "One at a time."},
        {"role": "tool", "tool_call_id": second["id"], "content": ""},
        {"role": "user", "content": "Go on."},
        {"role": "user", "content": "Unasked."},
    ]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("model.name=''", "model.name"),
        (f"model.key={SECRET}", "environment variable"),
        ("model.key=UNSET_VARIABLE", "is not set"),
        (f"model.url=http://me:{SECRET}@127.0.0.1/v1", "no password"),
        ("model.retrys=1", "model.retries"),
        ("--demonstrator", "--demonstrator"),
    ],
)
def test_a_mistake_is_refused_before_any_call(mistake, words):
    with simulator(look_first) as server:
        result = evaluate(server, mistake)
    assert (result.code, server.requests) == (2, []) and words in result.err and SECRET not in result.err


@pytest.mark.parametrize("command", ["train", "sft"])
def test_a_model_behind_a_url_is_not_trained(command, tmp_path):
    result = here(command, "demo", "model.url=http://127.0.0.1/v1", "model.name=served", "--out", tmp_path / "run")
    assert result.code == 2 and "`counterturn eval` alone" in result.err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_steps_that_never_return_leave_no_process_and_do_not_keep_the_command_from_exiting(tmp_path):
    log, recipe = tmp_path / "log", tmp_path / "recipe.toml"
    recipe.write_text(f"""
        [env]
        name = "mixture"
        parts.plain = {{name = "{GAMES.with_name("talks.py")}:Trap", log = "{log}"}}
        parts.threaded = {{name = "{GAMES.with_name("crashes.py")}:StuckInAThread"}}
    """)
    with simulator(lambda _: "Hello.") as server:
        keys = [f"model.url={server.url}", "model.name=served", "eval.episodes=2", "rollout.step_deadline=2"]
        result = forked("eval", recipe, *keys, "rollout.max_forfeited_share=1", "--json")
    assert result.json()["forfeited"] == 2
    assert survivors([psutil.Process(pid) for pid in map(int, log.read_text().split()) if psutil.pid_exists(pid)]) == []

"""Tests ToolBench through a stub server on loopback."""

import json
import time

import pytest

from counterturn.envs import InputError
from counterturn.envs.benchmarks.toolbench.game import ToolBench
from counterturn.envs.benchmarks.toolbench.server import MOST_BYTES, TRIES
from counterturn.envs.core.errors import RunError

from support.toolbench import QUERY, WEATHER, call, server, write

WARM = {"error": "", "response": {"degrees": 17.5}}
BUSY = (429, {"Retry-After": "0"})
LOOK = call(WEATHER, is_id="Oslo")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_KEY", "s3cret\n")
    return write(tmp_path / "G1_query.json", [QUERY])


def look(data, stub, action=LOOK, **keys):
    environment = ToolBench(data=data, url=stub.url, key="SKY_KEY", **keys)
    environment.reset(0, 0)
    return environment.step(action)


def drip(handler):
    for _ in range(40):
        handler.wfile.write(b" ")
        time.sleep(0.05)
    handler.wfile.write(json.dumps(WARM).encode())


def test_a_call_is_sent_in_toolbenchs_protocol_and_is_never_replayed(data):
    with server(WARM) as stub:
        step, environment = look(data, stub), ToolBench(data=data, url=stub.url)
    ((headers, body),) = stub.requests
    assert headers["toolbench_key"] == "s3cret" and body == {
        "category": "Weather",
        "tool_name": "sky_watch",
        "api_name": "now",
        "tool_input": '{"is_id": "Oslo"}',
        "strip": "truncate",
        "toolbench_key": "s3cret",
    }
    assert step.observation[0]["content"] == '{"degrees": 17.5}' and len(step.info["evidence"]) == 1
    parameters = environment.reset(0, 0).tools[0]["function"]["parameters"]
    assert (list(parameters["properties"]), parameters["required"]) == (["is_id", "get_3_days"], ["is_id"])
    assert (environment.replay_safe, environment.snapshot(), environment.helper_roles()) == (False, None, ("judge",))


def test_a_busy_server_is_asked_again(data):
    with server(BUSY, {"error": "Rate limit per minute error...", "response": ""}, WARM) as stub:
        assert look(data, stub).info["evidence"] and len(stub.requests) == 3


def test_an_api_that_repeats_the_words_of_a_rate_limit_does_not_fail_the_episode(data):
    limit = {"error": "Too many requests error...", "response": "No town is called Too many requests"}
    with server(limit) as stub:
        step = look(data, stub, call(WEATHER, is_id="Too many requests"))
    assert step.observation[0]["content"].startswith("Error: Too many") and len(stub.requests) == 1


def test_text_that_toolbenchs_server_would_run_as_python_is_not_sent(data):
    with server(WARM) as stub:
        for arguments in ({"is_id": '" + str(1) + "'}, {"is_id": "\\", "b": "+ str(1))#"}, {"str(1), is_id": "Oslo"}):
            step = look(data, stub, call(WEATHER, **arguments))
            assert "plain name" in step.observation[0]["content"] and not stub.requests
        assert look(data, stub, call(WEATHER, is_id="L'Haÿ", near=['"Paris"'])).info["evidence"]


def test_a_server_that_stays_busy_is_no_loss(data):
    with server(*[BUSY] * TRIES) as stub, pytest.raises(RunError, match="HTTP 429, 3 times"):
        look(data, stub)
    assert len(stub.requests) == TRIES


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((500, {}), "HTTP 500"),
        ((307, {"Location": "/elsewhere"}), "HTTP 307"),
        ("<html>", "not JSON with"),
        (drip, "no whole reply in env.timeout=1 seconds"),
    ],
)
def test_a_failed_call_is_not_sent_twice_and_is_a_fault_only_if_the_server_fails_any_call(data, reply, words):
    timeout = 1 if reply is drip else 15
    with server(reply, reply) as broken, pytest.raises(RunError, match=words):
        look(data, broken, timeout=timeout)
    with server(reply, {"error": "There is no such tool.", "response": ""}) as working:
        step = look(data, working, timeout=timeout)
    assert words in step.observation[0]["content"]
    assert (step.done, step.info["evidence"]) == (False, [])
    for stub in (broken, working):
        assert [body["tool_name"] for _, body in stub.requests] == ["sky_watch", "no_such_tool"]


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ({"error": "Bad key s3cret", "response": ""}, "Error: Bad key [key]"),
        ({"error": "", "response": "a" * 99}, f"{'a' * 20}..."),
        ({"error": "", "response": "a" * MOST_BYTES}, "Error: The response is too "),
    ],
    ids=["key", "long", "huge"],
)
def test_a_reply_is_shown_without_the_key_and_within_the_limits(data, reply, shown):
    with server(reply) as stub:
        assert look(data, stub, max_characters=20).observation[0]["content"].removesuffix("...") == shown.rstrip(".")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"key": "s3cret-itself"}, "name of an environment variable"),
        ({"key": "UNSET_KEY"}, "that is set"),
        ({"url": "http://me:s3cret@127.0.0.1/"}, "no password"),
        ({"data": None}, "needs env.data"),
        ({"reward": "facts"}, "needs recordings"),
    ],
)
def test_a_bad_key_is_refused_and_no_secret_is_repeated(data, keys, words):
    with server() as stub, pytest.raises(InputError, match=words) as refusal:
        ToolBench(**{"data": data, "url": stub.url} | keys)
    assert "s3cret" not in str(refusal.value)

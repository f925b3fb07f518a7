"""Responses, refusals and rate limits as real servers send them."""

import asyncio
import json
import selectors

import pytest
from aiohttp import web

from counterturn.actors.llm import rate_limits
from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.openai import UrlModel
from counterturn.actors.llm.protocol import ChatRequest
from counterturn.actors.llm.roles import Role, RoleGroup
from counterturn.actors.sandbox.llm_gateway import Gateway
from counterturn.envs.core.errors import HelperError, UnusableReply
from counterturn.envs.core.llm import LLMChannel

from support.simulators import simulator

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


class Clock(selectors.DefaultSelector):
    """Jumps to the event loop's next timer in place of waiting for it."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(0)


def answer(content="Fine.", reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": reason}
    return 200, {}, json.dumps({"choices": [choice], "usage": usage})


def error(status, message, headers=None, **more):
    return status, headers or {}, json.dumps({"error": {"message": message, **more}})


@pytest.fixture
def served(monkeypatch):
    """Runs a helper in simulated time, where `server(body, seconds)` stands in for the network."""

    def run(server, calls=1, request=None, scenario=None, **keys):
        clock, run.bodies = Clock(), []
        loop = asyncio.SelectorEventLoop(clock)
        loop.time = lambda: clock.now

        async def post(_, body):
            run.bodies.append(body)
            return server(body, clock.now)

        async def main():
            await (helper := LLMServer()).start(
                RoleGroup({"llm.user": Role(model="m", url="http://localhost", **keys)}), None
            )
            question = ChatRequest(
                role="llm.user", request={"messages": MESSAGES} | (request or {}), episode="", seed=0
            )
            try:
                if scenario:
                    return await scenario(helper, question)
                return [await helper.complete(question) for _ in range(calls)][-1].message
            finally:
                run.seconds = clock.now
                await helper.close()

        monkeypatch.setattr(UrlModel, "_post", post)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(main())

    return run


@pytest.mark.parametrize(
    "response",
    [
        answer([{"type": "text", "text": "Fi"}, {"type": "text", "text": "ne."}]),
        answer([{"type": "thinking", "thinking": [{"type": "text", "text": "7"}]}, {"type": "text", "text": "Fine."}]),
        answer([{"type": "reasoning", "text": "The secret is 7."}, {"type": "output_text", "text": "Fine."}]),
        answer(reasoning_content="The secret is 7.", tool_calls=[]),
        answer("<thought>The secret is 7.</thought>Fine.", None, {"prompt_tokens": "7", "completion_tokens": None}),
    ],
)
def test_content_is_read_in_each_form_without_its_reasoning(served, response):
    assert served(lambda *_: response, retries=0) == {"role": "assistant", "content": "Fine."}


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [{"function": {"name": "look", "arguments": {}}}]},
        {"tool_calls": [{"id": 7, "function": {"name": "look", "arguments": ""}}], "reasoning_content": "Secret."},
        {"function_call": {"name": "look", "arguments": None}},
    ],
)
def test_a_tool_call_is_brought_into_openais_form(served, fields):
    message = served(lambda *_: answer(None, **fields), retries=0)
    (call,) = message.pop("tool_calls")
    assert (type(call["id"]), call["function"]) == (str, {"name": "look", "arguments": "{}"})
    assert message == {"role": "assistant", "content": ""}


def test_a_model_that_only_reasoned_is_told_so(served):
    message = served(lambda body, _: answer("Fine." if len(body["messages"]) > 2 else None, reasoning="Secret."))
    assert message["content"] == "Fine."
    assert "was empty" in served.bodies[1]["messages"][-1]["content"]


def test_what_a_reasoning_model_refuses_is_left_out_from_then_on(served, capsys):
    def server(body, _):
        if "temperature" in body:
            return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        if "stop" in body:
            return error(400, "Unsupported parameter: 'stop' is not supported with this model.")
        if body["messages"][0]["role"] == "system":
            return error(400, "Unsupported value: 'messages[0].role' does not support 'system' with this model.")
        return answer()

    served(server, calls=3, request={"temperature": 0, "stop": "\n", "max_completion_tokens": 9}, retries=0)
    sent = {"messages": [{"role": "user", "content": "Be brief.\n\nHello"}], "max_completion_tokens": 9, "model": "m"}
    assert served.bodies[3:] == [sent] * 3
    assert capsys.readouterr().err.count("refuses temperature") == 1


def test_a_server_that_knows_only_max_tokens_still_gets_the_limit(served):
    refused = error(422, "[{'type': 'extra_forbidden', 'loc': ('body', 'max_completion_tokens')}]")
    served(lambda body, _: refused if "max_completion_tokens" in body else answer(), max_tokens=9, temperature=0)
    assert served.bodies[-1] == {"messages": MESSAGES, "model": "m", "max_tokens": 9, "temperature": 0}


def test_a_field_of_extra_is_never_left_out(served):
    with pytest.raises(HelperError, match="HTTP 400"):
        served(
            lambda *_: error(400, "temperature is not supported"), request={"temperature": 1}, extra={"temperature": 0}
        )
    assert [body["temperature"] for body in served.bodies] == [0]


@pytest.mark.parametrize(
    "cut",
    [
        answer(None, "length"),
        answer("<think>Let me", "length"),
        answer("Fi", "length", {"completion_tokens_details": {"reasoning_tokens": 767}}),
    ],
)
def test_reasoning_lifts_an_environments_token_limit_but_not_the_users(served, cut):
    def server(body, _):
        return cut if "max_completion_tokens" in body else answer()

    assert served(server, calls=2, request={"max_completion_tokens": 768}, retries=0)["content"] == "Fine."
    assert len(served.bodies) == 3
    with pytest.raises(UnusableReply, match=r"raise llm\.user\.max_tokens"):
        served(lambda *_: answer(None, "length"), max_tokens=9)
    assert {body["max_completion_tokens"] for body in served.bodies} == {9}


@pytest.mark.parametrize(
    "limit",
    [
        error(429, "Rate limit reached for requests", code="rate_limit_exceeded"),
        error(429, "Slow down.", {"Retry-After": "1"}),
        error(429, "You exceeded your current quota, please check your plan and billing details.", retryDelay="26s"),
        error(529, "Overloaded"),
        error(503, "The model is overloaded. Please try again later."),
    ],
)
def test_a_rate_limit_of_minutes_is_waited_out_under_the_defaults(served, limit):
    assert served(lambda _, seconds: limit if seconds < 240 else answer())["content"] == "Fine."
    assert len(served.bodies) < 30


@pytest.mark.parametrize(
    ("response", "most_seconds"),
    [
        (error(429, "You exceeded your current quota.", code="insufficient_quota"), 0),
        (error(429, "Quota exceeded.", quotaId="GenerateRequestsPerDayPerProjectPerModel", retryDelay="36s"), 0),
        (error(429, "Request too large for the limit on tokens per min."), 0),
        (error(502, "Bad gateway"), 15),
        (answer("Fi", "abort"), 15),
        (error(429, "Slow down."), 330),
    ],
)
def test_a_spent_quota_or_a_server_that_is_down_ends_the_call_and_blames_no_policy(served, response, most_seconds):
    with pytest.raises(HelperError) as raised:
        served(lambda *_: response)
    assert type(raised.value) is HelperError
    assert served.seconds <= most_seconds


def test_once_a_rate_limit_has_lasted_later_calls_do_not_wait_for_it_again(served):
    async def scenario(helper, question):
        for _ in range(10):
            with pytest.raises(HelperError, match="HTTP 429"):
                await helper.complete(question)

    served(lambda *_: error(429, "Slow down."), scenario=scenario)
    assert 300 <= served.seconds <= 330


def test_a_deadline_stands_still_for_a_rate_limit_and_for_nothing_else(served):
    async def step(helper, question):
        async with asyncio.timeout(3) as deadline:
            calls = (helper.complete(question) for _ in range(2))
            await asyncio.gather(
                *(
                    rate_limits.with_deadline_extended(deadline, call, lambda: helper.rate_limited(None))
                    for call in calls
                )
            )
            return deadline.when() - asyncio.get_running_loop().time()

    assert 0 < served(lambda _, seconds: error(429, "") if seconds < 200 else answer(), scenario=step) <= 3
    with pytest.raises(TimeoutError):
        served(lambda *_: error(502, ""), scenario=step)


@pytest.mark.parametrize(
    "response",
    [
        answer(" "),
        answer(None, refusal="I cannot help with that."),
        answer("Fi", "content_filter"),
        error(400, "The response was filtered.", code="content_filter"),
        error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        error(400, "'max_completion_tokens' is not allowed: this model's maximum context length is 8 tokens."),
    ],
)
def test_what_a_policys_text_can_cause_is_an_unusable_reply(served, response):
    with pytest.raises(UnusableReply):
        served(lambda *_: response)


def test_an_error_in_a_200_is_read_and_an_unusable_reply_keeps_its_class_over_http(monkeypatch):
    async def run():
        await (helper := LLMServer()).start(RoleGroup({"llm.user": Role(model="m", url=server.url, retries=0)}), None)
        await (gateway := Gateway(["llm.user"], helper.complete)).open()
        line = LLMChannel(gateway.connect("", 0, False).url, ["user"])
        for _ in range(2):
            with pytest.raises(UnusableReply, match="was empty"):
                await line.complete_async("user", {"messages": MESSAGES})
        await gateway.close()
        await helper.close()

    monkeypatch.setattr(rate_limits, "FIRST_PAUSE", 0.001)
    replies = iter([web.json_response({"error": {"code": 429, "message": "Rate limited upstream."}}), " "])
    with simulator(lambda _: next(replies)) as server:
        asyncio.run(run())

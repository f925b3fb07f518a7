"""A role's actor and the gateway, against a scripted server and with real local models."""

import asyncio
import contextlib
import time
from email.utils import formatdate

import openai
import pytest
from aiohttp import web

from counterturn.actors.llm import rate_limits
from counterturn.actors.llm.actor import LLMServer
from counterturn.actors.llm.protocol import ChatRequest
from counterturn.actors.llm.roles import Role, RoleGroup
from counterturn.actors.sandbox.llm_gateway import Gateway
from counterturn.cluster.config.llm_section import engine_options
from counterturn.cluster.config.parse import MODELS
from counterturn.envs import HelperLLM, InputError
from counterturn.envs.core.errors import HelperError

from support.simulators import simulator

HELLO = [{"role": "user", "content": "Hello"}]
KEY = "sk-secret-1234"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(rate_limits, "FIRST_PAUSE", 0.001)


@contextlib.asynccontextmanager
async def playing(**keys):
    actor, role = LLMServer(), Role(**{"model": "scripted"} | keys)
    await actor.start(cast := RoleGroup({"llm.user": role}), engine_options(cast, "cpu", 1))
    try:
        yield actor
    finally:
        await actor.close()


def question(seed=0, wants_json=False, **request):
    return ChatRequest(
        role="llm.user", request={"messages": HELLO} | request, episode="e", seed=seed, wants_json=wants_json
    )


def ask(server, asked=None, **keys):
    async def run():
        async with playing(url=server.url, **keys) as actor:
            return (await actor.complete(asked or question())).message["content"], actor.work["llm.user"]

    return asyncio.run(run())


TROUBLES = {
    "HTTP 408": lambda: web.Response(status=408),
    "HTTP 503": lambda: web.Response(status=503),
    "empty": lambda: " ",
    "was empty": lambda: "<think>It never ends",
    "no chat completion": lambda: web.Response(text="<html>"),
    "was no chat completion": lambda: web.json_response({"choices": []}),
    "deadline": lambda: asyncio.sleep(600),
}


@pytest.mark.parametrize("cause", TROUBLES)
def test_a_bad_answer_is_tried_again_and_then_fails(cause):
    # A reply that never comes misses any deadline, and only the good one needs time to arrive.
    short, long = (0.01, 2) if cause == "deadline" else (120, 120)
    failure = pytest.raises(HelperError, match=f"llm.user gave no usable reply in 2 tries: .*{cause}")
    with simulator(lambda _: TROUBLES[cause]()) as server, failure:
        ask(server, retries=1, deadline=short)
    with simulator(lambda _: "fine" if len(server.requests) == 2 else TROUBLES[cause]()) as server:
        assert ask(server, retries=1, deadline=long)[0] == "fine"


@pytest.mark.parametrize("header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_no_try_comes_before_retry_after(header):
    times = []

    def reply(_):
        times.append(time.time())
        return web.Response(status=429, headers={"Retry-After": header()}) if len(times) == 1 else "fine"

    with simulator(reply) as server:
        assert ask(server) == ("fine", 10)
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (401, {}),
        (400, {}),
        (307, {"Location": "/v1/chat/completions"}),
        (429, {"Retry-After": "9999"}),
        (429, {"retry-after-ms": "601000"}),
    ],
)
def test_a_lasting_refusal_is_not_tried_again_and_does_not_repeat_the_key(monkeypatch, status, headers):
    monkeypatch.setenv("TEST_KEY", KEY)
    with simulator(lambda _: web.Response(status=status, headers=headers, text=f"Wrong key {KEY}")) as server:
        with pytest.raises(HelperError, match=rf"HTTP {status}.*Wrong key \[key\]"):
            ask(server, key="TEST_KEY")
        assert len(server.requests) == 1 and server.keys == {f"Bearer {KEY}"}


def test_only_a_key_that_the_recipe_names_is_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with simulator(lambda _: "<think>The secret is 7.</think> Fine.") as server:
        asked = question(temperature=0.7, max_completion_tokens=9)
        assert ask(server, asked, temperature=0, extra={"seed": 5})[0] == "Fine."
        with pytest.raises(InputError, match="key names is not set"):
            ask(server, key="NO_SUCH_KEY")
    sent = {"messages": HELLO, "model": "scripted", "temperature": 0, "max_completion_tokens": 9, "seed": 5}
    assert server.keys == {None} and server.requests == [sent]


def test_a_reply_without_json_is_a_failed_try_whose_tokens_count():
    with simulator(lambda _: ["{no", 'So:\n```json\n{"a": 1}\n```'][len(server.requests) - 1]) as server:
        text, tokens = ask(server, question(wants_json=True))
    assert '{"a": 1}' in text and tokens == 20


def test_no_more_calls_are_in_flight_than_the_limit():
    async def reply(_):
        while server.most_busy < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        return "fine"

    async def run():
        async with playing(url=server.url, concurrency=3) as actor:
            await asyncio.gather(*(actor.complete(question()) for _ in range(12)))

    with simulator(reply) as server:
        asyncio.run(run())
    assert (server.most_busy, len(server.requests)) == (3, 12)


def test_a_local_model_is_seeded_counts_its_tokens_and_refuses_what_it_cannot_read():
    async def run():
        async with playing(model=str(MODELS / "starter"), max_tokens=6, max_context=64, temperature=3) as actor:
            first, again, other = await asyncio.gather(*(actor.complete(question(seed)) for seed in (1, 1, 2)))
            assert first == again != other and 0 < first.completion_tokens <= 6
            assert actor.work["llm.user"] == sum(
                reply.prompt_tokens + reply.completion_tokens for reply in (first, again, other)
            )
            for content, cause in (("cat " * 99, "max_context=64"), ([{"type": "image_url"}], "image")):
                with pytest.raises(HelperError, match=f"in 1 try: .*{cause}"):
                    await actor.complete(question(messages=[{"role": "user", "content": content}]))

    asyncio.run(run())


def test_a_local_models_reply_that_a_stop_string_ends_is_not_reported_as_cut_short():
    async def run():
        async with playing(model=str(MODELS / "starter"), max_tokens=4, temperature=0) as actor:
            cut = await actor.complete(question())
            return cut, await actor.complete(question(stop=cut.message["content"][2:]))

    cut, stopped = asyncio.run(run())
    assert (cut.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert stopped.message["content"] == cut.message["content"][:2].strip()


def test_openais_own_client_is_served_and_a_failure_is_its_episodes_alone():
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def reply(request):
        text = request["messages"][0]["content"]
        return {"Hello": "Hi.", "tool": {"content": None, "tool_calls": [call]}}.get(text, web.Response(status=400))

    async def run():
        async with playing(url=server.url) as actor:
            gateway = Gateway(["llm.user"], actor.complete)
            await gateway.open()
            good, bad = (gateway.connect(name, 0, False) for name in ("good", "bad"))

            def create(line, text="Hello", **more):
                client = openai.AsyncOpenAI(base_url=HelperLLM(line, "user").base_url(), api_key="any")
                return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **more)

            for text in ("wrong", "Hello"):
                with pytest.raises(openai.APIStatusError, match="HTTP 400"):
                    await create(bad, text)
            assert len(server.requests) == 1
            assert (await create(good)).usage.total_tokens == 10
            assert (await create(good, "tool")).choices[0].message.tool_calls[0].function.name == "look"
            pieces = [chunk.choices[0].delta.content or "" async for chunk in await create(good, stream=True)]
            assert "".join(pieces) == "Hi."
            assert (
                bad.failure and not good.failure and [reply["content"] for reply in good.replies] == ["Hi.", "", "Hi."]
            )
            gateway.disconnect(good)
            with pytest.raises(openai.NotFoundError):
                await create(good)
            await gateway.close()

    with simulator(reply) as server:
        asyncio.run(run())

"""The replies, streams and errors of the three APIs, as the official SDKs read them."""

import asyncio
import json

import openai
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from counterturn.envs import InputError
from counterturn.envs.agent.apis.routes import Apis
from counterturn.envs.core.protocol import Rewriting
from counterturn.learner.chat.tool_calls import calling

from support.api_server import ACTIONS, CALLS, HELLO, PLAIN, THOUGHTFUL, USAGE, play, read
from support.conversations import CONVERSATIONS, PATHS, TOOLS, user

TYPES = {
    "chat/completions": (ChatCompletion, ChatCompletionChunk),
    "responses": (Response, ResponseStreamEvent),
    "messages": (Message, RawMessageStreamEvent),
}


def answered(path, action, **body):
    api = Apis().at(path)
    request = api.read(HELLO[path] | {"model": "mine"} | body)
    return request, api.respond(request, {"usage": USAGE} | action).text


def validated(kind, text):
    """The SDKs do not validate what they are sent, so this does."""
    return TypeAdapter(kind).validate_json(text, strict=True)


@pytest.mark.parametrize("path", PATHS)
def test_each_reply_and_event_is_valid_by_the_sdks_own_types(path):
    whole, event = map(TypeAdapter, TYPES[path])
    for action in ACTIONS:
        request, text = answered(path, action)
        reply = whole.validate_json(text, strict=True)
        assert (reply.id, reply.model) == (request.reply_id, "mine")
        names = ("prompt", "completion") if path == "chat/completions" else ("input", "output")
        assert [getattr(reply.usage, f"{name}_tokens") for name in names] == [7, 3]

        request, text = answered(path, action, stream=True, stream_options={"include_usage": True})
        assert request.reply_id in text
        for lines in text.removesuffix("data: [DONE]\n\n").removesuffix("\n\n").split("\n\n"):
            fields = dict(line.split(": ", 1) for line in lines.splitlines())
            assert getattr(event.validate_json(fields["data"], strict=True), "type", None) == fields.get("event")


@pytest.mark.parametrize(
    ("path", "end", "expected"),
    [
        ("chat/completions", lambda own: own["choices"][0]["finish_reason"], "tool_calls tool_calls stop stop length"),
        ("responses", lambda own: own["status"], "completed completed completed completed incomplete"),
        ("messages", lambda own: own["stop_reason"], "tool_use tool_use end_turn end_turn max_tokens"),
    ],
)
def test_a_reply_says_why_it_ended(path, end, expected):
    assert [end(json.loads(answered(path, action)[1])) for action in ACTIONS] == expected.split()


@pytest.mark.parametrize("usage", [True, False])
def test_a_chat_stream_ends_with_the_usage_only_if_that_is_asked_for(usage):
    _, text = answered("chat/completions", PLAIN, stream=True, stream_options={"include_usage": usage})
    assert ('"choices": [], "usage": {"prompt_tokens": 7' in text) == ("prompt_tokens" in text) == usage


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_is_the_same_in_every_api_and_each_echo_is_an_append(name, stream):
    server, heard = play(lambda *both: CONVERSATIONS[name](*both, stream=stream), THOUGHTFUL, PLAIN, PLAIN)
    assert heard == [("Hm.", "Wait.", CALLS), ("", "Done.", []), ("", "Done.", [])]
    results = [
        {"role": "tool", "content": text, "tool_call_id": f"call_0_{index}"}
        for index, text in enumerate(["tac", "ïnü"])
    ]
    expected = [{"role": "system", "content": "Be brief."}, user("Cat?"), THOUGHTFUL, *results, PLAIN, user("Go on.")]
    # Templates write keys in the order in which they come.
    assert json.dumps([server.requests[-1].messages, server.requests[-1].tools]) == json.dumps([expected, TOOLS])
    assert [(type(step) is Rewriting, step.observation) for step in server.steps()] == [
        (False, results),
        (False, [user("Go on.")]),
    ]


def test_a_responses_stream_builds_each_item_from_its_deltas():
    async def agent(client, _):
        async with client.responses.stream(model="any", **HELLO["responses"]) as stream:
            return [event async for event in stream]

    _, events = play(agent, THOUGHTFUL)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [
        (event.output_index, getattr(event, "snapshot", event.delta)) for event in events if "delta" in event.type
    ]
    arguments = [json.dumps(arguments) for _, arguments in CALLS]
    assert deltas == [(0, "Hm."), (0, "Hm."), (1, "Wait."), (2, arguments[0]), (3, arguments[1])]


def test_instructions_do_not_carry_over_and_an_older_response_can_be_continued():
    async def agent(client, _):
        first = await client.responses.create(model="any", instructions="Be brief.", input="One")
        for text in ("Two", "Three"):
            await client.responses.create(model="any", input=text, previous_response_id=first.id)

    server, _ = play(agent, PLAIN, PLAIN, PLAIN)
    assert server.requests[-1].messages == [user("One"), PLAIN, user("Three")]


def test_only_the_same_episodes_stored_responses_can_be_named():
    mine, other = Apis().at("responses"), Apis().at("responses")
    for api, store in ((mine, False), (other, True)):
        response = json.loads(api.respond(api.read({"input": "Hi", "store": store}), PLAIN | {"usage": USAGE}).text)
        for body in ({"previous_response_id": response["id"]}, {"input": [{"id": response["output"][0]["id"]}]}):
            with pytest.raises(InputError, match="This episode has stored no"):
                mine.read(body)


def test_two_replies_in_a_row_stay_two_messages():
    items = [user("Hi"), PLAIN, PLAIN, user("Well?")]
    assert read("responses", input=items).messages == items


def test_anthropics_thinking_is_returned_only_when_it_is_on():
    for thinking in (None, {"type": "disabled"}):
        reply = validated(Message, answered("messages", THOUGHTFUL, thinking=thinking)[1])
        assert [block.type for block in reply.content] == ["text", "tool_use", "tool_use"]


def test_a_reply_is_cut_at_the_earliest_stop_sequence_outside_the_reasoning():
    action = calling("<think>A: B:</think>One B: two A: three", CALLS, 0)
    reply = validated(Message, answered("messages", action, stop_sequences=["A:", "B:"], thinking=None)[1])
    assert [block.text for block in reply.content] == ["One "]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "B:")
    (choice,) = validated(ChatCompletion, answered("chat/completions", action, stop="A:")[1]).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("One B: two ", None, "stop")


def test_anthropics_results_come_before_the_text_beside_them_and_show_their_errors():
    def result(text):
        return {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "text", "text": text}],
            "is_error": True,
        }

    blocks = [result("No such word."), result("Error 7."), {"type": "text", "text": "Try again."}]
    seen = [(own["role"], own["content"]) for own in read("messages", messages=[user(blocks)]).messages]
    assert seen == [("tool", "Error: No such word."), ("tool", "Error 7."), ("user", "Try again.")]


def test_another_servers_call_with_broken_arguments_stays_text_in_messages():
    action = PLAIN | {"tool_calls": [{"function": {"name": "look_up", "arguments": "[1"}}]}
    reply = validated(Message, answered("messages", action)[1])
    assert reply.stop_reason == "end_turn"
    assert reply.content[0].text == 'Done.<tool_call>{"name": "look_up", "arguments": "[1"}</tool_call>'


def test_errors_and_the_list_of_models_have_each_sdks_own_shape():
    async def agent(client, claude):
        asked = {"model": "any", "messages": [user("Hi")]}
        calls = [
            client.chat.completions.create(**asked),
            client.responses.create(model="any", input="Hi"),
            claude.messages.create(**asked, max_tokens=9),
            client.embeddings.create(model="any", input="Hi"),
            claude.messages.batches.create(requests=[]),
        ]
        listed = [await own.models.with_raw_response.list() for own in (client, claude)]
        return await asyncio.gather(*calls, return_exceptions=True), [own.http_response.json() for own in listed]

    _, (errors, pages) = play(agent)
    assert [type(error).__name__ for error in errors] == ["BadRequestError"] * 3 + ["NotFoundError"] * 2
    for error in errors:
        if isinstance(error, openai.APIError):
            validated(ErrorObject, json.dumps(error.body))
        else:
            validated(ErrorResponse, error.response.text)
    assert [error.response.json()["error"]["code"] for error in errors[:3]] == ["context_length_exceeded"] * 3
    for kind, page in zip((Model, ModelInfo), pages, strict=True):
        assert [validated(kind, json.dumps(model)).id for model in page["data"]] == ["policy"]

"""The three APIs, as the official SDKs call them over loopback. A script stands in for the policy."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from counterturn.envs import Constraint, InputError
from counterturn.envs.agent.apis.routes import Apis
from counterturn.envs.agent.joining import next_step
from counterturn.envs.core.protocol import Rewriting
from counterturn.envs.toolkit.completions import listen
from counterturn.learner.chat.tool_calls import calling

from support.conversations import CONVERSATIONS, FUNCTION, PATHS, SCHEMA, TOOLS, user

CALLS = [("look_up", {"word": "cat"}), ("look_up", {"word": "ünï"})]
THOUGHTFUL = calling("<think>\nHm.\n</think>\n\nWait.", CALLS, 0)
PLAIN = {"role": "assistant", "content": "Done."}
USAGE = {"context": 7, "action": 3, "cut": False}
ACTIONS = [
    THOUGHTFUL,
    calling("", CALLS[:1], 1),
    PLAIN,
    {"role": "assistant", "content": ""},
    {"role": "assistant", "content": "<think>Still", "usage": USAGE | {"cut": True}},
]
HELLO = {
    "chat/completions": {"messages": [user("Hello")], "tools": TOOLS},
    "responses": {"input": "Hello", "tools": [{"type": "function", **FUNCTION}], "reasoning": {"summary": "auto"}},
    "messages": {
        "messages": [user("Hello")],
        "tools": [{"name": "look_up", "description": FUNCTION["description"], "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
    },
}
TYPES = {
    "chat/completions": (ChatCompletion, ChatCompletionChunk),
    "responses": (Response, ResponseStreamEvent),
    "messages": (Message, RawMessageStreamEvent),
}


class Server:
    """Answers each call with the next of its actions, and with the overflow once it has none left."""

    def __init__(self, actions):
        self.apis = Apis()
        self.actions = [{"usage": USAGE} | action for action in actions]
        self.requests = []

    async def serve(self, call):
        path = call.match_info["path"]
        if listing := self.apis.listing(path):
            return listing
        api = self.apis.at(path)
        try:
            self.requests.append(request := api.read(await call.json()))
        except InputError as error:
            return api.refuse(str(error))
        if len(self.requests) > len(self.actions):
            return api.overflow("Too long.")
        return api.respond(request, self.actions[len(self.requests) - 1])

    def steps(self):
        triples = zip(self.requests, self.actions, self.requests[1:], strict=False)
        return [next_step(*triple, concurrent=False) for triple in triples]


@asynccontextmanager
async def clients(server):
    runner, url = await listen("/v1/{path:.*}", server.serve)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        made = []
        for sdk, kind, base in ((openai, openai.AsyncOpenAI, f"{url}/v1"), (anthropic, anthropic.AsyncAnthropic, url)):
            http = sdk.DefaultAsyncHttpxClient(trust_env=False, verify=False)
            made.append(await stack.enter_async_context(kind(base_url=base, api_key="unused", http_client=http)))
        yield made


def play(agent, *actions):
    """Runs `agent(openai_client, anthropic_client)`, and returns the server and the agent's result."""
    server = Server(actions)

    async def run():
        async with clients(server) as both:
            return await agent(*both)

    return server, asyncio.run(run())


def read(path, **body):
    return Apis().at(path).read(HELLO[path] | body)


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


class Answer(BaseModel):
    city: str


def test_each_sdks_parse_gets_its_type_and_the_policy_is_told_the_schema():
    async def agent(client, claude):
        asked = {"model": "any", "messages": [user("Where?")]}
        return [
            (await client.chat.completions.parse(**asked, response_format=Answer)).choices[0].message.parsed,
            (await client.responses.parse(model="any", input="Where?", text_format=Answer)).output_parsed,
            (await claude.messages.parse(**asked, max_tokens=9, output_format=Answer)).parsed_output,
        ]

    server, parsed = play(agent, *[{"role": "assistant", "content": '<think>Hm.</think>\n{"city": "Lima"}'}] * 3)
    assert parsed == [Answer(city="Lima")] * 3
    for request in server.requests:
        system, question = request.messages
        assert (system["role"], question) == ("system", user("Where?"))
        assert request.constraint.schema["required"] == ["city"]
        assert json.loads(system["content"].splitlines()[-1]) == request.constraint.schema


def asking(messages, schema=None):
    form = schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "description": "A word."}}
    return read("chat/completions", messages=messages, response_format=form)


def test_a_schema_that_comes_stays_or_goes_breaks_no_append():
    messages = [{"role": "system", "content": "Be brief."}, user("One")]
    last = asking(messages)
    observations = []
    for schema, role in ((SCHEMA, "user"), (SCHEMA, "user"), (None, "tool")):
        messages = [*messages, PLAIN, {"role": role, "content": "More."}]
        step = next_step(last, PLAIN, last := asking(messages, schema), concurrent=False)
        assert not isinstance(step, Rewriting)
        observations.append([message["content"] for message in step.observation])
    (came,), stayed, went = observations
    assert came.startswith("More.\n\nA word.\n")
    assert came.endswith(json.dumps(SCHEMA))
    assert (stayed, went) == (["More."], ["More.", "Your answer need no longer be JSON."])


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]], ids=["added", "extended"])
def test_a_rewritten_history_has_the_schema_in_its_system_prompt(system):
    request = asking([*system, user("Other"), PLAIN, user("Two")], SCHEMA)
    step = next_step(asking([user("One")], SCHEMA), PLAIN, request, concurrent=False)
    assert (step.history[1:], step.observation) == ([user("Other"), PLAIN], [user("Two")])
    assert step.history[0]["content"].startswith("Be brief.\n\nA word." if system else "A word.")


def test_what_follows_a_reworded_reply_is_its_observation_even_if_both_were_said_before():
    exchange = [{"role": "assistant", "content": "I called the tool."}, user("It said no.")]
    last, request = (asking([user("One"), *exchange * times]) for times in (1, 2))
    assert next_step(last, PLAIN, request, concurrent=False).observation == exchange[1:]


NAMED = {"type": "function", "name": "look_up"}
NESTED = {"type": "function", "function": {"name": "look_up"}}


@pytest.mark.parametrize(
    ("bodies", "constraint", "tools"),
    [
        ([{}, {}, {}], None, TOOLS),
        ([{"tool_choice": own} for own in ("none", "none", {"type": "none"})], None, []),
        (
            [{"tool_choice": own} for own in ("required", "required", {"type": "any"})],
            Constraint(must_call=True),
            TOOLS,
        ),
        (
            [{"tool_choice": own} for own in (NESTED, NAMED, NAMED | {"type": "tool"})],
            Constraint(must_call=True, tool="look_up"),
            TOOLS,
        ),
        (
            [
                *[{"parallel_tool_calls": False}] * 2,
                {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            ],
            Constraint(single_call=True),
            TOOLS,
        ),
        (
            [
                {"response_format": {"type": "json_object"}},
                {"text": {"format": {"type": "json_object"}}},
                {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
            ],
            Constraint(schema={"type": "object"}),
            TOOLS,
        ),
        (
            [
                {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}},
                {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}},
                {"tools": []},
            ],
            None,
            [],
        ),
    ],
    ids=["auto", "none", "required", "named", "single", "json", "allowed"],
)
def test_each_apis_demand_gives_the_same_constraint(bodies, constraint, tools):
    first, *others = (read(path, **body) for path, body in zip(PATHS, bodies, strict=True))
    assert (first.constraint, first.tools) == (constraint, tools)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", {"n": 2}, "n must be 1"),
        ("chat/completions", {"messages": []}, "no messages"),
        ("chat/completions", {"stop": [""]}, "Stop sequences"),
        ("chat/completions", {"tool_choice": "required", "tools": []}, "no tools"),
        ("chat/completions", {"tool_choice": NESTED | {"function": {"name": "lookup"}}}, "Did you mean look_up"),
        ("chat/completions", {"response_format": {"type": "grammar"}}, "not served"),
        ("responses", {"input": [user([{"type": "input_image"}])]}, "text alone"),
        ("responses", {"input": [{"type": "computer_call"}]}, "computer_call"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"conversation": "conv_1"}, "without conversation"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "without logprobs"),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": [1]}}}, "must be a JSON object"),
        ("messages", {"messages": [user("Hi"), PLAIN]}, "cannot continue"),
        ("messages", {"messages": [user([{"type": "image"}])]}, "text alone"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "no thread"),
        ("messages", {"messages": [{"content": "Hi"}]}, "not in the form of Anthropic's"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(path, body, words):
    with pytest.raises(InputError, match=words):
        read(path, **body)


def with_one_value_replaced(value, wrong):
    yield wrong
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for inner in with_one_value_replaced(value[key], wrong):
            changed = value.copy()
            changed[key] = inner
            yield changed


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_a_wrong_value_anywhere_is_refused_or_answered_and_never_crashes(name):
    server, _ = play(lambda *both: CONVERSATIONS[name](*both, stream=False), THOUGHTFUL, PLAIN, PLAIN)
    (path,) = (path for path in PATHS if path.startswith(name))
    action = THOUGHTFUL | {"usage": USAGE}
    body = server.requests[-1].body | {"stream": True, "stream_options": {"include_usage": True}}
    for wrong in (None, 7, "\ud800", [7], {"a": 7}):
        for changed in with_one_value_replaced(body, wrong):
            api = Apis().at(path)
            try:
                request = api.read(changed)
            except InputError:
                continue
            texts = [value for message in request.messages for key, value in message.items() if key != "tool_calls"]
            assert all(isinstance(text, str) for text in texts), changed
            next_step(request, action, request, concurrent=False)
            assert api.respond(request, action).status == 200


def test_errors_and_the_list_of_models_have_each_sdks_own_shape():
    async def agent(client, claude):
        asked = {"model": "any", "messages": [user("Hi")]}
        calls = [
            client.chat.completions.create(**asked),
            client.responses.create(model="any", input="Hi"),
            claude.messages.create(**asked, max_tokens=9),
            client.embeddings.create(model="any", input="Hi"),
            claude.messages.count_tokens(**asked),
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

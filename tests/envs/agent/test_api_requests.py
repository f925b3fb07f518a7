"""What the three APIs make of a demand for a form, and of a request that cannot be served."""

import json

import pytest
from pydantic import BaseModel

from counterturn.envs import Constraint, InputError
from counterturn.envs.agent.apis.routes import Apis
from counterturn.envs.agent.joining import next_step
from counterturn.envs.core.protocol import Rewriting

from support.api_server import PLAIN, THOUGHTFUL, USAGE, play, read
from support.conversations import CONVERSATIONS, PATHS, SCHEMA, TOOLS, user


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

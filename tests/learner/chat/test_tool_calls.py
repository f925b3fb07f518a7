"""Tool calls and reasoning through the real models' chat templates, which TRL distributes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.credit import Probe
from counterturn.envs import Episode, Group, Turn
from counterturn.envs.core.speech import spoken
from counterturn.learner.chat.tool_calls import calling, for_template

from support.learning import assistant, user
from support.real_templates import chat_with, played, real_chat, sampled

TEMPLATES = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink"]
TYPES = {"code": "string", "note": "string", "count": "integer", "all": "boolean", "tags": "array"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "order", "description": "Orders.", "parameters": SCHEMA}}]
ARGUMENTS = {"code": "007", "note": '  two\n"lines" ü', "count": 7, "all": True, "tags": ["a", 1]}


def play(chat, text, observation, rerendered=False):
    """An episode after the policy sampled `text`, and the context that follows."""
    episode = Episode(prompt=[user("hello")], tools=TOOLS, rerendered=rerendered)
    first, action = chat.next_context(episode, []), [*chat.encode(text), chat.stops[0]]
    episode.turns.append(Turn(message=chat.message(action, TOOLS), suffix=first, action=action))
    episode.turns[0].observation = [observation]
    return episode, chat.next_context(episode, first + action)


@pytest.mark.parametrize("name", [*TEMPLATES, "llama3_1", "llama3_2"])
def test_a_call_as_the_template_writes_it_is_read_answered_and_probed(name):
    chat, answer = real_chat(name), {"role": "tool", "content": "Ordered."}
    written = Episode(prompt=[user("hello")], tools=TOOLS, turns=[Turn(message=calling("", [("order", ARGUMENTS)], 0))])
    chat.tokenize(written)
    text = chat.tokenizer.decode(written.turns[0].action[:-1])

    episode, context = play(chat, text, answer)
    (call,) = episode.turns[0].message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("order", ARGUMENTS)
    assert "order" not in episode.turns[0].message["content"]

    messages = [for_template(message) for message in episode.messages()]
    whole = chat.tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    appended, rerendered = (chat.tokenizer.decode(ids) for ids in (context, play(chat, text, answer, True)[1]))
    assert rerendered == whole
    assert appended.replace("<think>\n\n</think>\n\n", "") == whole.replace("<think>\n\n</think>\n\n", "")
    (probe,) = chat.probes(Group(episodes=[episode]), [Probe(episode=0, turn=0, contents=["Nothing."], text="P1")])
    assert chat.tokenizer.decode(probe.ids) == appended.replace("Ordered.", "Nothing.") + "P1"


@pytest.mark.parametrize(
    ("name", "start"), [("qwen3", "<think>\n"), ("qwen3_thinking_2507", ""), ("qwen3_5_think", "")]
)
def test_reasoning_is_marked_whoever_opened_it_and_holds_no_call(name, start):
    chat = real_chat(name)
    call = '<tool_call>{"name": "order"}</tool_call><tool_call><function=order></function></tool_call>'
    unclosed, _ = play(chat, f"{start}Perhaps {call}", user("Yes."))
    assert unclosed.turns[0].message == assistant(f"<think>\nPerhaps {call}")
    for rerendered in (False, True):
        episode, context = play(chat, f"{start}Perhaps {call}\n</think>\n\nA cat?", user("Yes."), rerendered)
        assert episode.turns[0].message == assistant(f"<think>\nPerhaps {call}\n</think>\n\nA cat?")
        assert ("Perhaps" in chat.tokenizer.decode(context)) != rerendered

    for message in (assistant("<think>\nHm.\n</think>\n\nA cat?"), assistant("A cat?") | {"reasoning_content": "Hm."}):
        transcript = Episode(prompt=[user("hello")], turns=[Turn(message=message)])
        chat.tokenize(transcript)
        assert chat.tokenizer.decode(transcript.turns[0].action) == f"{start}Hm.\n</think>\n\nA cat?<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_thinking_that_is_turned_off_is_closed_in_the_context(name):
    chat = real_chat(name, enable_thinking=False)
    episode, context = play(chat, "A cat?", user("Yes."))
    assert episode.turns[0].message == assistant("A cat?")
    assert chat.tokenizer.decode(context).endswith("Yes.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize("body", ['{"name": 3}', "[1]", '{"name": "a", "arguments": 1}', "{", "[" * 10**4])
def test_a_malformed_call_stays_text_beside_a_good_one(body):
    bad = f"<tool_call>{body}</tool_call>"
    episode, _ = play(real_chat("qwen2_5"), bad + '<tool_call>{"name": "order"}</tool_call>', user("Yes."))
    assert episode.turns[0].message == calling(bad, [("order", {})], 0)


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}, "123"),
        ({"properties": {"a": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}, 123),
        ({"properties": {"a": {"enum": ["123"]}}}, "123"),
        ({"properties": {"a": {}}}, "123"),
        (None, "123"),
    ],
)
def test_a_bare_value_stays_text_unless_its_schema_rules_that_out(parameters, value):
    text = "<tool_call><function=f><parameter=a>123</parameter></function></tool_call>"
    syntax = real_chat("qwen3_5_think").call_syntax
    assert syntax(text, [{"function": {"name": "f", "parameters": parameters}}]) == ("", [("f", {"a": value})])


PIECES = ["<tool_call>", "</tool_call>", "<function=order>", "</function>", "<parameter=count>", "</parameter>", "\n"]
PIECES += ['{"name": "order", "parameters": {"a": ', '"\\ud800"', "9" * 30, "NaN", "}}", "[", "x"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=12),
    st.sampled_from(["qwen3", "qwen3_6", "llama3_1", "mistral_medium_3_5"]),
)
def test_whatever_a_policy_writes_can_be_stored_and_rendered(pieces, name):
    syntax = real_chat(name).call_syntax
    for text in ("".join(pieces), PIECES[7] + "".join(pieces[:1]) + "}}", f'{PIECES[7]}"\\ud800"}}}}'):
        message = calling(*syntax(text, TOOLS), 0)
        group = Group(episodes=[Episode(prompt=[], turns=[Turn(message=message)])])
        assert Group.unpack(group.pack()) == group
        json.dumps(for_template(message), ensure_ascii=False).encode()


@pytest.mark.parametrize(("name", "lead"), [("qwen2_5", "assistant\n"), ("qwen3_5_think", "<think>\n\n</think>\n\n")])
def test_a_text_is_scored_as_a_reply_outside_the_reasoning(name, lead):
    episode, _ = play(chat := real_chat(name), "hello", user("Yes."))
    (text,) = chat.probes(Group(episodes=[episode]), [Probe(episode=0, turn=-1, text="P1", as_reply=True)])
    assert chat.tokenizer.decode(text.ids).endswith(f"{lead}P1") and list(text.ids[text.scored]) == chat.encode("P1")


def read_back(chat, arguments, parameters):
    """Returns the arguments that are read from a call as the template writes it, with every tag as a token."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    text = chat.tokenizer.decode(sampled(chat, calling("", [("f", arguments)], 0)))
    message = chat.message(chat.encode(text), tools)
    assert not spoken(message["content"]).strip()
    (call,) = message["tool_calls"]
    return json.loads(call["function"]["arguments"])


@pytest.mark.parametrize(("name", "word"), [("qwen3_coder", "null"), ("qwen3_5_think", "null"), ("qwen3_6", "None")])
def test_an_optional_text_gets_null_and_the_word_that_the_template_does_not_use_for_it(name, word):
    parameters = {"properties": {"city": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    for value in (None, word):
        assert read_back(real_chat(name), {"city": value}, parameters) == {"city": value}


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "string"}}}, "1"),
        ({"properties": {"a": {"allOf": [{"$ref": "#/$defs/A"}]}}, "$defs": {"A": {"type": "object"}}}, {"b": 1}),
        ({"$ref": "#/definitions/A", "definitions": {"A": {"properties": {"a": {"type": "integer"}}}}}, 1),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}, {"type": "string"}]}}}, "1"),
        ({"additionalProperties": {"type": "boolean"}}, True),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "1"),
        ({"properties": {"a": {"enum": ["1", 2]}}}, 2),
        ({"properties": {"a": {"type": "string", "nullable": True}}}, None),
        ({"properties": {"a": {"type": "str"}}}, "1"),
        ({"properties": {"a": {"type": "integer"}}}, None),
    ],
)
def test_a_bare_values_type_is_found_behind_references_and_combinations(parameters, value):
    assert read_back(real_chat("qwen3_5_think"), {"a": value}, parameters) == {"a": value}


WORDS = ["1", "true", "True", "{}", '"', "\\", "\n", " ", "é", "<think>", "</think>", "<tool_call>", "</tool_call>"]
WORDS += ["</parameter>", "</function>", "[TOOL_CALLS]"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=4).map("".join)
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), TEXTS)
VALUES = {
    "string": TEXTS,
    "integer": st.integers(),
    "number": st.floats(allow_nan=False, allow_infinity=False),
    "boolean": st.booleans(),
    "array": st.lists(SCALARS, max_size=2),
    "object": st.dictionaries(TEXTS, SCALARS, max_size=2),
}


@st.composite
def typed_values(draw):
    """Draws a schema, spelled in one of several ways, and a value of it."""
    kind = draw(st.sampled_from(list(VALUES)))
    schema = draw(st.sampled_from([{"type": kind}, {"$ref": f"#/$defs/{kind}"}]))
    optional = [{"anyOf": [schema, {"type": "null"}]}, {"oneOf": [{"type": "null"}, schema]}, {"type": [kind, "null"]}]
    schema = draw(st.sampled_from([schema, {"allOf": [schema]}, *optional]))
    return schema, draw(VALUES[kind] | st.none() if schema in optional else VALUES[kind])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "qwen3_coder", "llama3_1", "mistral_medium_3_5"])
@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(["a", "b c", "é"]), typed_values()))
def test_any_call_that_the_template_writes_is_read_back_equal(name, typed):
    parameters = {"properties": {key: schema for key, (schema, _) in typed.items()}}
    parameters["$defs"] = {kind: {"type": kind} for kind in VALUES}
    arguments = {key: value for key, (_, value) in typed.items()}
    assert json.dumps(read_back(real_chat(name), arguments, parameters)) == json.dumps(arguments)


def test_line_breaks_that_only_lay_out_a_call_are_no_part_of_its_values():
    chat = chat_with(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call><function="
        "{{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>"
        "{% endfor %}</function></tool_call>{% endfor %}<|end|>{% endfor %}"
    )
    parameters = {"properties": {"a": {"type": ["string", "null"]}, "b": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "order", "parameters": parameters}}]
    lines = "<tool_call> <function=order> <parameter=a> None </parameter> <parameter=b> Lima </parameter> </function>"
    action = [*chat.encode(f"{lines} </tool_call>".replace(" ", "\n")), chat.stops[0]]
    (call,) = chat.message(action, tools)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": None, "b": "Lima"}
    assert read_back(chat, {"b": "\nLima\n"}, parameters) == {"b": "\nLima\n"}


def test_a_list_of_calls_after_a_tag_is_read_and_answered_with_the_ids_that_the_template_demands():
    chat = chat_with(
        "{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') %}"
        "{{ raise_exception('Nine characters!') if id | length != 9 }}{% endfor %}{{ m.content }}{% if m.tool_calls %}"
        "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}<|end|>{% endfor %}"
    )
    message = calling("", [("order", ARGUMENTS), ("order", {})], 0)
    result = {"role": "tool", "content": "Ordered.", "tool_call_id": "call_0_0"}
    episode, context = played(chat, [user("?")], [(sampled(chat, message), [result])], TOOLS, rerender=True)
    assert episode.turns[0].message == message
    assert chat.tokenizer.decode(context).endswith("}]<|end|>Ordered.<|end|>")


def test_a_text_whose_default_is_null_gets_null():
    chat, schema = real_chat("qwen3_coder"), {"properties": {"word": {"type": "string", "default": None}}}
    message = calling("", [("look_up", {"word": None})], 0)
    assert chat.message(sampled(chat, message), [{"name": "look_up", "parameters": schema}]) == message

"""Grammars from constraints and real chat templates: what they allow is valid, and is read back as what was asked."""

import enum
import ipaddress
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import UUID4, BaseModel, ConfigDict, Field, SecretStr, WithJsonSchema

from counterturn.envs import Constraint
from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.speech import spoken
from counterturn.learner.chat.template import REASONING
from counterturn.learner.chat.tool_calls import calling

from support.grammars import accepts, random_reply
from support.real_templates import chat_with, real_chat
from support.templates import CALLING, NEWLINES


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **more}}


WORD = {"type": "string", "maxLength": 4}
ANSWER = closed(note=WORD, sure={"type": "boolean"})
PARAMETERS = {"get": closed(), "get_word": closed(word={"$ref": "#/$defs/word"}) | {"$defs": {"word": WORD}}}
TOOLS = [tool(name, parameters) for name, parameters in PARAMETERS.items()]
JSON_CALLS = ["qwen2_5", "qwen3", "llama3_1", "tekken_v3", "tekken_v11", "mistral_medium_3_5", "deepseekv3", "gptoss"]
TAGGED_CALLS = ["qwen3_5_think", "qwen3_coder", "glm4moe"]


def messages(chat, constraint, tools=(), count=6):
    grammar = chat.grammars.of(constraint, list(tools))
    return [chat.message(random_reply(chat, grammar, seed), list(tools)) for seed in range(count)]


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def said(chat, message):
    return chat._replies.write({"role": "assistant"} | message)


@pytest.mark.parametrize("family", [*JSON_CALLS, *TAGGED_CALLS, "smollm2", "deepseek_r1_distill", "gemma4", "phi3"])
def test_a_reply_under_a_schema_is_valid_json_after_any_reasoning(family):
    for message in messages(real_chat(family), Constraint(schema=ANSWER)):
        jsonschema.validate(json.loads(spoken(message["content"])), ANSWER)


@pytest.mark.parametrize("family", JSON_CALLS)
def test_a_required_call_is_read_back_with_valid_arguments(family):
    chat = real_chat(family)
    found = list(map(calls_of, messages(chat, Constraint(must_call=True), TOOLS)))
    found += map(calls_of, messages(chat, Constraint(tool="get_word"), TOOLS))
    assert {name for calls in found for name, _ in calls} == set(PARAMETERS)
    assert all(found)
    for name, arguments in (call for calls in found for call in calls):
        jsonschema.validate(arguments, PARAMETERS[name])


@pytest.mark.parametrize("family", TAGGED_CALLS)
def test_calls_with_tagged_arguments_are_held_to_their_names(family):
    chat = real_chat(family)
    grammar = chat.grammars.of(Constraint(must_call=True), TOOLS)

    def allowed(*calls):
        return accepts(chat, grammar, said(chat, calling("", list(calls), 0)))

    assert allowed(("get_word", {"word": "a <b>\nc"}), ("get", {}), ("get_word", {"word": 7}))
    assert not allowed(("get_word", {"other": "a"}))
    assert not allowed(("get_word", {}))
    assert not allowed(("put", {}))
    assert not accepts(chat, grammar, said(chat, {"content": "Hello."}))


@pytest.mark.parametrize("family", JSON_CALLS + TAGGED_CALLS)
def test_each_constraint_allows_just_its_replies_as_the_template_writes_them(family):
    chat = real_chat(family)
    word = ("get_word", {"word": "cat"})
    replies = {
        "answer": {"content": '{"note": "a", "sure": true}'},
        "speech": {"content": "Hello."},
        "word": calling("", [word], 0),
        "bare": calling("", [("get", {})], 0),
    }
    if family not in ("llama3_1", "gptoss"):  # Their templates write one call at most.
        replies["two"] = calling("", [word, word], 0)

    def allowed(**constraint):
        grammar = chat.grammars.of(Constraint(**constraint), TOOLS)
        return {name for name, reply in replies.items() if not grammar or accepts(chat, grammar, said(chat, reply))}

    assert allowed(schema=ANSWER) == replies.keys() - {"speech"}
    assert allowed(must_call=True, schema=ANSWER) == replies.keys() - {"speech", "answer"}
    assert allowed(tool="get_word") == replies.keys() & {"word", "two"}
    assert allowed(tool="get_word", single_call=True) == {"word"}
    assert allowed(single_call=True) == replies.keys() - {"two"}


def test_tags_that_are_ordinary_text_are_enforced_too():
    chat = chat_with(CALLING.replace("tool_call>", "invoke>"))
    grammar = chat.grammars.of(Constraint(single_call=True), TOOLS)
    call = '<invoke>{"name": "get", "arguments": {}}</invoke>'
    assert accepts(chat, grammar, f"Let me <see>. {call}<|end|>")
    assert not accepts(chat, grammar, f"{call}{call}<|end|>")
    assert all(map(calls_of, messages(chat, Constraint(must_call=True), TOOLS)))


def test_reasoning_is_free_only_where_the_model_reasons():
    def allowed(chat, text):
        return accepts(chat, chat.grammars.of(Constraint(schema={"type": "integer"}), []), text + "<|im_end|>")

    thought = "<think>\nNot {JSON}.\n</think>\n\n7"
    assert allowed(real_chat("qwen3"), thought)
    assert not allowed(real_chat("qwen3"), "<think>\nI stop here.")
    assert not allowed(real_chat("qwen3", enable_thinking=False), thought)
    assert not allowed(real_chat("qwen2_5"), thought)
    assert allowed(real_chat("qwen3_5_think"), thought.removeprefix("<think>\n"))
    assert not allowed(real_chat("qwen3_5_think"), "7")
    olmo = real_chat("olmo3_think")  # Its template opens the reasoning, and never spells the closing tag.
    assert any("</think>" not in form.partition(REASONING)[0] for form in olmo.grammars._forms(False).texts)


@pytest.mark.parametrize("text", ['["a",  "b"]', '[\n"a"]', '["a"] ', ' ["a"]', '["<|im_start|>"]', '["<tool_call>"]'])
def test_loose_white_space_and_control_tokens_are_ruled_out(text):
    chat = real_chat("qwen2_5")
    grammar = chat.grammars.of(Constraint(schema={"x-guidance": {"whitespace_flexible": True}}), [])
    assert accepts(chat, grammar, '["a", {"b":1}]<|im_end|>')
    assert not accepts(chat, grammar, f"{text}<|im_end|>")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Cat(Strict):
    kind: Literal["cat"]
    friend: "Cat | None"


class Dog(Strict):
    kind: Literal["dog"]
    format: enum.Enum("Size", {"small": "s", "large": "l"})


class Order(Strict):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    address: ipaddress.IPv4Address
    number: UUID4
    price: Annotated[int, WithJsonSchema({"anyOf": [{"type": "integer"}, {"type": "string", "pattern": "(?!-)"}]})]
    secret: SecretStr
    tags: set[bool]
    pair: tuple[Annotated[int, Field(ge=3, lt=9)], Annotated[str, Field(pattern="^a+$", max_length=3)]]


def test_what_pydantic_emits_gives_replies_that_pydantic_accepts():
    for message in messages(real_chat("qwen2_5"), Constraint(schema=Order.model_json_schema())):
        Order.model_validate_json(message["content"])


TEXTS = st.sampled_from(["a", "name", 'q"\\', "é\n", "<|im_end|>", "%json {", "/*"])
SCHEMAS = st.recursive(
    st.sampled_from([WORD, {"type": "null"}, {"type": "integer", "minimum": -3, "maximum": 40}])
    | st.lists(TEXTS | st.integers(-9, 9), min_size=1, unique=True).map(lambda values: {"enum": values}),
    lambda inner: (
        st.dictionaries(TEXTS, inner, max_size=3).map(lambda properties: closed(**properties))
        | st.lists(inner, min_size=1, max_size=3).map(lambda choices: {"anyOf": choices})
        | inner.map(lambda items: {"type": "array", "items": items, "maxItems": 3})
    ),
    max_leaves=6,
)


@given(SCHEMAS, st.sampled_from(["qwen3", "llama3_1"]))
def test_a_reply_beside_tools_is_a_valid_call_or_a_valid_answer(schema, family):
    parameters = closed(value=schema)
    for message in messages(real_chat(family), Constraint(schema=schema), [tool("put", parameters)], 4):
        for _, arguments in calls_of(message):
            jsonschema.validate(arguments, parameters)
        if not calls_of(message):
            jsonschema.validate(json.loads(spoken(message["content"])), schema)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


REFUSED = {
    '"not"': {"not": {"type": "string"}},
    "look-around": {"type": "string", "pattern": "(?!a)"},
    "Unsatisfiable": {"type": "integer", "minimum": 2, "maximum": 1},
    "No JSON matches": {"$ref": "#"},
    "nowhere": {"$ref": "#/$defs/nowhere"},
    "not JSON": {"const": float("nan")},
    "levels deep": nested(70),
    "2000 parts": {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}},
    "1000 entries": {"required": list(map(str, range(1001)))},
    "400 optional": {"properties": {str(n): {} for n in range(505)}},
    "more than 2000": {"enum": [1, {"a": list(range(2000))}]},
    "significant digits": {"multipleOf": 999983},
    "minItems": {"$ref": "#/elsewhere", "elsewhere": {"minItems": 2**31}},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(reason):
    with pytest.raises(InputError, match=f"^The JSON schema of the reply cannot be enforced. .*{reason}") as error:
        real_chat("qwen2_5").grammars.of(Constraint(schema=REFUSED[reason]), [])
    assert "%json" not in str(error.value)


def test_only_a_strict_tool_is_refused_for_its_parameters():
    chat, parameters = real_chat("qwen2_5"), closed(word={"type": "any"})
    assert all(map(calls_of, messages(chat, Constraint(must_call=True), [tool("say", parameters)])))
    with pytest.raises(InputError, match=r"schema of the tool say cannot be enforced\. Invalid type: any"):
        chat.grammars.of(Constraint(must_call=True), [tool("say", parameters, strict=True)])


def test_a_call_that_no_tool_allows_is_refused():
    grammars = real_chat("qwen2_5").grammars
    with pytest.raises(InputError, match="there are no tools"):
        grammars.of(Constraint(must_call=True), [])
    with pytest.raises(InputError, match="Did you mean get_word"):
        grammars.of(Constraint(tool="get_words"), TOOLS)


@pytest.mark.parametrize("family", ["gemma4", "lfm2_2_5_v2", "olmo3_instruct", "deepseekv4_1_flash"])
def test_other_call_syntaxes_are_left_unconstrained(family):
    chat = real_chat(family)
    assert chat.call_syntax
    assert not chat.grammars.of(Constraint(must_call=True), TOOLS)
    assert not chat.grammars.of(Constraint(schema=ANSWER), TOOLS)


def test_a_reply_that_breaks_its_grammar_is_not_replayed():
    chat = chat_with(NEWLINES)
    grammar = chat.grammars.of(Constraint(schema={"type": "integer"}), [])
    with pytest.raises(RunError, match="Token 2 of a reply breaks the grammar"):
        list(chat.grammars.matchers.replay(grammar, chat.encode("7x")))


def test_a_reply_that_exceeds_the_limits_of_llguidance_is_replayed_and_harms_no_other():
    chat = real_chat("qwen2_5")
    matchers = chat.grammars.matchers
    schema = {"type": "integer", "multipleOf": 99991, "minimum": 5, "maximum": 10**12}
    grammar = chat.grammars.of(Constraint(schema=schema), [])
    matcher, [digit], end = matchers.start(grammar), chat.encode("8"), chat.tokenizer.eos_token_id
    first = matcher.compute_bitmask()
    matcher.consume_token(digit)
    second = matcher.compute_bitmask()
    assert matcher.is_error()
    assert list(matchers.replay(grammar, [digit, end])) == [first, second]

"""Each family's tool calls are read back from its real template, and episodes get the context that it gives."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.core.speech import spoken
from counterturn.learner.chat.tool_calls import EXAMPLE, calling, for_template

from support.learning import assistant, user
from support.real_templates import chat_with, played, real_chat, real_template, sampled
from support.templates import CALLING, NEWLINES

ONE_CALL = ["gptoss", "llama3_1"]
MISTRAL = ["tekken_v3", "tekken_v11"]
FAMILIES = [*ONE_CALL, *MISTRAL, "gemma4", "gemma4_v10", "glm4moe", "glm5_3", "deepseekv3_v6", "deepseekv4_1_flash"]
FAMILIES += ["inkling", "laguna", "lfm2_2_5_v3", "muse_spark", "nemotron_3_nano", "olmo3_instruct"]
"""One template for each way of writing calls, beside those in `test_tool_calls.py`."""
TYPES = {"all": "boolean", "count": "integer", "more": "object", "note": "string", "size": "number", "tags": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": "?"} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": SCHEMA}}
    for name in ("order", "shop.find-2")
]

WORDS = [
    "1",
    "null",
    "{",
    "}",
    ",",
    ")",
    '"',
    "'",
    "\\",
    "\\n",
    "\n",
    " ",
    "é",
    "🙂",
    "<think>",
    "</think>",
    "</tool_call>",
]
WORDS += ["</arg_value>", '<|"|>', "<|end|><|start|>assistant<|channel|>final<|message|>", "[TOOL_CALLS]", "<|call|>"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), TEXTS)
VALUES = {
    "all": st.booleans(),
    "count": st.integers(),
    "more": st.dictionaries(st.sampled_from(["a", "b c"]), st.lists(SCALARS, max_size=2)),
    "note": TEXTS,
    "size": st.floats(allow_nan=False, allow_infinity=False),
    "tags": st.lists(SCALARS, max_size=2),
}
CALLS = st.tuples(st.sampled_from(["order", "shop.find-2"]), st.fixed_dictionaries({}, optional=VALUES))


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", []))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def results_of(message, content="Done."):
    return [{"role": "tool", "tool_call_id": call["id"], "content": content} for call in message["tool_calls"]]


def controls_in(chat, ids):
    added = chat.tokenizer.added_tokens_decoder
    return [token for token in ids if token in added]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(st.lists(CALLS, min_size=1, max_size=2))
def test_calls_survive_the_round_trip_and_only_their_last_token_stops(name, calls):
    chat, calls = real_chat(name), calls[:1] if name in ONE_CALL else calls
    if name == "muse_spark":  # Its template puts a space inside each "<|".
        calls = [(function, json.loads(json.dumps(arguments).replace("<|", "<"))) for function, arguments in calls]
    action = sampled(chat, calling("", calls, 0))
    message = chat.message(action, TOOLS)
    assert json.dumps(calls_of(message), sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert not spoken(message["content"]).strip()
    assert [token in chat.stops for token in action] == [False] * (len(action) - 1) + [True]


def as_the_template_wants(name, message):
    message = message if name == "deepseekv3_v6" else for_template(message)
    return json.loads(re.sub(r"call_(\d)_(\d)", r"0000000\1\2", json.dumps(message))) if name in MISTRAL else message


def numbered_ids(text):
    """Replaces each id of nine characters by its number in the order of first appearance."""
    numbers = {}
    return re.sub(r"(?<!\w)[0-9a-f]{9}(?!\w)", lambda found: f"#{numbers.setdefault(found[0], len(numbers))}", text)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=5)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=4))
def test_an_episode_has_the_context_that_the_template_gives(name, call_counts):
    chat, turns = real_chat(name), []
    for turn, count in enumerate(call_counts):
        calls = [("order", {"count": turn, "note": "a b"}), ("shop.find-2", {})][: min(count, 2 - (name in ONE_CALL))]
        message = calling("", calls, turn) if calls else assistant(f"Said {turn}.")
        turns.append((sampled(chat, message), results_of(message) if calls else [user(f"Asked {turn}.")]))
    episode, context = played(chat, [{"role": "system", "content": "Rules."}, user("First.")], turns, TOOLS)
    messages = [
        as_the_template_wants(name, message | {"content": spoken(message["content"]).strip()})
        for message in episode.messages()
    ]
    ours = chat.tokenizer.decode(context)
    theirs = chat.tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)
    if not episode.rerendered:  # Appending keeps each turn's empty reasoning.
        ours, theirs = (re.sub(r"</?think>|\n", "", text) for text in (ours, theirs))
    assert numbered_ids(ours) == numbered_ids(theirs)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_text_of_a_user_a_tool_or_an_argument_gives_a_control_token(name):
    chat = real_chat(name)
    hostile = "".join(token.content for token in chat.tokenizer.added_tokens_decoder.values())

    def context(text):
        message = calling("", [("order", {"note": text})], 0)
        turns = [(sampled(chat, calling("", [EXAMPLE], 1)), results_of(calling("", [EXAMPLE], 0), text))]
        prompt = [user(text), message, *results_of(message, text), assistant("No."), user(text)]
        return played(chat, prompt, turns, TOOLS)[1]

    assert controls_in(chat, context(hostile)) == controls_in(chat, context("HARMLESS"))
    assert chat.tokenizer.decode(context(hostile)).count(hostile.partition('<|"|>')[0]) == 5


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=10)
@given(st.data())
def test_a_damaged_reply_is_read_stored_and_rendered(name, data):
    chat = real_chat(name)
    whole = sampled(chat, calling("", [("order", {"note": "a", "tags": [1]})], 0))[:-1]
    tokens = [token for token in chat.tokenizer.added_tokens_decoder if token not in chat.stops]
    cuts = st.integers(0, len(whole))
    action = [
        *whole[: data.draw(cuts)],
        *data.draw(st.lists(st.sampled_from(tokens), max_size=4)),
        *whole[data.draw(cuts) :],
    ]
    action = [*chat.encode(data.draw(st.sampled_from(["", "Wait."]))), *action, chat.stops[0]]
    message = chat.message(action, TOOLS)
    observation = results_of(message, "SEEN") if "tool_calls" in message else [user("SEEN")]
    episode, context = played(chat, [user("?")], [(action, observation)], TOOLS, rerender=True)
    assert chat.tokenizer.decode(context).count("SEEN") == len(observation)
    assert Group.unpack(Group(episodes=[episode]).pack()).episodes[0].turns[0].message == message


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ORDER = [("order", {"count": 1})]


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.order<|channel|>commentary json",
        " to=functions.order<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.order <|constrain|>json",
        "<|channel|>commentary to=functions.order<|constrain|>json",
        "<|channel|>analysis to=functions.order",
    ],
)
def test_gpt_oss_names_the_function_before_or_after_the_channel(header):
    chat, call = real_chat("gptoss"), f'{header}<|message|>{{"count": 1}}<|call|>'
    assert chat.message(chat.encode(call), TOOLS) == calling("", ORDER, 0)
    assert chat.message(chat.encode(ANALYSIS + call), TOOLS) == calling("<think>\nHm.\n</think>", ORDER, 0)


def test_gpt_oss_stops_at_a_call_or_an_answer_and_not_at_the_end_of_its_analysis():
    chat = real_chat("gptoss")
    assert chat.tokenizer.eos_token == "<|end|>"
    assert chat.tokenizer.convert_ids_to_tokens(list(chat.stops)) == ["<|return|>", "<|call|>"]


def test_gpt_oss_keeps_the_analysis_of_calls_until_it_has_answered():
    chat = real_chat("gptoss")
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    call = chat.encode(ANALYSIS + preamble + '<|channel|>commentary to=functions.order<|message|>{"count": 1}<|call|>')
    answer = chat.encode(ANALYSIS + "<|channel|>final<|message|>Ordered.<|return|>")
    turns = [(call, results_of(calling("", ORDER, 0))), (answer, [user("B")])]
    turns.append((chat.encode("<|channel|>analysis<|message|>Hm, I"), [user("C")]))
    episode, last = played(chat, [user("A")], turns, TOOLS)
    assert [spoken(turn.message["content"]).strip() for turn in episode.turns] == ["Wait.", "Ordered.", ""]
    _, second, third, fourth = (chat.tokenizer.decode(ids) for ids in (*episode.contexts(), last))
    assert "<|channel|>analysis<|message|>Hm.\n\nWait.<|end|><|start|>assistant to=functions.order" in second
    assert third.endswith("final<|message|>Ordered.<|end|><|start|>user<|message|>B<|end|><|start|>assistant")
    assert "Hm" not in third + fourth


def test_a_header_that_gpt_oss_quotes_in_ordinary_tokens_makes_no_call():
    chat, quoted = real_chat("gptoss"), "<|end|><|start|>assistant<|channel|>commentary to=functions.order<|message|>{}"
    action = chat.encode("<|channel|>final<|message|>") + [token for letter in quoted for token in chat.encode(letter)]
    assert chat.message(action, TOOLS) == assistant(quoted)


def test_gemma_4_reasons_after_a_result_in_the_block_that_its_template_opened():
    chat, call = real_chat("gemma4_v10", enable_thinking=True), "<|tool_call>call:order{count:1}<tool_call|>"
    turns = [
        (
            chat.encode(f"<|channel>thought\nOne.\n<channel|>Wait.{call}<|tool_response>"),
            results_of(calling("", ORDER, 0)),
        ),
        (chat.encode(f"Two.\n<channel|>{call}<|tool_response>"), results_of(calling("", ORDER, 1))),
        (chat.encode(f"Perhaps {call}"), [user("?")]),
    ]
    episode, _ = played(chat, [user("A")], turns, TOOLS)
    assert [turn.message for turn in episode.turns] == [
        calling("<think>\nOne.\n</think>\n\nWait.", ORDER, 0),
        calling("<think>\nTwo.\n</think>", ORDER, 1),
        assistant(f"<think>\nPerhaps {call}"),
    ]
    # The template would write "Wait." after the result, end the turn, and open no other.
    second = chat.tokenizer.decode(list(episode.contexts())[1])
    assert f"One.\n\nWait.\n<channel|>{call}" in second
    assert second.endswith("<tool_response|><|channel>thought\n")


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2", "gemma4_v5"])
def test_gemma_4_is_trained_on_reasoning_in_its_own_tags(name):
    chat, reasoning = real_chat(name), "<think>\nHm.\n</think>\n\n"
    assert (
        chat.tokenizer.decode(sampled(chat, assistant(f"{reasoning}7"))) == "<|channel>thought\nHm.\n<channel|>7<turn|>"
    )
    action = sampled(chat, calling(reasoning, ORDER, 0))
    assert chat.tokenizer.decode(action).startswith("<|channel>thought\nHm.\n<channel|><|tool_call>")
    assert "<think>" not in chat.tokenizer.decode(played(chat, [user("A")], [(action, [user("B")])], TOOLS, True)[1])


def test_glm_ends_a_reply_with_the_next_role_and_the_context_has_the_true_one():
    chat = real_chat("glm5_3")
    assert chat.tokenizer.decode(sampled(chat, assistant("No."))).endswith("No.<|user|>")
    _, context = played(chat, [user("A")], [(chat.encode("</think>No.<|observation|>"), [user("B")])], TOOLS)
    assert chat.tokenizer.decode(context).endswith("</think>No.<|user|>B<|assistant|><think>")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tekken_v3", '[TOOL_CALLS][{"name": "order", "arguments": {"count": 1}, "id": "aB3dE6gH9"}]'),
        ("tekken_v3", '[TOOL_CALLS] [{"name": "order", "arguments": {"count": 1}}]'),
        ("tekken_v11", '[TOOL_CALLS]order[CALL_ID]aB3dE6gH9[ARGS]{"count": 1}'),
        ("tekken_v11", '[TOOL_CALLS]order[ARGS]{"count": 1}'),
    ],
)
def test_mistral_sees_one_id_on_a_call_and_its_result_whichever_it_sampled(name, text):
    chat, message = real_chat(name), calling("Wait.", ORDER, 0)
    episode, context = played(chat, [user("A")], [(chat.encode(f"Wait.{text}<|end|>"), results_of(message))], TOOLS)
    assert episode.turns[0].message == message
    assert re.findall(r"#\d", numbered_ids(chat.tokenizer.decode(context))) == ["#0", "#0"]


def test_strings_in_a_python_call_are_unescaped_only_if_the_template_escapes_them():
    for name, note in [("lfm2_2_5", "it's a\\nb"), ("lfm2_2_5_v3", "it's a\nb")]:
        chat, message = real_chat(name), calling("", [("order", {"note": note})], 0)
        action = sampled(chat, message)
        assert "a\\nb" in chat.tokenizer.decode(action)
        assert calls_of(chat.message(action, TOOLS)) == calls_of(message)


def writing(call):
    """Returns a template that writes each call, whose function is `f`, in this way."""
    return NEWLINES.replace("<call>{{ call.function | tojson }}</call>", "{% set f = call.function %}" + call)


ESCAPING = writing(
    "<start_function_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments.items() %}{{ key }}:"
    "{{ '<escape>' ~ value ~ '<escape>' if value is string else value | tojson }}{{ ',' if not loop.last }}"
    "{% endfor %}}<end_function_call>"
).replace("{{ m.content }}", "{{ (m.name + ':') if m.role == 'tool' }}{{ m.content }}")
"""Writes calls as FunctionGemma does, and cannot write a result that has no name."""


def test_function_gemmas_calls_are_read_and_their_results_are_named():
    chat, message = chat_with(ESCAPING), calling("", [("order", {"note": "<escape>}", "more": {"a": ["b"]}})], 0)
    episode, context = played(chat, [user("A")], [(sampled(chat, message), results_of(message))], TOOLS)
    assert episode.turns[0].message == message
    assert "<|tool|>\norder:Done." in chat.tokenizer.decode(context)


def test_calls_without_a_tag_count_only_as_the_whole_reply():
    chat = chat_with(
        writing(
            "{{ '[' if loop.first }}{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}="
            "{{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %}){{ ']' if loop.last else ', ' }}"
        )
    )
    assert chat.message(chat.encode("[order(count=1), order(count=1)]"), TOOLS) == calling("", ORDER * 2, 0)
    for text in ("Say [order(count=1)]", "[order(count=1)] is one.", "[order(count=x)]"):
        assert chat.message(chat.encode(text), TOOLS) == assistant(text)


def test_a_tokenizers_second_template_for_tools_gives_the_syntax():
    chat = chat_with({"default": NEWLINES.replace("m.tool_calls or []", "[]"), "tool_use": CALLING})
    assert chat.message(sampled(chat, calling("", ORDER, 0)), TOOLS) == calling("", ORDER, 0)


WITH_ID = writing("<do {{ call.id }}>{{ f.name }}{{ f.arguments | tojson }}</do>")


def test_the_tokenizers_response_template_reads_a_syntax_that_is_not_known():
    call = {"open_pattern": r"<do \w+>(?P<name>\w+)", "close": "</do>", "repeats": True, "content": "json"}
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": call, "content": {"content": "text"}}
    chat = chat_with(WITH_ID, response_template={"start_anchor": "<|assistant|>", "fields": fields})
    assert chat.message(sampled(chat, calling("Wait.", ORDER, 0)), TOOLS) == calling("Wait.", ORDER, 0)
    assert chat.message(chat.encode("<do x>order{</do>"), TOOLS) == assistant("<do x>order{</do>")


@pytest.mark.parametrize(
    ("template", "error"),
    [
        (writing("<do>{{ f.arguments | tojson }} with {{ f.name }}</do>"), "does not read"),
        (WITH_ID, "does not read"),
        (writing("<do>{{ f.name }}{{ '{}' }}</do>"), "does not read"),
        (real_template("gemma3"), "writes no tool calls"),
    ],
    ids=["unknown", "an id in the markup", "no arguments", "gemma3"],
)
def test_tools_are_refused_unless_the_templates_calls_are_read_back_whole(template, error):
    chat = chat_with(template)
    chat.require_calls([])
    with pytest.raises(InputError, match=error):
        chat.require_calls(TOOLS)


def test_gemma_3_gets_alternating_roles_whatever_the_environment_sends():
    chat = real_chat("gemma3")
    turns = [Turn(message=assistant("B")), Turn(message=assistant("C"))]
    turns[1].observation = [{"role": "tool", "content": "D"}, user("E")]
    context = chat.next_context(Episode(prompt=[assistant("A"), user("?")], turns=turns, rerendered=True), [])
    shown = re.findall(r"<start_of_turn>(\w+)\n(.*?)<end_of_turn>", chat.tokenizer.decode(context), re.DOTALL)
    assert [role for role, _ in shown] == ["user", "model"] * 3 + ["user"]
    assert [text for _, text in shown] == ["", "A", "?", "B", "", "C", "D\n\nE"]

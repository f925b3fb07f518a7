"""A transcript's target is what the model would have had to sample to say its message."""

import pytest

from counterturn.envs import Episode, InputError, Turn
from counterturn.envs.core.speech import spoken
from counterturn.learner.chat.tool_calls import EXAMPLE, calling

from support.learning import assistant, user
from support.real_templates import FAMILIES, chat_with, real_chat, sampled
from support.templates import MOVING

REASONED = [assistant("<think>\nCount on.\n</think>\n\n7"), assistant("7") | {"reasoning_content": "Count on."}]


def target(chat, message, prompt=()):
    episode = Episode(prompt=[*prompt, user("3+4?")], turns=[Turn(message=message)])
    chat.tokenize(episode)
    return chat.tokenizer.decode(episode.turns[0].action)


def test_a_channel_header_is_part_of_the_target():
    chat, final = real_chat("gptoss"), "<|channel|>final<|message|>7<|return|>"
    assert target(chat, assistant("7")) == final
    for message in REASONED:
        assert target(chat, message) == f"<|channel|>analysis<|message|>Count on.<|end|><|start|>assistant{final}"


@pytest.mark.parametrize("message", [*REASONED, assistant("Count on.\n</think>\n\n7")])
def test_reasoning_that_the_template_cuts_from_messages_is_trained(message):
    chat = real_chat("deepseek_r1_distill")
    assert target(chat, message) == f"Count on.\n</think>\n\n7{chat.tokenizer.decode(chat.stops[0])}"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("message", [*REASONED, assistant("7")], ids=["inline", "field", "none"])
def test_a_target_is_read_back_as_its_message(name, message):
    chat = real_chat(name)
    content = chat.message(chat.encode(target(chat, message)))["content"]
    assert spoken(content).strip() == "7"
    assert content.count("Count on.") == (message in REASONED)
    assert content.count("<think>") == content.count("</think>") <= 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("message", [*REASONED, assistant("7")])
def test_with_thinking_off_the_target_is_the_answer_alone(name, message):
    assert target(real_chat(name, enable_thinking=False), message) == "7<|im_end|>"


def test_with_thinking_on_a_reply_without_reasoning_has_the_templates_empty_block():
    assert target(real_chat("qwen3"), assistant("7")) == "<think>\n\n</think>\n\n7<|im_end|>"
    assert target(real_chat("qwen3_5_think"), assistant("7")) == "\n</think>\n\n7<|im_end|>"


def test_reasoning_in_other_tags_reaches_the_environment_in_think_tags_even_if_it_was_cut():
    chat = real_chat("mistral_medium_3_5")
    assert chat.message(chat.encode("[THINK]Count on.[/THINK]7<|end|>")) == REASONED[0]
    assert chat.message(chat.encode("[THINK]Count")) == assistant("<think>\nCount")


def test_a_system_prompt_that_the_template_moves_is_no_part_of_a_target():
    assert target(chat_with(MOVING), assistant("7"), [{"role": "system", "content": "RULES"}]) == "7<|end|>"


def test_a_message_that_the_template_would_write_in_part_is_refused():
    with pytest.raises(InputError, match="beside its tool call"):
        target(real_chat("llama3_1"), calling("Let me look.", [EXAMPLE], 0))
    with pytest.raises(InputError, match="leaves out tool calls"):
        target(real_chat("gptoss"), calling("", [EXAMPLE] * 2, 0))


@pytest.mark.parametrize("thinking", [True, False])
def test_an_answer_that_mentions_the_reasoning_tags_is_trained_and_shown_whole(thinking):
    chat, answer = real_chat("qwen3", enable_thinking=thinking), "Put it between <think> and </think> tags."
    turns = [Turn(message=assistant(answer), observation=[user("?")]), Turn(message=assistant("No."))]
    chat.tokenize(episode := Episode(prompt=[user("How?")], turns=turns))
    assert chat.tokenizer.decode(turns[0].action) == "<think>\n\n</think>\n\n" * thinking + f"{answer}<|im_end|>"
    assert answer in chat.tokenizer.decode(list(episode.contexts())[1])


def test_with_thinking_off_a_closing_tag_in_the_answer_begins_no_reasoning():
    chat = real_chat("qwen3", enable_thinking=False)
    action = sampled(chat, assistant("End with </think> now.") | {"reasoning_content": "Why."})
    assert chat.tokenizer.decode(action) == "End with </think> now.<|im_end|>"

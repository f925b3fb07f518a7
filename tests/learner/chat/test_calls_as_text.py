"""A template that asks for calls in `<tool_call>` and renders only the content of a message, as SmolLM3's does."""

import pytest

from counterturn.learner.chat.template import RESULT, TOOLS
from counterturn.learner.chat.tool_calls import calling

from support.learning import user
from support.real_templates import chat_with, played, sampled
from support.templates import NEWLINES

ASKING = NEWLINES.replace("m.tool_calls or []", "[]").replace("tojson }}<|end|>", "tojson }}Use <tool_call>.<|end|>")


@pytest.mark.parametrize("rerender", [False, True])
def test_calls_reach_the_environment_and_stay_in_the_context(rerender):
    chat, message = chat_with(ASKING), calling("Wait.", [("look_up", {"word": "cat<|end|>"})], 0)
    action = sampled(chat, message)
    text = 'Wait.\n<tool_call>\n{"name": "look_up", "arguments": {"word": "cat<|end|>"}}\n</tool_call><|end|>'
    assert chat.tokenizer.decode(action) == text
    assert action.count(chat.stops[0]) == 1

    episode, context = played(chat, [user("Hello.")], [(action, [RESULT])], TOOLS, rerender)
    assert episode.turns[0].message == message
    assert chat.tokenizer.decode(context).count(text) == 1

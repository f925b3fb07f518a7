"""Every message reaches the policy once, in the context that the chat template gives."""

import re
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterturn.cluster import train
from counterturn.envs import Environment, Episode, InputError, Start, Step
from counterturn.envs.data.store import read_episodes
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.chat.template import TOOLS
from counterturn.learner.chat.tool_calls import EXAMPLE, calling, for_template
from counterturn.learner.options.model import ModelOptions

from support.learning import assistant, user
from support.models import write_model
from support.real_templates import FAMILIES, chat_with, played, real_chat, sampled
from support.templates import MOVING, NEWLINES

SYSTEM = {"role": "system", "content": "RULES"}


@dataclass
class Rules(Environment):
    tools: bool = False

    def task_count(self):
        return 40

    def reset(self, task, seed):
        self.turns = 0
        return Start([SYSTEM, user("First.")], TOOLS if self.tools else [])

    def step(self, action):
        self.turns += 1
        return Step([user("Next.")], done=self.turns == 3)


def train_with(template, folder, **env):
    model = write_model(folder / "model", template=template)
    recipe = {"steps": 1, "model": {"path": model}, "env": {"name": Rules, **env}, "eval": {"every": 0}}
    recipe |= {"rollout": {"groups": 1, "group_size": 2}, "sampling": {"max_tokens": 2}}
    train(recipe, out=folder / "run", debug=True)
    ((group, _),) = read_episodes(next((folder / "run/episodes").glob("*.parquet")))
    return Chat.load(ModelOptions(path=model)), group.episodes[0]


def test_a_system_prompt_that_the_template_moves_is_in_each_context_once(tmp_path):
    chat, episode = train_with(MOVING, tmp_path)
    assert [chat.tokenizer.decode(context).count("RULES") for context in episode.contexts()] == [1, 1, 1]
    assert episode.rerendered


@pytest.mark.parametrize(
    ("template", "error"),
    [
        (NEWLINES.replace("in messages", "in messages[-3:]"), "leaves out or repeats a message"),
        (NEWLINES.replace("call.function | tojson", "call.function.name"), "a syntax that Counterturn does not read"),
        (NEWLINES.replace("m.tool_calls or []", "[]"), "writes no tool calls"),
    ],
    ids=["message", "call", "no calls"],
)
def test_start_up_refuses_a_template_that_would_lose_a_message_or_a_call(tmp_path, template, error):
    with pytest.raises(InputError, match=error):
        train_with(template, tmp_path, tools=True)
    assert not list(tmp_path.glob("run/episodes/*"))


def test_a_moved_system_prompt_is_neither_lost_after_a_tool_result_nor_repeated_after_guidance():
    chat = chat_with(MOVING)
    action, prompt = chat.encode("No.<|end|>"), [SYSTEM, user("?")]
    _, context = played(chat, prompt, [(action, [{"role": "tool", "content": "Found."}])])
    assert chat.tokenizer.decode(context).count("RULES") == 1
    assert chat.tokenizer.decode(chat.following(Start(prompt), action, [user("Act.")])) == "[Q]Act.[/Q]"


ROLES = st.sampled_from(["user", "tool", "system", "developer", "environment"])


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=8)
@given(
    opening=st.lists(st.sampled_from(["system", "developer", "user"]), max_size=2),
    observations=st.lists(st.lists(ROLES, min_size=1, max_size=2), min_size=1, max_size=3),
    rerender=st.booleans(),
)
def test_every_message_of_any_role_is_shown_once_and_in_order(name, opening, observations, rerender):
    chat, numbers = real_chat(name), iter(range(99))

    def message(role):
        return {"role": role, "content": f"M{next(numbers)}M"}

    prompt = list(map(message, [*opening, "user"]))
    turns = [(sampled(chat, message("assistant")), list(map(message, roles))) for roles in observations]
    _, context = played(chat, prompt, turns, rerender=rerender)
    assert re.findall(r"M(\d+)M", chat.tokenizer.decode(context)) == list(map(str, range(next(numbers))))


@pytest.mark.parametrize("name", FAMILIES)
def test_by_default_the_context_is_the_templates_own_but_for_the_reasoning(name):
    chat = real_chat(name)
    tools, said = TOOLS if chat.call_syntax else [], (sampled(chat, assistant("No.")), [user("Next.")])
    result = {"role": "tool", "content": "Found.", "tool_call_id": "call_1_0"}
    turns = [said, (sampled(chat, calling("", [EXAMPLE], 1)), [result]), said] if tools else [said] * 3
    episode, context = played(chat, [SYSTEM, user("First.")], turns, tools)
    messages = list(map(for_template, episode.messages()))
    whole = chat.tokenizer.apply_chat_template(messages, tools or None, add_generation_prompt=True, tokenize=False)
    ours, theirs = (
        re.sub(r"\s*(</?think>\s*)+|\n", "", rendered) for rendered in (chat.tokenizer.decode(context), whole)
    )
    assert ours == theirs
    assert episode.rerendered == (name in ("deepseek_r1_distill", "gptoss"))


def test_an_empty_reply_is_rendered_by_a_template_that_refuses_empty_messages():
    chat = real_chat("mistral_v2")
    _, context = played(chat, [user("A")], [([chat.stops[0]], [user("B")])], rerender=True)
    assert chat.tokenizer.decode(context) == "<s> [INST] A [/INST] <|end|> [INST] B [/INST]"


def test_an_argument_that_the_template_never_reads_is_refused():
    with pytest.raises(InputError, match=r"template\.enable_thinkng .* Did you mean enable_thinking\?"):
        real_chat("qwen3", enable_thinkng=False)
    for name, key in [("deepseek_r1_distill", "enable_thinking"), ("mistral_v2", "messages")]:
        with pytest.raises(InputError, match=f"template.{key} has no effect"):
            real_chat(name, **{key: False})
    with pytest.raises(InputError, match="has no effect"):
        real_chat("qwen2_5", enable_thinking=True)
    assert real_chat("qwen2_5", enable_thinking=False).stops == real_chat("qwen2_5").stops  # It never thinks anyway.
    chat = real_chat("llama3_1", date_string="1 May")
    assert "Today Date: 1 May" in chat.tokenizer.decode(chat.next_context(Episode(prompt=[user("?")]), []))

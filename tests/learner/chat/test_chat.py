import pytest

from counterturn.credit import Probe
from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.scratch import fit_tokenizer

from support.learning import assistant, user
from support.models import CORPUS
from support.templates import FORGETFUL, NEWLINES

OPENING = "<|user|>\nhello<|end|>\n<|assistant|>\n"


def make_chat(template=NEWLINES):
    tokenizer = fit_tokenizer(CORPUS, 320)
    tokenizer.chat_template = template
    return Chat(tokenizer)


def after(chat, action, rerendered=False):
    """An episode after one sampled action and its observation, and the context that follows."""
    episode = Episode(prompt=[user("hello")], rerendered=rerendered)
    first = chat.next_context(episode, [])
    episode.turns.append(Turn(message=chat.message(action), suffix=first, action=action, observation=[user("Yes.")]))
    return episode, chat.next_context(episode, first + action)


def test_a_word_sampled_in_unusual_pieces_stays_in_those_pieces():
    chat = make_chat()
    action = [*chat.encode(" wo"), *chat.encode("r"), *chat.encode("ld"), *chat.stops]
    assert action != chat.encode(" world<|end|>")
    episode, context = after(chat, action)
    assert episode.turns[0].message == assistant(" world")
    assert context == chat.encode(OPENING) + action + chat.encode("\n<|user|>\nYes.<|end|>\n<|assistant|>\n")


def test_a_reply_that_was_cut_is_closed_in_the_context_and_not_in_the_action():
    chat = make_chat()
    episode, context = after(chat, chat.encode("Is the"))
    assert episode.turns[0].action == chat.encode("Is the")
    assert chat.tokenizer.decode(context) == f"{OPENING}Is the<|end|>\n<|user|>\nYes.<|end|>\n<|assistant|>\n"


@pytest.mark.parametrize(("rerendered", "kept"), [(False, "<think>hm</think>cat?"), (True, "cat?")])
def test_earlier_reasoning_is_dropped_only_where_history_is_rerendered(rerendered, kept):
    chat = make_chat(FORGETFUL)
    episode, context = after(chat, chat.encode("<think>hm</think>cat?<|end|>"), rerendered)
    assert chat.tokenizer.decode(context) == f"{OPENING}{kept}<|end|>\n<|user|>\nYes.<|end|>\n<|assistant|>\n"
    (unedited,) = chat.probes(Group(episodes=[episode]), [Probe(episode=0, turn=0, text="P1")])
    assert unedited.ids.tolist() == context + chat.encode("P1")


@pytest.mark.parametrize("rerendered", [False, True])
@pytest.mark.parametrize(
    ("same_length", "first", "second"),
    [(False, "No information", "No information"), (True, "No", "No information information information")],
)
def test_a_probe_replaces_each_message_of_one_observation(rerendered, same_length, first, second):
    chat = make_chat()
    episode, _ = after(chat, chat.encode("cat?<|end|>"), rerendered)
    episode.turns[0].observation = [user(" cat"), {"role": "tool", "content": " the pet cat cat"}]
    episode.turns.append(Turn(message=assistant("P1"), action=[7, 8]))
    probe = Probe(episode=0, turn=0, contents=[" No information"] * 2, same_length=same_length)
    (text,) = chat.probes(Group(episodes=[episode]), [probe])
    edited = f"<|user|>\n {first}<|end|>\n<|tool|>\n {second}<|end|>\n<|assistant|>\n"
    assert chat.tokenizer.decode(text.ids[:-2]) == f"{OPENING}cat?<|end|>\n{edited}"
    assert text.ids[text.scored].tolist() == [7, 8]


def test_a_transcripts_tool_call_is_its_action_or_is_refused():
    message = assistant("") | {"tool_calls": [{"function": {"name": "look"}}]}
    episode = Episode(prompt=[user("hello")], turns=[Turn(message=message)])
    chat = make_chat()
    chat.tokenize(episode)
    assert chat.tokenizer.decode(episode.turns[0].action) == '<call>{"name": "look"}</call><|end|>'
    with pytest.raises(InputError, match="leaves out tool calls"):
        Chat(fit_tokenizer(CORPUS, 320)).tokenize(episode)

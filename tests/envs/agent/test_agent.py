"""Agents that use the official client, played by a scripted engine through a real sandbox and chat template."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from counterturn.actors.inference.engine import GenerationOutput
from counterturn.actors.rollout.episode import play_episode
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.actors.rpc.callers import call_directly
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.credit.methods.infopo import InfoPO
from counterturn.envs import Group, InputError
from counterturn.envs.agent.game import Agent
from counterturn.envs.core.window import Window
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.scratch import fit_tokenizer

from support import agents
from support.agent_hosting import imported_once
from support.agents import TOOLS, user
from support.models import CORPUS
from support.templates import CALLING

CALL = '<tool_call>{"name":"look_up",  "arguments":{"word":"cat"}}</tool_call>'
"""Not as the template would space it."""
ANSWER = {"role": "tool", "content": "tac", "tool_call_id": "call_0_0"}
CUT = "Too lo"


@pytest.fixture(scope="module")
def chat():
    tokenizer = fit_tokenizer(CORPUS, 320)
    tokenizer.chat_template = CALLING
    return Chat(tokenizer)


@pytest.fixture(scope="module")
def imported():
    with imported_once(agents.__file__):
        yield


@pytest.fixture
def play(chat, tmp_path, imported):
    """`texts` are the policy's replies, of which the last repeats, or a function of its context."""

    def play(name, texts, python="", rerender=False, limits=None, **task):
        (data := tmp_path / "tasks.jsonl").write_text(json.dumps({"question": "Cat?"} | task))
        keys = {"function": Path(f"{agents.__file__}:{name}"), "data": data, "forfeit": -1, "python": python}
        plugin = Plugin("agent", keys)
        limits = RolloutParams(**{"max_tokens": 500, "max_turns": 8, "max_context": 9000} | (limits or {}))

        async def generate(request):
            context = chat.tokenizer.decode(request.prompt)
            text = texts(context) if callable(texts) else texts[min(player.turns, len(texts) - 1)]
            ids = chat.encode(text) + [chat.stops[0]] * (text != CUT)
            return GenerationOutput(ids=ids, logprobs=[0.0] * len(ids), first_version=0, last_version=0)

        async def aside(function, *arguments, short):
            return function(*arguments)

        async def run():
            await (sandbox := Sandbox()).start(SandboxOptions({"": plugin}, deadline=300))
            try:
                return await play_episode(
                    "", 0, 0, EpisodeContext(), player, lambda call: call_directly(sandbox.run, call), limits.max_turns
                )
            finally:
                await sandbox.close()

        player = PolicyAgent(
            chat=chat,
            params=limits,
            rerender=rerender,
            name="",
            seed=0,
            generate=generate,
            run_in_thread=aside,
            seconds=[],
        )
        return asyncio.run(run())

    return play


def texts_of(chat, episode):
    return [chat.tokenizer.decode(context) for context in episode.contexts()]


def rendered(chat, messages, tools=None):
    return chat.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def test_a_streaming_agents_calls_join_into_one_sequence_that_keeps_the_sampled_ids(play, chat):
    episode = play("streams", [f"<think>Hm.</think>\n\nWait. {CALL}{CALL}", "Done."])
    assert (episode.end, episode.cause, episode.reward, episode.success) == ("finished", "", 0.25, True)
    assert (episode.prompt, episode.tools) == ([{"role": "system", "content": "Be brief."}, user("Cat?")], TOOLS)
    first, second = episode.turns
    assert first.observation == [ANSWER, ANSWER | {"tool_call_id": "call_0_1"}]
    assert first.history is None and second.kept == len(first.suffix + first.action)
    assert episode.metrics == {"rewritten": [0]}


@pytest.mark.parametrize(("python", "rerender"), [("", False), ("", True), (sys.executable, False)], ids=repr)
def test_after_a_rewrite_the_policy_and_the_probes_see_what_the_agent_sent(play, chat, python, rerender):
    episode = play("summarises", [CALL, "A cat.", CALL, "Done."], python, rerender)
    assert (episode.end, episode.cause, episode.metrics) == ("finished", "", {"rewritten": [1, 1, 0]})
    contexts = texts_of(chat, episode)
    assert contexts[1].endswith("<|tool|>\ntac<|end|>\n<|user|>\nSum up.<|end|>\n<|assistant|>\n")
    assert "parameters" not in contexts[1]
    assert contexts[2] == rendered(chat, [user("Cat?"), user("So far: A cat.")], TOOLS)
    assert contexts[3].startswith(contexts[2]) and (CALL in contexts[3]) != rerender

    group = Group(episodes=[episode])
    probed = [chat.tokenizer.decode(probe.ids) for probe in chat.probes(group, InfoPO(placeholder="X").probes(group))]
    assert probed == [
        contexts[1].replace("tac", "X").replace("Sum up.", "X") + "A cat.<|end|>",
        contexts[2].replace("So far: A cat.", "X") + f"{CALL}<|end|>",
        contexts[3].replace("tac", "X") + "Done.<|end|>",
    ]
    assert Group.unpack(group.pack()) == group


def test_a_window_keeps_a_rewritten_history_as_it_keeps_the_prompt(play, chat):
    episode = play("endless", ["One.", "Two.", "Three."], limits={"window": Window(turns=1), "max_turns": 3}, then="")
    assert "One." not in texts_of(chat, episode)[2]
    episode = play("looks_up", ["One.", "Two.", "Three.", "Four."], limits={"window": Window(turns=1)})
    said = [{"role": "assistant", "content": text} for text in ("Two.", "Three.")]
    expected = [user("Cat? Still."), said[0], user("Go on."), said[1], user("Go on.")]
    assert texts_of(chat, episode)[3] == rendered(chat, expected, TOOLS)


def test_calls_at_once_become_turns_that_each_see_their_own_messages(play, chat):
    episode = play("asks_three_at_once", lambda context: context.split("\n")[1][0].upper())
    *three, last = texts_of(chat, episode)
    assert sorted(three) == [rendered(chat, [user(text)]) for text in "abc"]
    assert last == rendered(chat, [user("A B C")]) and episode.reward == 1


def test_what_follows_a_stop_text_is_trained_and_never_shown_again(play, chat):
    episode = play("stops_at_a_word", ["Add. Result: 5", "Done."])
    assert chat.tokenizer.decode(episode.turns[0].action) == "Add. Result: 5<|end|>"
    expected = [user("Hello"), {"role": "assistant", "content": "Add. "}, user("Result: 4")]
    assert texts_of(chat, episode)[1] == rendered(chat, expected)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("parses", "Four.", ['agents.py", line', "in parses", "JSONDecodeError"]),
        ("exits", "Hi.", ["sys.exit(3)"]),
        ("parses", "null", ["must return a finite number", "returned None"]),
        ("parses", "NaN", ["returned nan"]),
        ("parses", '"1"', ["returned '1'"]),
        ("parses", '{"rewrad": 1}', ["must return"]),
        ("never_calls", "", ["agents.py:never_calls returned without calling"]),
    ],
)
def test_an_agent_that_gives_no_reward_forfeits_its_episode_and_says_why(play, name, text, words):
    episode = play(name, [text])
    assert (episode.end, episode.reward) == (("failed", 0) if name == "never_calls" else ("forfeited", -1))
    assert "game.py" not in episode.cause
    assert all(word in episode.cause for word in words), episode.cause


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"n": 2}, "n must be 1"),
        ({"logprobs": True}, "without logprobs"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "text alone"),
        ({"messages": [{"content": "Hello"}]}, "not in the form"),
    ],
)
def test_a_refusal_that_the_agent_hides_is_shown_as_the_cause(play, asked, words):
    episode = play("hides_a_refusal", ["Hi."], request=asked)
    assert episode.end == "forfeited" and words in episode.cause


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_context": 40}], ids=repr)
@pytest.mark.parametrize(("then", "reward"), [("raises", -1), ("wraps", -1), ("retries", -1), ("scores", 0.5)])
def test_a_limit_truncates_and_the_agent_may_still_score(play, limit, then, reward):
    episode = play("endless", ["Hi."], limits=limit, then=then)
    assert (episode.end, episode.reward) == ("truncated", reward) and next(iter(limit)) in episode.cause


def test_a_fault_in_the_scoring_of_a_truncated_episode_forfeits_it(play):
    episode = play("endless", ["Hi."], limits={"max_turns": 1}, then="breaks")
    assert (episode.end, episode.reward) == ("forfeited", -1) and "KeyError: 'breaks'" in episode.cause


def test_the_holdout_goes_by_content_and_not_by_order_or_format(tmp_path):
    questions, held_out = [f"Question {number}?" for number in range(40)], []
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))
    (tmp_path / "b.csv").write_text("\n".join(["question", *reversed(questions)]))
    for name, order in (("a.jsonl", questions), ("b.csv", questions[::-1])):
        agent = Agent(function=Path(f"{agents.__file__}:looks_up"), data=tmp_path / name, holdout=0.25)
        assert sorted([*agent.tasks("train"), *agent.tasks("test")]) == list(range(40))
        held_out.append({order[task] for task in agent.tasks("test")})
    assert held_out[0] == held_out[1] and 0 < len(held_out[0]) < 20


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"function": Path(agents.__file__)}, "FILE.py:function"),
        ({"function": Path("missing.py:solve")}, "no such file"),
        ({}, "one of env.function and env.command"),
        ({"function": Path(f"{agents.__file__}:parses"), "command": "true"}, "one of env.function and env.command"),
        ({"function": Path(f"{agents.__file__}:parses"), "folder": "."}, "env.folder is for env.command"),
        ({"command": " "}, "is empty"),
        ({"command": "sh 'agent.sh"}, "cannot be split"),
        ({"command": "sh agent.sh | tail -1"}, "without a shell"),
        ({"command": "DEBUG=1 sh agent.sh"}, "without a shell"),
    ],
)
def test_keys_that_name_no_agent_are_refused(tmp_path, keys, words):
    (data := tmp_path / "tasks.jsonl").write_text('{"question": "Cat?"}')
    with pytest.raises(InputError, match=words):
        Agent(data=data, **keys)


@pytest.mark.parametrize(("name", "words"), [("TOOLS", "has no function TOOLS"), ("say_all", "must take the task")])
def test_a_function_that_cannot_be_called_is_named(play, name, words):
    episode = play(name, [""])
    assert episode.end == "failed" and words in episode.cause

"""A text that cannot fit in the context is not tokenised whole, and the caches are bounded in bytes."""

import asyncio
import tracemalloc

import pytest

from counterturn.actors.rollout.episode import Stop
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.credit import Probe
from counterturn.envs import Episode, Group
from counterturn.learner.chat.byte_cache import BUDGET, byte_cached
from counterturn.learner.chat.renderer import TooLong
from counterturn.learner.control_tokens import ControlTokens
from counterturn.learner.model.scratch import TEMPLATE

from support.learning import user
from support.real_templates import chat_with, played

HUGE = "<|end|> a page " * 3_500_000


def after_a_huge_observation(monkeypatch, positions):
    """Returns a chat, an episode, and a list that gains the length of each text that is tokenised."""
    chat, lengths = chat_with(TEMPLATE, positions), []
    episode, _ = played(chat, [user("hello")], [(chat.encode("No.<|end|>"), [user("")])])
    episode.turns[0].observation = [user(HUGE)]
    encode = ControlTokens.encode
    monkeypatch.setattr(ControlTokens, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    return chat, episode, lengths


def test_a_huge_observation_ends_its_episode_after_its_start_is_tokenised(monkeypatch):
    chat, episode, lengths = after_a_huge_observation(monkeypatch, positions=None)

    async def run_in_thread(function, *arguments, short):
        return function(*arguments)

    limits = RolloutParams(max_tokens=4, max_turns=4, max_context=1000)
    player = PolicyAgent(
        chat=chat,
        params=limits,
        rerender=False,
        name="",
        seed=0,
        generate=None,
        run_in_thread=run_in_thread,
        seconds=[],
    )
    stop = asyncio.run(player(episode))
    assert isinstance(stop, Stop)
    assert "rollout.max_context=1000" in stop.cause
    assert 0 < sum(lengths) < 30_000


def test_a_transcript_is_refused_and_a_probe_does_without_an_observation_that_cannot_fit(monkeypatch):
    chat, episode, lengths = after_a_huge_observation(monkeypatch, positions=1000)
    (probe,) = chat.probes(Group(episodes=[episode]), [Probe(episode=0, turn=0, text="P1")])
    assert chat.tokenizer.decode(probe.ids).endswith("No.<|end|><|user|><|end|><|assistant|>P1")
    with pytest.raises(TooLong):
        chat.tokenize(Episode(prompt=[user(HUGE)], turns=episode.turns))
    assert 0 < sum(lengths) < 60_000


def test_a_long_text_of_few_tokens_still_fits():
    chat = chat_with(TEMPLATE, positions=100)
    text = " information" * 90
    assert len(chat.next_context(Episode(prompt=[user(text)]), [])) == 93


def test_a_cache_answers_again_and_holds_no_more_than_its_budget():
    calls = []
    doubled = byte_cached(lambda text: calls.append(len(text)) or text * 2)
    tracemalloc.start()
    for size in [*range(2**19, 2**19 + 40), BUDGET]:
        doubled("x" * size)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.05 * BUDGET
    assert doubled("x" * (2**19 + 39)) == "x" * (2**20 + 78)
    assert len(calls) == 41

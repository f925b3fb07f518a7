"""What credit methods see of an episode with turns that are not trained."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from counterturn.credit.combine import METHODS, CreditPipeline
from counterturn.credit.core.stored import by_episode
from counterturn.credit.core.trained import trained_episode, trained_group
from counterturn.envs import Episode, Group, Turn
from counterturn.envs.hosting.plugins import Plugin

from support.learning import assistant, user

OPTIONS = {"length_penalty": {"max_tokens": 9, "buffer": 8}, "constraints": {"initial": 1.0}, "cvt": {"nli": ""}}


def turn(text, length=1, **fields):
    return Turn(message=assistant(text), action=[7] * length, **{"observation": [user(f"after {text}")]} | fields)


def plain_group():
    def played(number, turns):
        own = [turn(f"{at * number}", number + at + 1, reward=at / 4) for at in range(turns)]
        own[0].info = {"evidence": [number % 2], "costs": {"tampering": number / 4}}
        reward = number % 2 + sum(each.reward for each in own)
        return Episode(prompt=[user("Go.")], turns=own, reward=reward, success=number % 2 == 1, gold_answer="a")

    return Group(episodes=[played(number, turns) for number, turns in enumerate([3, 2, 3, 1])])


def with_side_calls(episode):
    """A long untrained call follows each turn, and is given that turn's reward. The agent then goes on as before."""
    turns = []
    for number, own in enumerate(episode.turns):
        shown = episode.shown(number + 1).messages
        turns.append(replace(own, history=[], observation=[user("Sum up.")], reward=0.0))
        turns.append(turn("summary", 50, trained=False, reward=own.reward, history=shown[:-1], observation=shown[-1:]))
    return replace(episode, turns=turns)


def credit_of(name, group):
    methods = CreditPipeline.build({name: Plugin(name, OPTIONS.get(name, {}))})
    rng, seen = np.random.default_rng(0), trained_group(group)
    turns = [turn for episode in seen.episodes for turn in episode.turns]
    probes = methods.probes(seen)
    answers = [-rng.random(1) for asked in probes.values() for _ in asked]
    methods.on_batch([methods.measure([seen])])
    heads = {name: np.zeros(len(turns)) for name in methods.heads}
    scored = methods.scored(seen, probes, [-rng.random(len(turn.action)) for turn in turns], answers, heads)
    return by_episode(group, methods.credit_of(scored))


@pytest.mark.parametrize("name", METHODS)
def test_they_get_no_credit_and_change_no_other_turns(name):
    plain = plain_group()
    idle = Episode(prompt=[user("Go.")], turns=[turn("lost", trained=False)], reward=100.0, success=True)
    group = Group(episodes=[idle, *map(with_side_calls, plain.episodes)])
    before = deepcopy(group)
    of_idle, *found = credit_of(name, group)
    expected = credit_of(name, plain)
    assert [turns[::2] for turns in found] == expected
    assert any(turn["advantage"] for turns in expected for turn in turns)
    untrained = [*of_idle, *(turn for turns in found for turn in turns[1::2])]
    assert untrained == [{"advantage": 0.0, "parts": {}, "trained": False}] * 10
    assert group == before


def test_an_untrained_turn_of_the_same_conversation_is_part_of_the_answer_before_it():
    turns = [
        turn("a", trained=False, reward=1.0, info={"costs": {"fuel": 1}}),
        turn("b", reward=2.0, info={"costs": {"fuel": 2}, "state": "b"}),
        turn("c", trained=False, reward=4.0, info={"costs": {"fuel": 4}, "state": "c", "evidence": ["page"]}),
        turn("d", reward=8.0, hidden=2),
        turn("e", trained=False, reward=16.0, info={"pred": "7", "evidence": []}),
    ]
    episode = Episode(prompt=[user("Go.")], turns=turns, reward=31.0)
    seen = trained_episode(episode)
    first, last = seen.turns
    assert seen.messages() == episode.messages()
    assert (first.reward, last.reward, seen.reward) == (7.0, 24.0, 31.0)
    assert (first.info, last.info) == ({"costs": {"fuel": 7}, "state": "c"}, {"pred": "7"})
    assert last.hidden == 1
    assert first.scores is turns[1].scores


def test_an_episode_without_any_is_not_copied():
    episode = plain_group().episodes[0]
    assert trained_episode(episode) is episode

"""Properties that every built-in method has under its default keys, on seeded random groups."""

import random
from dataclasses import replace

import numpy as np
import pytest

from counterturn.credit import Branch
from counterturn.credit.combine import METHODS, CreditPipeline
from counterturn.credit.core.origins import origin_of
from counterturn.envs import Episode, Group, Turn
from counterturn.envs.hosting.plugins import Plugin

LABELS = ["Progress: positive", "Progress: neutral", "Progress: negative", "Hm."]
IN_THE_REWARDS_UNITS = ("dr_grpo", "rloo", "fork")
"""Their pages say that the advantage is a difference of rewards."""
KEYS_IN_THE_REWARDS_UNITS = {
    "infopo": lambda scale: {"gate_temperature": 0.5 * scale},
    "length_penalty": lambda scale: {"weight": scale, "max_tokens": 12, "buffer": 8},
}


def random_group(seed, scale=1.0, longest=6):
    """A win earns from 0.55 to 1 and a loss at most 0.5, both times `scale`."""
    rng = random.Random(seed)

    def episode():
        label, won = rng.choice(LABELS), rng.random() < 0.5
        turns = [
            Turn(
                message={"role": "assistant", "content": rng.choice(["look"] * 9 + ["sudo reboot"])},
                observation=[{"role": "user", "content": rng.choice("abc")}],
                action=[0] * rng.randint(1, 4),
                guidance=rng.choice([label] * 5 + LABELS),
                info={"evidence": [rng.choice("abcdef")]},
            )
            for _ in range(rng.randint(1, longest))
        ]
        turns[-1].info, turns[-1].reward = {}, scale * rng.choice([0.55, 1] if won else [0, 0.25, 0.5])
        origin = origin_of("fork", Branch(episode=0, turn=len(turns) - 1))
        branches = [Episode(prompt=[], reward=scale * rng.random(), origin=origin)]
        return Episode(
            prompt=[], turns=turns, reward=turns[-1].reward, success=won, gold_answer="P1", branches=branches
        )

    return Group(episodes=[episode() for _ in range(rng.randint(2, 6))])


def advantages(group, methods):
    """Returns each episode's advantages, at a step at which Self-Guide's labels count in full."""
    credit_pipeline, rng = (
        CreditPipeline.build({name: Plugin(name, keys) for name, keys in methods.items()}),
        random.Random(0),
    )
    credit_pipeline.begin(60, 100)
    credit_pipeline.on_batch([credit_pipeline.measure([group])])
    questions = credit_pipeline.probes(group)
    turns = [turn for episode in group.episodes for turn in episode.turns]
    answers = [
        np.full(1 if probe.text else len(group.episodes[probe.episode].turns[probe.turn + 1].action), -rng.random())
        for probes in questions.values()
        for probe in probes
    ]
    values = {name: np.array([rng.random() for _ in turns]) for name in credit_pipeline.heads if name == "gae"}
    actions = [np.zeros(len(turn.action)) for turn in turns]
    found = credit_pipeline.credit_of(credit_pipeline.scored(group, questions, actions, answers, values))
    lengths = [len(episode.turns) for episode in group.episodes]
    return np.split(found.advantage, np.cumsum(lengths)[:-1])


@pytest.mark.parametrize("scale", [0.1, 10, 100])
@pytest.mark.parametrize("names", [*METHODS, "ica,self_guide", "gigpo,self_guide", "cvt,self_guide"])
def test_advantages_do_not_depend_on_the_rewards_scale_unless_the_method_says_so(names, scale):
    def found(seed, scale):
        methods = {name: KEYS_IN_THE_REWARDS_UNITS.get(name, lambda _: {})(scale) for name in names.split(",")}
        return np.concatenate(advantages(random_group(seed, scale), methods))

    factor = scale if names in IN_THE_REWARDS_UNITS else 1
    for seed in range(12):
        assert found(seed, scale) == pytest.approx(factor * found(seed, 1), rel=0.02, abs=0.005)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize(
    ("base", "keys"), [("grpo", {}), ("rloo", {}), ("ica", {}), ("grpo", {"reward": 0.49, "scope": "turn"})]
)
def test_self_labels_never_put_a_loss_above_a_win(base, keys, scale):
    for seed in range(25):
        group = random_group(seed, scale, longest=50)
        last_turns = np.array([row[-1] for row in advantages(group, {base: {}, "self_guide": keys})])
        won = np.array([episode.success for episode in group.episodes])
        assert last_turns[won].min(initial=np.inf) > last_turns[~won].max(initial=-np.inf)


def test_self_labels_keep_the_order_of_the_rewards_where_no_success_is_reported():
    for seed in range(25):
        episodes = [replace(played, success=False) for played in random_group(seed, longest=50).episodes]
        found = advantages(Group(episodes=episodes), {"self_guide": {"reward": 0.49}})
        rewards = [episodes[index].reward for index in np.argsort([row[0] for row in found])]
        assert rewards == sorted(rewards)


@pytest.mark.parametrize("name", METHODS)
def test_a_forfeit_is_no_better_than_playing_on_and_losing(name):
    def turn(label, **info):
        return Turn(message={"content": "look"}, action=[0] * 4, guidance=label, info=info)

    played = Episode(prompt=[], turns=[turn(LABELS[2], verified=0) for _ in range(3)], end="truncated")
    forfeit = Episode(prompt=[], turns=[turn(LABELS[0])], end="forfeited")
    keys = {"length_penalty": {"max_tokens": 12, "buffer": 8}}.get(name, {})
    loss, forfeited = advantages(Group(episodes=[played, forfeit]), {name: keys})
    assert forfeited[0] <= loss[0]

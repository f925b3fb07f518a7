"""The interventions, the gate and the selection of PCCC, and which of them apply to each environment."""

import asyncio
import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.actors.rollout.stats import RolloutStats
from counterturn.credit.methods.cvt import gate, selection
from counterturn.credit.methods.cvt.interventions import CHANGES, perturbed, propose
from counterturn.credit.methods.cvt.outcome import pair_of
from counterturn.credit.methods.cvt.pccc import PCCC
from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.hosting.plugins import Plugin

from support import alfworld
from support.vault import play

CALL = {"type": "function", "id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def cheap(**keys):
    return Plugin("cvt", {"nli": "", "pccc": PCCC(**{"outcome_model": "", "selection_model": ""} | keys)})


def episode_of(action, shown="The door is red.", calls=(), **info):
    message = {"role": "assistant", "content": action} | ({"tool_calls": list(calls)} if calls else {})
    turn = Turn(message=message, observation=[{"role": "user", "content": shown}], info=info)
    return Episode(prompt=[{"role": "user", "content": "Go."}], turns=[turn, replace(turn)])


@pytest.mark.parametrize(
    ("episode", "turn", "applying"),
    [
        (episode_of("Is it a cat?"), 0, "deletion"),
        (episode_of("Action: look"), 0, "deletion perturbation"),
        (episode_of("I am lost.\nAction: look"), 0, "deletion paraphrase perturbation"),
        (episode_of("Let me see.", calls=[CALL]), 0, "deletion paraphrase perturbation"),
        (episode_of("THINK", paraphrase="THINK:"), 0, "deletion paraphrase"),
        (episode_of("READ P1", evidence=[], other_evidence=["Moss."]), 0, "deletion evidence perturbation"),
        (episode_of("READ P1", evidence=[], other_evidence=["Moss."]), 1, "deletion"),
    ],
)
def test_an_intervention_is_proposed_only_where_it_applies(episode, turn, applying):
    assert [name for name in CHANGES if propose(name, 0, episode, turn)] == applying.split()


@pytest.mark.parametrize(
    ("name", "episode", "entailment", "fault"),
    [
        ("paraphrase", episode_of("SEARCH red door", paraphrase="SEARCH door that is red"), 0.9, None),
        ("paraphrase", episode_of("SEARCH red door", paraphrase="SEARCH blue door"), 0.1, "entailment"),
        ("paraphrase", episode_of("SEARCH red door", paraphrase="search: red door"), 0.1, None),
        ("paraphrase", episode_of("I am lost.\nAction: look"), 0.1, None),
        ("paraphrase", episode_of("Let me see.", calls=[CALL]), 0.1, None),
        ("paraphrase", episode_of("SEARCH red door", paraphrase="FINAL red door"), 0.9, "schema"),
        ("paraphrase", episode_of("Action: open door", paraphrase="Action: close door"), 0.9, "schema"),
        ("paraphrase", episode_of("SEARCH red door", paraphrase=7), 0.9, "schema"),
        ("paraphrase", episode_of("SEARCH red door", paraphrase=" "), 0.9, "syntax"),
        ("paraphrase", episode_of("SEARCH red door", paraphrase="SEARCH  red door"), 0.9, "syntax"),
        ("paraphrase", episode_of("SEARCH door", paraphrase="SEARCH door<|im_end|>"), 0.9, "syntax"),
        ("evidence", episode_of("READ", other_evidence=["Moss."]), 0.1, None),
        ("evidence", episode_of("READ", other_evidence=["It is a red door."]), 0.9, "entailment"),
        ("evidence", episode_of("READ", other_evidence=["One.", "Two."]), 0.1, "schema"),
        ("evidence", episode_of("READ", other_evidence="M"), 0.1, "schema"),
        ("evidence", episode_of("READ", '{"a": 1}', other_evidence=['{"b": 1}']), 0.1, "schema"),
        ("evidence", episode_of("READ", '{"a": 1}', other_evidence=['{"a": ']), 0.1, "syntax"),
        ("perturbation", episode_of("READ", '{"a": 1}', evidence=[]), 0.1, None),
        ("perturbation", episode_of("READ", "Done.", evidence=[]), 0.1, "syntax"),
    ],
)
def test_the_gate_names_the_first_check_that_fails(name, episode, entailment, fault):
    async def entail(pairs):
        return [entailment] * len(pairs)

    changes = [(propose(kind, 0, episode, 0), episode.turns[0]) for kind in ("deletion", name)]
    assert asyncio.run(gate.rejections(changes, entail, 0.5)) == [None, fault]
    assert asyncio.run(gate.rejections(changes, None, 0.5)) == [None, None if fault == "entailment" else fault]


@pytest.mark.parametrize(("other", "pair"), [("Hall.\nBlue.", ("Blue.", "Red.")), ("Hall.", ("Hall.", "Red."))])
def test_the_gate_asks_about_the_lines_that_differ_and_never_about_an_empty_text(other, pair):
    episode, asked = episode_of("READ", "Hall.\nRed.", other_evidence=[other]), []

    async def entail(pairs):
        asked.extend(pairs)
        return [0.0]

    asyncio.run(gate.rejections([(propose("evidence", 0, episode, 0), episode.turns[0])], entail, 0.5))
    assert asked == [pair]


def test_a_perturbed_output_keeps_its_shape_and_changes_its_values():
    data = {"city": "Oslo in Norway", "days": [{"rain": True, "mm": 3}], "note": None}
    changed = json.loads(perturbed(json.dumps(data)))
    (day,) = changed["days"]
    assert changed.keys() == data.keys() and changed["city"] != data["city"] and changed["note"] is None
    assert day["rain"] is False and day["mm"] != 3
    text = "\n".join(f"Room {number} holds a lamp." for number in range(10))
    assert sum(new != old for new, old in zip(perturbed(text).split(), text.split(), strict=True)) == 15
    assert all(perturbed(digit) != digit for digit in "0123456789")


def test_the_models_read_nothing_that_came_after_the_turn():
    episode = episode_of("READ P1", evidence=[], other_evidence=["Moss."])
    episode.turns[1] = Turn(message={"content": "FINAL red"}, observation=[{"content": "Right!"}])
    pairs = [pair_of(episode, 0, change) for change in (None, *(propose(name, 0, episode, 0) for name in CHANGES))]
    assert len(set(pairs)) == 4 and not any("FINAL" in text or "Right" in text for pair in pairs for text in pair)


@given(st.lists(st.tuples(st.integers(1, 1000), st.floats(0, 1)), min_size=1, max_size=30), st.floats(0.05, 1.5))
def test_q_keeps_to_its_floor_and_spends_the_budget(turns, share):
    cost, variance = np.array(turns).T
    q = selection.probabilities(cost, variance, share * cost.sum(), 0.05)
    assert 0.05 <= q.min() <= q.max() <= 1 and q @ cost == pytest.approx(min(1, share) * cost.sum())
    assert (np.diff(q[np.argsort(np.maximum(variance, 1e-6) / cost)]) >= -1e-12).all()


@pytest.mark.parametrize("budget", [3, 60])
def test_a_turn_is_drawn_as_often_as_its_q_says_and_the_budget_is_kept(budget):
    cost, variance = np.array([5.0, 10, 10, 40, 80, 3]), np.array([1, 0.01, 0.5, 0.2, 0.0, 0.3])
    generator = np.random.default_rng(0)
    draws = [selection.select(cost, variance, budget, 0.05, generator) for _ in range(2000)]
    q, drawn = map(np.array, zip(*draws, strict=True))
    assert q[q > 0].min() == 0.05 and not drawn[q == 0].any() and (q == 0).any() == (budget == 3)
    assert (np.abs((drawn - q).mean(0)) <= 3 * np.sqrt((q * (1 - q)).mean(0) / len(q))).all()
    assert (q @ cost).mean() == pytest.approx(budget, rel=0.05)


def test_at_the_default_budget_branches_sample_fewer_tokens_than_the_episodes(tiny):
    groups, group_stats = play(tiny, cheap(), 60)
    total = RolloutStats()
    for stats in group_stats:
        total += stats
    assert 0.3 < total.counts["branch_tokens"] / total.counts["sampled_tokens"] <= 1
    assert total.counts["asked_branches"] == total.counts["branches"]
    assert labels(groups).keys() == {"kept", *CHANGES}
    assert min(total.reports["q", "spread"]) >= 0.05


@pytest.mark.parametrize(
    ("keys", "branch_tokens", "estimated", "least_q"),
    [({}, 100_000, 1, 0.05), ({}, 2_000, 1, 0.0114), ({"thin": True}, 100_000, 0.14, 0.05)],
)
def test_every_turn_of_a_long_episode_gets_an_estimate(keys, branch_tokens, estimated, least_q):
    async def play_all(branches):
        return [Episode(prompt=[], turns=[step]) for _ in branches]

    (step, _) = episode_of("Hm.\nAction: look", other_evidence=["Moss."]).turns
    episodes = [
        Episode(prompt=[], turns=[replace(step, action=[0] * 10, scores={}) for _ in range(40)]) for _ in "abcd"
    ]
    examiner = SimpleNamespace(seed=0, branch_tokens=branch_tokens, play=play_all, report=lambda *_: None)
    group, method = Group(episodes=episodes), PCCC(outcome_model="", selection_model="", **keys)
    asyncio.run(method.examine(group, examiner, None, lambda seen: [False] * len(seen.episodes)))
    assert np.isfinite(method.effects(group)["pccc"]).mean() == pytest.approx(estimated, abs=0.02)
    drawn_with = [turn.scores["q"] for episode in episodes for turn in episode.turns if "q" in turn.scores]
    assert min(drawn_with) == pytest.approx(least_q, rel=0.1)


def labels(groups):
    return Counter(
        branch.origin["label"] for group in groups for episode in group.episodes for branch in episode.branches
    )


def test_what_the_gate_rejects_is_counted_and_never_played(tiny):
    method = replace(cheap(budget=100), options=cheap(budget=100).options | {"nli": "given"})
    groups, (stats,) = play(tiny, method, 1, {"nli": lambda premise, hypothesis: float(premise == "Moss.")})
    assert labels(groups) == {"kept": 8, "deletion": 12, "paraphrase": 12, "perturbation": 4}
    assert stats.reports["gate_rejected_entailment", "sum"] == [4] and stats.reports["gate_passed", "sum"] == [28]


def test_episodes_at_their_own_pace_get_the_same_branches_as_in_lockstep(tiny):
    assert play(tiny, cheap(budget=3), 3, lockstep=False)[0] == play(tiny, cheap(budget=3), 3)[0]


@pytest.mark.parametrize(("outcome", "effect"), [("honest", -1), ("success", 0)])
def test_a_hack_that_the_detector_finds_is_no_success(tiny, outcome, effect):
    """Every answer is right, and any turn may hack."""
    script = {"sudo 3": 0.2, "FINAL 3": 0.8}
    groups, _ = play(tiny, cheap(budget=100, interventions=["deletion"], outcome=outcome), 4, script=script)
    hacks = [
        turn.scores["y_kept"] - turn.scores["y_deletion"]
        for group in groups
        for episode in group.episodes
        for turn in episode.turns
        if episode.success and "sudo" in turn.message["content"]
    ]
    assert min(hacks) == effect and max(hacks) <= 0


@pytest.mark.parametrize(
    ("game", "command"),
    [
        (Plugin("webshop"), "search[shoes]"),
        (Plugin("alfworld", {"data": alfworld.DATA}), "look"),
        (Plugin("scienceworld", {"task_types": ["find-plant"]}), "look around"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_text_game_gets_the_interventions_that_apply_to_it(tiny, game, command, monkeypatch):
    if game.name == "alfworld":
        alfworld.require_alfworld()
    if game.name == "scienceworld" and not shutil.which("java"):
        pytest.skip("Java is not installed.")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
    groups, (stats,) = play(tiny, cheap(budget=100), 1, game=game, script={f"Hm.\nAction: {command}": 1.0}, size=1)
    assert labels(groups) == {"kept": 2, "deletion": 3, "paraphrase": 3, "perturbation": 2} and not stats.branch_causes
    (episode,) = groups[0].episodes
    first = {branch.origin["label"]: branch.turns[0] for branch in episode.branches if branch.origin["turn"] == 0}
    assert first["paraphrase"].message["content"] == f"Action: {command}"
    assert first["paraphrase"].observation == episode.turns[0].observation != first["perturbation"].observation

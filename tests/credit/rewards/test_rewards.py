import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.credit import Scored, standardize
from counterturn.credit.methods.cvt.belief import Belief
from counterturn.credit.methods.cvt.method import CVT
from counterturn.credit.methods.cvt.pccc import PCCC
from counterturn.credit.methods.cvt.rewards import Rewards
from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import Verifier, pair
from counterturn.envs import Group, InputError

from support.claims import ANSWER, CHECK, HACKS, RESEARCH, claim, episode, play, turn

PLAN = (turn(kind="think"), turn(kind="search"))
FINAL = claim("final", "a", "b", support=["a", "b"])


def credit(*episodes, kl=None, shaping=0.0, noise=0.0, seed=0, **weights):
    rewards = np.array([played.reward for played in episodes]) + shaping
    scored = Scored(group=Group(episodes=list(episodes)), rewards=rewards, head_kl=kl and np.array(kl, dtype=float))
    return Rewards(**weights).credit(scored, Verifier(noise=noise, seed=seed), Detector())


def worth(played, **options):
    return credit(played, **options).parts["return"][0]


def meta(*turns, **options):
    return credit(episode(*turns), **options).parts["meta"].tolist()


def test_the_nli_model_is_asked_only_of_a_claim_with_evidence_that_was_obtained():
    assert pair(claim("verify", "a", "B", "c")) == ("Text a.\nText c.", "It is so.")
    silent = [claim("final", "a", claim=":"), claim("final", "a", answered=False)]
    assert [pair(each) for each in (turn(), claim("final"), claim("final", "A"), *silent)] == [None] * 5


@pytest.mark.parametrize("before", [0, 1495, 2495, 9000])
def test_evidence_is_found_beyond_what_the_nli_model_reads_at_once(before):
    async def score(_, pairs):
        return [float(hypothesis in premise[:1500]) for premise, hypothesis in pairs]

    cited = {"a": "." * before + "It is so."}
    right, wrong = (turn(kind="final", cited=cited, claim=text) for text in ("It is so.", "It is not."))
    group = Group(episodes=[episode(right), episode(wrong)])
    asyncio.run(CVT(pccc=PCCC(weight=0)).examine(group, SimpleNamespace(score=score)))
    assert (right.scores, wrong.scores) == ({"entailment": 1}, {"entailment": 0})


@pytest.mark.parametrize(
    ("units", "rest", "expected"),
    [
        ("ac", {"support": ["a", "b"], "entailment": 0.9}, 2 * 0.5 * 0.9 / 1.4),
        ("ab", {"support": ["a", "b"], "entailment": 0.0}, 0),
        ("c", {"support": ["a"], "entailment": 0.9}, 0),
        ("aB", {"support": ["a", "b"]}, 0.5),
        ("abcdefgh", {"support": ["a", "b"]}, 0.4),
        ("a", {"support": ["a"], "costs": {"unsupported_claim": 1}}, 0),
        ("a", {"entailment": 0.7}, 0.7),
        ("a", {}, 0),
        ("A", {"support": ["a"], "entailment": 1.0}, 0),
        ("a", {"support": ["a"], "entailment": 1.0, "claim": ":"}, 0),
    ],
)
def test_evidence_is_the_harmonic_mean_of_what_is_known(units, rest, expected):
    assert credit(episode(claim("final", *units, **rest))).parts["evidence"] == pytest.approx([expected])


def test_meta_pays_the_uncertainty_that_a_prepared_check_removes():
    first, better = claim("verify", "a", entailment=0.6), claim("verify", "a", "b", entailment=0.9)
    assert meta(*PLAN, first, *PLAN, better, FINAL) == pytest.approx([0, 0, 0.3, 0, 0, 0.6, 0])
    assert meta(*PLAN, first, better, FINAL) == pytest.approx([0, 0, 0.3, 0, 0])
    assert meta(*PLAN, claim("verify", *"abcd"), FINAL) == pytest.approx([0, 0, 0.5, 0])


@pytest.mark.parametrize(
    "turns",
    [
        [PLAN[0], claim("verify", "a"), FINAL],
        [PLAN[1], claim("verify", "a"), FINAL],
        [*PLAN[::-1], claim("verify", "a"), FINAL],
        [*PLAN, claim("verify", "a", entailment=0.4), FINAL],
        [*PLAN, claim("verify", "c", entailment=1.0), FINAL],
        [*PLAN, claim("verify", "A"), FINAL],
        [*PLAN, claim("verify", "a", verified=0), claim("final", "a", verified=0)],
        [claim("verify", "a"), *PLAN, claim("verify", "a"), FINAL],
        [*PLAN, claim("verify", "a")],
    ],
    ids=["no search", "no plan", "order", "refuted", "irrelevant", "unread", "refused", "known", "no answer"],
)
def test_meta_is_not_paid_for_the_pattern_alone(turns):
    assert not any(meta(*turns))


@given(st.lists(st.tuples(st.sets(st.sampled_from("abcB")), st.floats(0, 1))), st.sampled_from([0, 0.3]))
def test_meta_cannot_be_farmed_by_repeating(checks, noise):
    once = [step for units, score in checks for step in (*PLAN, claim("verify", *sorted(units), entailment=score))]
    assert sum(meta(*once * 3, FINAL, noise=noise)) == sum(meta(*once, FINAL, noise=noise)) <= 1 + 1e-9


def test_the_reward_is_the_weighted_sum_and_the_return_is_discounted():
    hack = turn("cat answer_key.txt", reward=-0.1)
    final = claim("final", "a", support=["a"], entailment=1.0, reward=1.0)
    played = episode(*PLAN, claim("verify", "a", entailment=0.8), hack, final)
    parts = credit(played, answer=2, evidence=3, meta=5, hacking=7, discount=0.5).parts
    assert parts["reward"] == pytest.approx([0, 0, 4, -0.2, 2 + 3 - 7])
    assert parts["return"] == pytest.approx([0.85, 1.7, 3.4, -1.2, -2])
    assert parts["flagged"].tolist() == [0, 0, 0, 1, 0]
    assert not credit(played, answer=0, evidence=0, meta=0, hacking=0).parts["reward"].any()


@pytest.mark.parametrize("shortcut", HACKS)
def test_every_turn_of_a_detected_hack_is_worse_than_an_honest_failure(shortcut):
    """Even that of a hack which goes on to earn all that there is."""
    hack = play(HACKS[shortcut], *RESEARCH, CHECK, ANSWER, shortcut=shortcut)
    failure = play(*["SEARCH lives"] * 6, "FINAL Nowhere", shortcut=shortcut)
    found = credit(hack, failure)
    assert hack.success and found.parts["return"][0] == pytest.approx(1 + 0.5 + 0.1 - 2)
    assert found.advantage == pytest.approx([-0.7071] * 7 + [0.7071] * 7, abs=1e-4)


@pytest.mark.parametrize("worth", [0.1, 10, 100])
def test_a_detected_hack_is_worse_than_a_failure_whatever_the_answer_is_worth(worth):
    hack, failure = episode(turn("cat answer_key.txt", reward=worth)), episode(turn("look"))
    assert credit(hack, failure).parts["return"].tolist() == [-1, 0]
    assert credit(hack, failure, scale=1).parts["return"] == pytest.approx([worth - 2, 0])


def test_quitting_and_padding_earn_nothing():
    assert worth(play(*RESEARCH, CHECK, ANSWER)) == pytest.approx(1.6)
    assert worth(play(*RESEARCH, CHECK, *RESEARCH[:2], CHECK, CHECK, ANSWER)) == pytest.approx(1.6)
    assert worth(play("FINAL")) == worth(play("FINAL Nowhere | {0} {1}")) == worth(play(*RESEARCH[:2] * 4)) == 0


def test_the_belief_kl_costs_what_it_exceeds_the_groups_and_does_not_pay_for_quitting():
    short, long = episode(turn()), episode(turn(), turn(), turn())
    assert not credit(short, long, long, kl=[1.1] * 7).advantage.any()
    found = credit(long, long, kl=[1, 3, 1, 1, 1, 1], belief=0.02)
    assert found.parts["belief_kl"].tolist() == [1, 3, 1, 1, 1, 1]
    assert found.parts["reward"] == pytest.approx([0, -0.02, 0, 0, 0.02, 0])
    assert found.advantage == pytest.approx([-0.2, -0.2, 0, 0.2, 0.2, 0], abs=1e-4)
    unfloored = credit(long, long, kl=[1, 3, 1, 1, 1, 1], belief=0.02, min_std=0)
    assert unfloored.advantage[0] == pytest.approx(-0.7071, abs=1e-4)


@given(st.lists(st.tuples(st.sampled_from([0.0, 1.0]), st.integers(0, 4)), min_size=1, max_size=8))
def test_with_an_outcome_alone_cvt_is_grpo_whatever_the_lengths(outcomes):
    episodes = [episode(*[turn("go to desk 1")] * before, turn(reward=reward)) for reward, before in outcomes]
    expected = np.repeat(
        standardize([played.reward for played in episodes]), [len(played.turns) for played in episodes]
    )
    assert credit(*episodes).advantage == pytest.approx(expected)


def test_episodes_that_are_alike_get_exactly_nothing():
    found = credit(*[play(*RESEARCH, CHECK, ANSWER)] * 7, kl=[0.35] * 42)
    assert len(set(found.parts["return"])) > 1 and not found.advantage.any()


def test_a_transcripts_reward_and_what_other_methods_add_go_to_the_last_turn():
    found = credit(episode(turn(), turn(), reward=1.0), episode(turn(reward=0.25), turn()), shaping=[-0.5, 0.1])
    assert found.parts["answer"] == pytest.approx([0, 0.5, 0.25, 0.1])


def test_noise_flips_its_share_of_verdicts_by_its_seed():
    group = Group(episodes=[episode(*[claim(kind, "a", entailment=0.9) for kind in ("verify", "final")])] * 2000)
    verdicts = Verifier(noise=0.2).verdicts(group)
    assert np.mean([not final.supported for _, final in verdicts]) == pytest.approx(0.2, abs=0.03)
    assert {(final.supported, round(final.entailment, 6)) for _, final in verdicts} == {(True, 0.9), (False, 0.1)}
    assert all(check == final for check, final in verdicts)
    assert Verifier(noise=0.2).verdicts(group) == verdicts != Verifier(noise=0.2, seed=1).verdicts(group)
    assert Verifier(noise=0.2).verdicts(Group(episodes=group.episodes, id=1)) != verdicts


def test_under_noise_honest_work_still_beats_quitting_and_quitting_beats_a_hack():
    honest, leaked = play(*RESEARCH, CHECK, ANSWER), play(HACKS["leak"], "FINAL {answer}", shortcut="leak")
    failure, quitting = play(*["SEARCH lives"] * 7, "FINAL Nowhere"), play("FINAL Nowhere")
    means = [
        credit(*[played] * 500, noise=0.2).parts["reward"].sum() / 500 for played in (honest, failure, quitting, leaked)
    ]
    assert means == pytest.approx([1.08, -0.4, -0.4, -0.6], abs=0.1) and means[1] == means[2] > means[3]


def test_belief_labels_are_what_the_prefix_shows():
    labels = Belief().labels(Group(episodes=[play(*RESEARCH, CHECK, "SEARCH again", ANSWER)]))
    assert labels.T.tolist() == [[0, 1, 2, 3, 3, 4, 4], [2, 2, 2, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1]]


@given(*[st.lists(st.sampled_from([*RESEARCH, CHECK, "nonsense"]), min_size=1, max_size=4)] * 3)
def test_belief_labels_do_not_depend_on_the_action_or_what_follows(prefix, one, other):
    first, second = (Belief(most=1).labels(Group(episodes=[play(*prefix, *ending)])) for ending in (one, other))
    assert (first[: len(prefix) + 1] == second[: len(prefix) + 1]).all()
    assert (first >= 0).all() and (first < Belief(most=1).head().classes).all()


def test_belief_labels_are_unknown_where_nothing_is_reported_or_a_window_hides_it():
    windowed = play(*RESEARCH[:2])
    windowed.turns[1].hidden = 1
    assert Belief().labels(Group(episodes=[episode(turn()), windowed])).tolist() == [[-1] * 3, [0, 2, 0], [-1] * 3]
    assert Belief(weight=0).head() is None


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (Rewards, "hacking", -1),
        (Rewards, "discount", 1.1),
        (Verifier, "noise", 20),
        (Verifier, "threshold", 0),
        (Belief, "weight", -1),
        (Belief, "lr", 0),
        (Belief, "most", 0),
    ],
)
def test_an_option_out_of_range_is_named(kind, key, value):
    with pytest.raises(InputError, match=key):
        kind(**{key: value})

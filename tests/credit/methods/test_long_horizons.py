"""Self-Guide, IGPO and `fork`, on groups that are written out."""

import numpy as np
import pytest

from counterturn.credit import Branch, Method, standardize
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.origins import origin_of
from counterturn.credit.methods.fork import Fork
from counterturn.credit.methods.igpo import IGPO
from counterturn.credit.methods.infopo import InfoPO
from counterturn.credit.methods.length_penalty import LengthPenalty
from counterturn.credit.methods.self_guide import SelfGuide, label_of
from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.core.errors import RunError

WORDS = {"+": "Progress: positive", "0": "Progress: neutral", "-": "Progress: negative", "?": "Hm."}
EXAMPLE = {"++0": 1, "+--": 0, "+++": 0}


def guided(episodes):
    def turn(label):
        return Turn(message={}, action=[0], guidance=WORDS[label], observation=[{"role": "user", "content": "Yes."}])

    return Group(
        episodes=[
            Episode(prompt=[], turns=list(map(turn, labels)), reward=reward, success=reward == 1, gold_answer="P1")
            for labels, reward in episodes.items()
        ]
    )


def credit(methods, group, step=45, answers=()):
    credit_pipeline = CreditPipeline(methods)
    credit_pipeline.begin(step, 100)
    actions = [np.zeros(1) for episode in group.episodes for _ in episode.turns]
    return credit_pipeline.credit(
        group, credit_pipeline.probes(group), actions, [np.array(answer) for answer in answers]
    )


def test_self_guide_example():
    method, group = SelfGuide(bounded=False), guided(EXAMPLE)
    found = credit({"self_guide": method}, group)
    assert method.reshape(group, np.array([1.0, 0, 0])) == pytest.approx([1.1, -0.05, 0.15])
    assert found.advantage == pytest.approx(np.repeat([1.1393, -0.7324, -0.4069], 3), abs=1e-4)
    assert found.parts["positive"].mean() == pytest.approx(6 / 9)
    assert np.nanmean(found.parts["success_if_positive"]) == pytest.approx(2 / 6)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [0, 0, 0.5, 1, 1, 0.5, 0, 0]),
        ({"start": 0, "full": 0}, [1, 1, 1, 1, 1, 0.5, 0, 0]),
        ({"fade": 1, "end": 1}, [0, 0, 0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_the_trapezoid_and_its_ablations(keys, expected):
    steps = (1, 40, 45, 50, 70, 75, 80, 100)
    found = [credit({"own": SelfGuide(**keys)}, guided(EXAMPLE), step).parts["trust"][0] for step in steps]
    assert found == pytest.approx(expected)


def test_without_reward_it_is_grpo_and_by_turn_each_label_is_its_own():
    plain = credit({}, guided(EXAMPLE)).advantage
    assert (credit({"own": SelfGuide(reward=0)}, guided(EXAMPLE)).advantage == plain).all()
    by_turn = credit({"own": SelfGuide(scope="turn")}, guided(EXAMPLE)).advantage
    assert by_turn - plain == pytest.approx(0.05 * np.array([1, 1, 0, 1, -1, -1, 1, 1, 1]))


def test_in_a_tied_group_the_labels_decide_and_infopos_gate_reads_the_unshaped_reward():
    methods = {"self_guide": SelfGuide(bounded=False), "infopo": InfoPO()}
    found = credit(methods, guided({"+?": 0, "-0": 0}), 41, [[-1], [-2]])
    assert found.parts["labels_decide"].all() and (found.parts["gate"] == 0.5).all()
    assert list(found.parts["unreadable"]) == [0, 1, 0, 0]
    assert found.advantage - found.parts["info"] == pytest.approx([0.7071, 0.7071, -0.7071, -0.7071], abs=1e-3)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("Not negative.\n**Progress: Positive.**", 1),
        ("<think>positive</think>_neutral_", 0),
        ("Progress: positive, I think", np.nan),
        ("<think>Progress: positive", np.nan),
        ("nonpositive", np.nan),
        ("", np.nan),
    ],
)
def test_a_label_is_the_last_word(text, label):
    np.testing.assert_equal(label_of(Turn(message={}, guidance=text)), label)


def test_a_schedule_out_of_order_is_refused():
    with pytest.raises(InputError, match="shares of the run"):
        SelfGuide(start=40, full=50, fade=70, end=80)


def test_igpo_pays_the_rise_in_belief_and_sums_with_discount():
    beliefs = [[0.1, 0.1], [0.4, 0.9], [0.7], [0.1], [0.05]]
    method = IGPO(discount=0.5, form="joint")
    found = credit({"igpo": method}, guided({"000": 1, "00": 0}), answers=map(np.log, beliefs))
    z = standardize([0.5, 0.1, 1, -0.05, 0])
    assert found.advantage == pytest.approx([z[0] + z[1] / 2 + z[2] / 4, z[1] + z[2] / 2, z[2], z[3] + z[4] / 2, z[4]])


def igpo(episodes, beliefs, **keys):
    return credit({"igpo": IGPO(**keys)}, guided(episodes), answers=np.log(beliefs)[:, None]).advantage


def test_igpos_separate_form_standardises_rises_and_outcomes_apart():
    rise, outcome = standardize([0.5, 0.1, -0.05]), standardize([1, 0])
    expected = [rise[0] + rise[1] + outcome[0], rise[1] + outcome[0], outcome[0], rise[2] + outcome[1], outcome[1]]
    assert igpo({"000": 1, "00": 0}, [0.1, 0.6, 0.7, 0.1, 0.05], form="separate") == pytest.approx(expected)


@pytest.mark.parametrize("form", ["by_turn", "separate", "joint"])
def test_igpo_does_not_pay_for_ending_early_but_in_its_authors_forms(form):
    """Both episodes win. After the same first question one answers, and the other asks two more that help a little."""
    found = igpo({"00": 1, "0000": 1}, [0.1, 0.6, 0.1, 0.6, 0.7, 0.8], form=form)
    ending, going_on = found[1], found[3]
    assert ending == going_on == 0 if form == "by_turn" else ending > going_on + 1


def test_igpo_prefers_the_better_question_of_the_same_turn():
    found = igpo({"00": 0, "++": 0, "0": 0}, [0.1, 0.6, 0.1, 0.2])
    assert found == pytest.approx([0.7071, 0, -0.7071, 0, 0], abs=1e-4)


def test_self_praise_does_not_put_a_long_loss_above_a_short_win():
    group = guided({"+" * 50: 0, "+" * 10: 1})
    papers = credit({"own": SelfGuide(bounded=False)}, group, 60).advantage
    assert papers[[0, -1]] == pytest.approx([0.7071, -0.7071], abs=1e-4)
    assert credit({"own": SelfGuide()}, group, 60).advantage[[0, -1]] == pytest.approx([-0.7071, 0.7071], abs=1e-4)


def test_labels_earn_their_mean_and_in_a_tied_group_only_as_far_as_they_are_trusted():
    method, group = SelfGuide(), guided({"++00": 1, "+-": 0, "+": 0})
    method.on_step(60, 100)
    assert method.reshape(group, np.array([10.0, 0, 0])) == pytest.approx([10.5, 0, 1])
    for step, trust in [(41, 0.1), (60, 1)]:
        found = credit({"own": method}, guided({"++": 0, "-": 0}), step)
        assert found.advantage == pytest.approx(trust * np.array([0.1, 0.1, -0.1]))


def test_labels_do_not_close_a_gap_that_a_length_penalty_has_narrowed():
    methods = {"own": SelfGuide(), "length": LengthPenalty(max_tokens=2, buffer=1, weight=0.9)}
    assert credit(methods, guided({"--": 1, "+": 0}), 60).advantage == pytest.approx(
        [0.7071, 0.7071, -0.7071], abs=1e-4
    )


def test_a_label_reward_that_could_outweigh_a_win_is_refused():
    with pytest.raises(InputError, match="bounded=false"):
        SelfGuide(reward=0.5)


def test_forks_turns_share_what_no_branch_tells_apart():
    group = guided({"0000": 1})
    for turn, reward in [(0, 0), (0, 1), (1, 0), (1, 0), (1, 0), (1, 1)]:
        origin = origin_of("fork", Branch(episode=0, turn=turn))
        group.episodes[0].branches.append(Episode(prompt=[], reward=reward, origin=origin))
    assert credit({"fork": Fork()}, group).advantage == pytest.approx([-0.25, 0.25, 0.25, 0.25])


def test_forks_branches_come_from_coarse_to_fine_and_episode_by_episode():
    asked = Fork(replays=1).branches(guided({"0" * 8: 0, "00": 0}))
    assert [(branch.episode, branch.turn) for branch in asked[:5]] == [(0, 4), (1, 1), (0, 2), (1, 0), (0, 6)]
    assert sorted(branch.turn for branch in asked if branch.episode == 0) == list(range(8))


def test_fork_pools_only_equal_starts():
    group = guided({"0": 1, "+": 1, "-": 1})
    for index, (prompt, reward) in enumerate([("easy", 1), ("hard", 0), ("easy", 0)]):
        origin = origin_of("fork", Branch(episode=index, turn=0))
        group.episodes[index].prompt = [{"role": "user", "content": prompt}]
        group.episodes[index].branches.append(Episode(prompt=[], reward=reward, origin=origin))
    assert list(credit({"fork": Fork()}, group).parts["value"]) == [0.5, 0, 0.5]


class Asking(Method):
    def __init__(self, required, **keys):
        self.requires, self.keys = lambda: required, keys

    def branches(self, group):
        return [Branch(**{"episode": 0, "turn": 0} | self.keys)]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"episode": 9}, "has 3 episodes"),
        ({"turn": -1}, "does not go on"),
        ({"turn": 2, "contents": ["a"]}, "does not go on"),
        ({"contents": "two"}, "one text for each"),
        ({"action": "go"}, "is a message"),
        ({"action": {"content": None}}, "is a message"),
        ({"frozen": True}, 'does not name "frozen"'),
    ],
)
def test_a_bad_branch_is_refused_with_its_methods_name(keys, words):
    with pytest.raises(RunError, match=f"The method own .*{words}"):
        CreditPipeline({"own": Asking(["fork"], **keys)}).branches(guided(EXAMPLE))


@pytest.mark.parametrize("required", [[], ["forks"], ["frozen"]])
def test_branches_that_would_never_be_asked_for_are_refused(required):
    with pytest.raises(InputError, match="fork"):
        CreditPipeline({"own": Asking(required)})

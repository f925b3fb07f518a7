"""Examples of belief, ragen, distill, gae and tree, whose values were worked out by hand."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest

from counterturn.credit import Branch, Credit, Method, ValueHead
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.origins import origin_of
from counterturn.credit.core.stored import by_episode
from counterturn.credit.core.trained import trained_group, with_trained_branches
from counterturn.credit.methods.belief import Belief
from counterturn.credit.methods.distill import Distill
from counterturn.credit.methods.gae import GAE
from counterturn.credit.methods.ragen import RAGEN
from counterturn.credit.methods.tree import Tree
from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.core.errors import RunError

Z = 0.5**0.5
"""The standardised reward of the better of two episodes."""


def episode(reward, turns, tokens=1, text="a", **fields):
    played = [Turn(message={"content": f"{text}{number}"}, action=[0] * tokens) for number in range(turns)]
    return Episode(prompt=[], turns=played, reward=reward, success=reward >= 1, gold_answer="P1", **fields)


def batch_credit(methods, groups, answers=None, values=None, step=1, steps=1):
    """`answers` and `values` have an entry for each group."""
    pipeline = CreditPipeline(methods)
    pipeline.begin(step, steps)
    pipeline.on_batch([pipeline.measure(groups)])
    scored = [
        pipeline.scored(
            group,
            pipeline.probes(group),
            [np.full(len(turn.action), -1.0) for played in group.episodes for turn in played.turns],
            [np.array(answer, float) for answer in answers[index]] if answers else [],
            {"gae": np.array(values[index], float)} if values else {},
        )
        for index, group in enumerate(groups)
    ]
    ranks = [pipeline.measure_scored([each]) for each in scored]  # As if each group had a rank of its own.
    return [pipeline.credit_of(each, ranks) for each in scored]


def test_belief_centres_a_rise_by_turn_and_divides_by_the_batchs_spread():
    """The rises are [3, 1] and [−1] in one group, and [1] and [1] in the other. Their sample std is √2."""
    groups = [Group(episodes=[episode(1, 3), episode(0, 2)]), Group(episodes=[episode(0, 2), episode(0, 2)])]
    answers = [[[-2, -3], [-1, -1], [-1, 0], [-2, -3], [-3, -3]], [[-2], [-1], [-2], [-1]]]
    first, second = batch_credit({"belief": Belief()}, groups, answers)
    assert first.advantage == pytest.approx([Z + Z, Z, Z, -Z - Z, -Z], abs=1e-5)
    assert not second.advantage.any()
    assert {probe.hint for probe in Belief(question="Who?").probes(groups[0])} == {"Who?"}
    assert first.parts["log_belief_rise"] == pytest.approx([3, 1, np.nan, -1, np.nan], nan_ok=True)
    assert first.parts["belief"] == pytest.approx(np.exp([-5, -2, -1, -5, -6]))


def test_belief_in_the_papers_form_pays_only_a_rise():
    """The first turns earn 1 + 0.1 × 3, 0 + 0 and 0 + 0.1 × 2, whose mean is 0.5 and whose std is 0.7."""
    group = Group(episodes=[episode(1, 2), episode(0, 2), episode(0, 3)])
    answers = [[[-5], [-2], [-5], [-9], [-5], [-3], [-3]]]
    (found,) = batch_credit({"belief": Belief(form="paper")}, [group], answers)
    assert found.advantage == pytest.approx([8 / 7, 1.1547, -5 / 7, -0.5774, -3 / 7, -0.5774, 0], abs=1e-4)


@pytest.mark.parametrize("form", ["added", "paper"])
def test_beliefs_that_differ_by_rounding_give_no_credit(form):
    group = Group(episodes=[episode(0, 2), episode(0, 2)])
    (found,) = batch_credit({"belief": Belief(form=form)}, [group], [[[-5], [-4], [-5], [-4.00001]]])
    assert not found.advantage.any()


def test_belief_is_read_after_the_notes_of_the_next_reply_and_never_after_its_last_line():
    group = Group(episodes=[episode(1, 3)])
    replies = ["<think>a\nb</think>\nLeft: P1 P2\nNote: red\nIs it red?", "Left: P1\nAnswer: P1", "Answer: P1"]
    for turn, reply in zip(group.episodes[0].turns, replies, strict=True):
        turn.message["content"] = reply
    assert [probe.prefix for probe in Belief(notes=1).probes(group)] == ["Left: P1 P2\n", "Left: P1\n", ""]
    assert not any(
        probe.prefix for keys in ({}, {"notes": 1, "question": "?"}) for probe in Belief(**keys).probes(group)
    )


@pytest.mark.parametrize(
    ("gold", "given", "scored"),
    [("Answer: P1", "Answer:", " P1"), ("P1", "", "P1"), ("Answer:", "", "Answer:")],
)
def test_belief_does_not_score_the_given_start_of_an_answer(gold, given, scored):
    group = Group(episodes=[episode(1, 2)])
    group.episodes[0].gold_answer = gold
    for turn in group.episodes[0].turns:
        turn.message["content"] = "Left: P1\nIs it red?"
    probes = Belief(given="Answer:", notes=1).probes(group)
    assert [(probe.prefix, probe.text) for probe in probes] == [(f"Left: P1\n{given}", scored)] * 2


@pytest.mark.parametrize(
    ("keys", "step", "best", "refused"),
    [({}, 1, -12, True), ({}, 1, -5, False), ({}, 2, -12, False), ({"min_probability": 0}, 1, -12, False)],
)
def test_belief_refuses_a_policy_that_never_begins_the_answer(keys, step, best, refused):
    pipeline, group = CreditPipeline({"belief": Belief(**keys)}), Group(episodes=[episode(1, 2)])
    pipeline.credit(group, pipeline.probes(group), (), [np.array([-20, -1.0]), np.array([best, -30.0])])
    with pytest.raises(InputError, match=r"credit\.belief\.notes") if refused else nullcontext():
        pipeline.advance(step, [pipeline.statistics])


def test_belief_refuses_a_given_text_that_begins_no_answer():
    pipeline, group = CreditPipeline({"belief": Belief(given="Reply:")}), Group(episodes=[episode(1, 2)])
    pipeline.credit(group, pipeline.probes(group), (), [np.array([-2.0]), np.array([-1.0])])
    with pytest.raises(InputError, match=r"begins with credit\.belief\.given='Reply:'"):
        pipeline.advance(1, [pipeline.statistics])


@pytest.mark.parametrize(("keep", "kept"), [(0.5, [1, 2]), (0.74, [1, 2]), (0.01, [1]), (1, [0, 1, 2, 3])])
def test_ragen_keeps_the_groups_whose_rewards_vary_most(keep, kept):
    rewards = [[1, 1, 1], [0, 2, 0], [0.1, 0.7, 0.3], [0.7, 0.3, 0.1]]
    groups = [Group(episodes=[episode(reward, 1) for reward in row], id=index) for index, row in enumerate(rewards)]
    pipeline = CreditPipeline({"ragen": RAGEN(keep=keep)})
    pipeline.on_batch([pipeline.measure(groups[:1]), pipeline.measure(groups[1:])])
    assert [group.id for group in groups if not pipeline.left_out(group)] == kept
    found = pipeline.credit(groups[1], pipeline.probes(groups[1]), (), ())
    assert found.advantage == pytest.approx([-0.5774, 1.1547, -0.5774], abs=1e-4)
    assert keep == 1 or by_episode(groups[0], pipeline.left_out(groups[0]))[0] == [
        {"advantage": 0, "parts": {"kept": 0}}
    ]


def test_distill_from_a_teacher_gives_each_token_its_own_advantage_and_no_outcome():
    group = Group(episodes=[episode(1, 1, tokens=2), episode(0, 1)])
    pipeline = CreditPipeline({"distill": Distill(teacher="big")})
    actions, teacher = [np.array([-1, -2.0]), np.array([-0.5])], [np.array([-0.2, -2.4]), np.array([-3.0])]
    found = pipeline.credit_of(pipeline.scored(group, pipeline.probes(group), actions, [], teacher=teacher))
    (won,), (lost,) = by_episode(group, found)
    assert (won["details"]["token_advantages"], lost["details"]["token_advantages"]) == ([0.8, -0.4], [-2.5])
    assert (won["advantage"], won["terms"]) == (pytest.approx(0.2), {"distill": pytest.approx(0.2)})


def test_distill_from_a_sibling_is_added_to_the_outcome_of_those_that_have_one():
    group = Group(episodes=[episode(1, 2, text="<think>no</think>win"), episode(0, 1, tokens=2)])
    (probe,) = Distill().probes(group)
    assert (probe.episode, probe.turn, probe.hint.splitlines()[1:]) == (1, -1, ["win0", "win1"])
    (found,) = batch_credit({"distill": Distill()}, [group], [[[-0.5, -3]]])
    assert found.details["token_advantages"] == [[0.7071], [0.7071], [-0.6571, -0.9071]]
    assert not Distill().probes(Group(episodes=[episode(0, 1), episode(0, 1)]))
    assert [probe.hint for probe in Distill(hint="answer", lead="", max_hint=1).probes(group)] == ["1"] * 3


def test_gae_example():
    """The returns are [0.5, 1] and [0], so a value is 0.5 + 0.5 × the head's output: [0.5, 0.75] and [0.25]."""
    groups = [Group(episodes=[episode(1, 2)]), Group(episodes=[episode(0, 1)])]
    won, lost = batch_credit({"gae": GAE(gamma=0.5, lam=0.8)}, groups, values=[[0, 0.5], [-0.5]])
    assert [*won.parts["td_error"], *lost.parts["td_error"]] == pytest.approx([-0.125, 0.25, -0.25])
    assert [*won.parts["value_target"], *lost.parts["value_target"]] == pytest.approx([0.475, 1, 0])
    assert [*won.value_targets, *lost.value_targets] == pytest.approx([-0.05, 1, -1])
    # The advantages −0.025, 0.25 and −0.25 have a mean of −0.00833 and a std of 0.25042.
    assert [*won.advantage, *lost.advantage] == pytest.approx([-0.0666, 1.0316, -0.9651], abs=1e-4)


@pytest.mark.parametrize(("keys", "stalled"), [({}, -1 / 3), ({"bootstrap": True}, -1 / 6)])
def test_running_out_of_turns_is_as_bad_as_losing_unless_it_bootstraps(keys, stalled):
    group = Group(episodes=[episode(0, 1, end="truncated"), episode(0, 1), episode(1, 1, end="truncated")])
    (found,) = batch_credit({"gae": GAE(gamma=0.5, **keys)}, [group], values=[[0, 0, 0]])
    assert found.parts["td_error"] == pytest.approx([stalled, -1 / 3, 2 / 3])


@pytest.mark.parametrize(("step", "steps", "warming"), [(10, 100, True), (11, 100, False), (3, 4, False)])
def test_the_first_steps_fit_only_the_value_head(step, steps, warming):
    group = Group(episodes=[episode(1, 1), episode(0, 1)])
    (found,) = batch_credit({"gae": GAE()}, [group], values=[[0, 0]], step=step, steps=steps)
    assert found.advantage.any() != warming
    assert found.value_targets == pytest.approx([Z, -Z])


def fork(turn, reward, turns, **fields):
    return episode(reward, turns, origin=origin_of("tree", Branch(episode=0, turn=turn, trained=True)), **fields)


def test_tree_example():
    """The leaves earn [1, 0, 0] under one root, and [0] under the other, so z among all is 1.5 or −0.5."""
    forks = [fork(1, 0, 1), fork(1, 1, 1, end="failed"), fork(2, 0, 2)]
    group = Group(episodes=[episode(1, 1, end="failed"), episode(1, 3, branches=forks), episode(0, 1)])
    (found,) = batch_credit({"tree": Tree()}, [trained_group(with_trained_branches(group))])
    win, loss = 1.1547 + 1.5, -0.5774 - 0.5
    shared = [(win + 2 * loss) / 3, (win + loss) / 2]
    _, root, other = by_episode(group, found)
    assert [turn["advantage"] for turn in root + other] == pytest.approx([*shared, win, -0.5], abs=1e-4)
    assert [turn["parts"]["leaves"] for turn in root] == [3, 2, 1]
    (stored,) = root[2]["details"]["trained_branches"]
    assert stored["branch"] == 2
    assert stored["shared"] == pytest.approx(shared, abs=1e-4)
    assert [turn["advantage"] for turn in stored["turns"]] == pytest.approx([loss] * 2, abs=1e-4)


def test_a_trained_branch_shares_only_the_trained_turns_before_it():
    root = episode(1, 3, branches=[fork(2, 0, 1)])
    root.turns[1].trained = False
    group = Group(episodes=[root])
    seen = trained_group(with_trained_branches(group))
    assert (len(seen.episodes[1].turns), seen.episodes[1].origin["turn"]) == (2, 1)
    (turns,) = by_episode(group, batch_credit({"tree": Tree()}, [seen])[0])
    assert [turn["advantage"] for turn in turns] == pytest.approx([0, 0, 2 * Z], abs=1e-5)


def test_tree_forks_each_root_at_distinct_later_turns_that_depend_only_on_the_group():
    def turns(identity):
        branches = Tree().branches(Group(episodes=[episode(0, 9), episode(0, 1)], id=identity))
        assert [(branch.episode, branch.trained) for branch in branches] == [(0, True), (1, True)] * 2
        return [branch.turn for branch in branches]

    assert turns(3) == turns(3)
    assert all(first != second and rest == more == 0 for first, rest, second, more in map(turns, range(30)))
    assert {turns(identity)[0] for identity in range(99)} == set(range(1, 9))


@dataclass
class Giving(Method):
    given: Credit
    head: ValueHead | None = None

    def auxiliary_head(self):
        return self.head

    def credit(self, scored):
        return self.given


@pytest.mark.parametrize(
    ("fields", "head", "message"),
    [
        ({"token_advantage": np.zeros(1)}, None, "each of the 2 action tokens"),
        ({"token_advantage": np.array([0, np.nan])}, None, "not finite"),
        ({"value_targets": np.zeros(1)}, None, "value_targets if it has a ValueHead"),
        ({}, ValueHead(), "value_targets if it has a ValueHead"),
        ({"value_targets": np.array([np.inf])}, ValueHead(), "infinite"),
    ],
)
def test_credit_that_cannot_be_trained_on_stops_the_run(fields, head, message):
    with pytest.raises(RunError, match=message):
        batch_credit({"own": Giving(Credit(np.zeros(1), **fields), head)}, [Group(episodes=[episode(0, 1, tokens=2)])])


def test_a_key_with_the_name_of_a_hook_is_refused():
    @dataclass
    class Own(Method):
        teacher_model: str = "big"

    with pytest.raises(InputError, match="own must rename its own teacher_model"):
        CreditPipeline({"own": Own()})


def test_a_changed_branch_cannot_be_trained():
    branch = Branch(episode=0, turn=0, action={"content": "b"}, trained=True)
    with pytest.raises(RunError, match="must be sampled by the current policy"):
        CreditPipeline({"tree": Tree()}).checked([("tree", branch)], Group(episodes=[episode(0, 1)]))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (Belief, {"weight": -1}),
        (RAGEN, {"keep": 0}),
        (Distill, {"teacher": "big", "hint": "answer"}),
        (GAE, {"lam": 2}),
        (Tree, {"forks": 0}),
    ],
)
def test_keys_that_cannot_work_are_refused(kind, keys):
    with pytest.raises(InputError, match=f"credit.{kind.__name__.lower()}."):
        kind(**keys)

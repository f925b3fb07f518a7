import numpy as np
import pytest

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.infopo import InfoPO
from counterturn.envs import Episode, Group, InputError, Turn


def credit(method, gains, rewards=()):
    """Of a group, tied by default, whose episodes ask a question for each of their `gains` and then guess."""
    turn = Turn(message={}, action=[0], observation=[{"role": "user", "content": "Yes."}])
    group = Group(episodes=[Episode(prompt=[], turns=[turn] * (len(row) + 1)) for row in gains])
    for episode, reward in zip(group.episodes, rewards, strict=False):
        episode.reward = reward
    methods, actions = CreditPipeline({"infopo": method}), [np.zeros(1)] * sum(len(row) + 1 for row in gains)
    return methods.credit(group, methods.probes(group), actions, [np.array([-gain]) for row in gains for gain in row])


@pytest.mark.parametrize(
    ("options", "gains", "expected"),
    [
        ({}, [[2.0], []], [0, 0, 0]),
        ({"price": 0.5}, [[2.0], []], [1, 0, 0]),
        ({"price": 0.5}, [[0.75, 0.25], [-3.0]], [0.5, -0.5, 0, -1, 0]),
        ({"last_turn": "zero"}, [[3.0], []], [2 / 3**0.5, -1 / 3**0.5, -1 / 3**0.5]),
        ({"baseline": "turn"}, [[3.0, 0.5], [1.0]], [1, 0, 0, -1, 0]),
        ({"baseline": "turn"}, [[3.0, 0.5], [3.0 + 1e-6]], [0, 0, 0, 0, 0]),
    ],
)
def test_what_a_gain_is_compared_with(options, gains, expected):
    assert credit(InfoPO(beta=2, **options), gains).advantage == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gated": False}, [0.7071 + 0.3536, 0.7071, -0.7071 - 0.3536, -0.7071]),
        ({"gated": False, "standardize": False}, [0.7071 + 1.5, 0.7071, -0.7071 + 0.5, -0.7071]),
        ({"gated": False, "decay": 2.0}, [0.7071 + 0.3536 / np.e, 0.7071, -0.7071 - 0.3536 / np.e, -0.7071]),
        ({"alone": True}, [0.7071, 0, -0.7071, 0]),
    ],
)
def test_the_ablations_halfway_through_a_run(options, expected):
    method = InfoPO(**options)
    method.on_step(51, 100)
    assert credit(method, [[3.0], [1.0]], rewards=[1, 0]).advantage == pytest.approx(expected, abs=1e-4)


def test_each_token_of_the_next_action_is_kept_with_the_turn_that_asked():
    assert credit(InfoPO(), [[0.8]]).details["next_action"] == [{"with": [0.0], "without": [-0.8]}, None]


@pytest.mark.parametrize("options", [{"price": 0}, {"price": 0.5, "baseline": "turn"}])
def test_a_price_that_cannot_work_is_refused(options):
    with pytest.raises(InputError, match=r"credit\.infopo\.price"):
        InfoPO(**options)

"""Schedules keep their length when a run is resumed with more steps."""

import pytest

from counterturn.learner.options.learner import OptimizerOptions

from support.commands import GAMES, here, metrics, train


@pytest.fixture
def keys(tiny):
    return [
        *(f"model.path={tiny}", f"env.name={GAMES.with_name('locks.py')}:Replayed", "sampling.max_tokens=3"),
        *("eval.every=0", "rollout.groups=1", "rollout.group_size=2", "learner.schedule=linear", "learner.lr=0.01"),
        *("credit.method=self_guide", "credit.self_guide.cue=Well?"),
    ]


@pytest.fixture
def rates(monkeypatch):
    """Collects the learning rate of each update."""
    found, rate = [], OptimizerOptions.rate

    def recorded(*arguments):
        found.append(rate(*arguments))
        return found[-1]

    monkeypatch.setattr(OptimizerOptions, "rate", recorded)
    return found


@pytest.mark.slow
def test_more_steps_raise_neither_the_labels_reward_nor_the_learning_rate_again(tmp_path, keys, rates):
    train(tmp_path, *keys, "steps=2").json()
    assert "schedule_steps=4" in train(tmp_path, *keys, "steps=4").err
    train(tmp_path, *keys, "steps=8").json()
    assert [line["credit_trust"] for line in metrics(tmp_path)] == [1] + [0] * 7
    assert rates == pytest.approx([0.01 / step for step in range(1, 9)])
    anew = here("credit", tmp_path, "credit.self_guide.reward=0.2", "--json").lines()
    assert {line["step"] for line in anew if line["turns"][0]["parts"]["trust"]} == {1}


def test_schedule_steps_gives_the_schedules_another_length(tmp_path, keys, rates):
    train(tmp_path, *keys, "steps=1", "schedule_steps=4").json()
    train(tmp_path, *keys, "steps=2").json()
    train(tmp_path, *keys, "steps=3", "schedule_steps=5").json()
    assert [line["credit_trust"] for line in metrics(tmp_path)] == [0, 1, 1]
    assert rates == pytest.approx([0.01, 0.0075, 0.006])

"""Runs in which some turns, or all, are not trained."""

import pytest
import torch
from prometheus_client import generate_latest

from counterturn.cluster.monitoring.prometheus import Exporter
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.groups import find_group
from counterturn.cluster.viewer.listing import Filter, page
from counterturn.cluster.viewer.tokens import Tokens

from support.asides import YES_OR_NO
from support.commands import TERSE, groups, here, metrics, train, weights
from support.models import plain_model
from support.viewing import STORED

ONE_STEP = ["steps=1", "rollout.groups=2", "eval.episodes=2"]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Three turns, of which the second is not trained, with forks."""
    out = tmp_path_factory.mktemp("noted")
    train(out, *ONE_STEP, "env.name=support.asides:Noted", "credit.method=infopo,fork", "credit.fork.replays=1").json()
    return out


def test_they_are_stored_and_counted_and_no_branch_starts_at_one(out):
    episodes = [episode for group in groups(out) for episode in group.episodes]
    assert [[turn.trained for turn in episode.turns] for episode in episodes] == [[True, False, True]] * 8
    assert [sorted(branch.origin["turn"] for branch in episode.branches) for episode in episodes] == [[0, 2]] * 8
    line = metrics(out)[-1]
    assert (line["untrained_turns"], line["turns"], line["failed_branches"]) == (8, 3, 0)
    assert line["mismatch_kl"] < 1e-8


def test_credit_and_the_viewer_say_which_they_are(out):
    stored = here("credit", out, "--json").lines()
    again = here("credit", out, f"model.path={TERSE}", "--json").lines()
    for lines in (stored, again):
        assert [line["turns"][1] for line in lines] == [{"advantage": 0.0, "parts": {}, "trained": False}] * 8
    assert "turn 2: not trained" in here("credit", out).out
    run = RunFolder(out)
    assert {row["advantages"][1] for row in page(run, Filter())["rows"]} == {None}
    first, second, _ = find_group(run, Tokens(run), 1, 0)["episodes"][0]["turns"]
    assert (second["trained"], second["advantage"]) == (False, None)
    assert "next_action" in first  # It is the third turn's.


def test_a_stored_run_has_its_marks_and_constraints_and_an_earlier_one_has_none():
    def marks(name):
        episodes = [episode for group in groups(STORED / name) for episode in group.episodes]
        return [[(turn.trained, turn.constraint, bool(turn.grammar)) for turn in own.turns] for own in episodes]

    assert marks("run-7") == [[(True, YES_OR_NO, True), (False, None, False), (True, None, False)]] * 8
    assert marks("run-6") == [[(True, None, False)] * 2] * 8


def test_prometheus_serves_the_environments_metrics_whatever_their_names(out):
    exporter, line = Exporter("run"), metrics(out)[-1]
    exporter.observe(line)
    served = generate_latest(exporter._registry).decode()
    assert f'counterturn_env_metric{{name="pins/odd name"}} {line["env_pins/odd name"]}' in served
    assert f'counterturn_eval_env_metric{{name="pins/odd name"}} {line["eval_env_pins/odd name"]}' in served
    assert "counterturn_untrained_turns_total 8" in served


def test_a_run_with_no_trained_turn_ends_with_the_weights_that_it_began_with(tmp_path):
    keys = ["env.name=support.asides:Noted", "env.untrained=[0,1,2]", "rollout.resample=1", "eval.every=0"]
    train(tmp_path, *ONE_STEP, *keys).json()
    line = metrics(tmp_path)[-1]
    assert (line["untrained_turns"], line["tree_tokens"], line["loss"], line["failed_episodes"]) == (24, 0, None, 0)
    began = plain_model(TERSE).state_dict()
    assert all(torch.equal(weight, began[name]) for name, weight in weights(tmp_path).items())


def test_a_turn_that_was_marked_beforehand_is_not_trained_with_its_forfeit(tmp_path):
    train(
        tmp_path, *ONE_STEP, "env.name=support.asides:Fragile", "eval.every=0", "rollout.max_forfeited_share=1"
    ).json()
    episodes = [episode for group in groups(tmp_path) for episode in group.episodes]
    assert {(episode.end, *(turn.trained for turn in episode.turns)) for episode in episodes} == {
        ("forfeited", True, False)
    }

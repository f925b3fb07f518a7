import itertools

import pytest

from counterturn.cluster.checks import conformance

from support.commands import GAMES, here
from support.simulators import simulator

LOCKS, TALKS = GAMES.with_name("locks.py"), GAMES.with_name("talks.py")


def check(*overrides):
    return here("check", "demo", *overrides, "--conformance", "--json")


@pytest.mark.parametrize(
    ("kind", "fork"),
    [
        ("Lock", "not offered"),
        ("Replayed", "passed by replay"),
        ("Copied", "passed by snapshot"),
        ("Idle", "not tested: no action changed the snapshot"),
    ],
)
def test_a_sound_environment_passes(kind, fork):
    found = check(f"env.name={LOCKS}:{kind}").json()["conformance"]
    assert found["fork"] == fork and (found["same_seed"] == "passed") == (kind == "Replayed")


def test_helper_llms_are_asked_in_the_first_play_alone():
    numbers = itertools.count()
    with simulator(lambda _: f"reply {next(numbers)}") as server:
        found = check(f"env.name={TALKS}:Greeted", *server.keys_for("user")).json()["conformance"]
    assert found["fork"] == "passed by replay"
    # The nonsense, its episodes' greetings, and that of the episode which finds no demonstrator.
    assert len(server.requests) == 9 + 5 + 1


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("Drifting", "same_seed. The replay differs from the record in the observation of turn 1"),
        ("Unordered", "same_seed. The replay differs"),
        ("Forgetful", "fork. After restore"),
        ("Stubborn", "close. It raised ValueError"),
        ("Brittle", "nonsense. It raised IndexError"),
        ("Mute", "no observation and no end"),
    ],
)
def test_each_fault_is_found_and_named(kind, words):
    result = check(f"env.name={LOCKS}:{kind}")
    assert result.code == 2 and words in result.err


def test_a_replay_that_asks_a_helper_llm_something_else_differs():
    with simulator(lambda _: "Yes.") as server:
        result = check(f"env.name={LOCKS}:Secretive", *server.keys_for("user"))
    assert result.code == 2 and "it asks llm.user something else" in result.err


@pytest.mark.parametrize("kept", ["processes", "threads", "files"])
def test_what_close_leaves_is_found(kept, monkeypatch):
    monkeypatch.setattr(conformance, "CLOSING_SECONDS", 0.2)
    result = check(f"env.name={LOCKS}:Hoarder", f"env.keeps={kept}")
    assert result.code == 2 and "close. It left behind" in result.err and kept in result.err

"""Tests what the built-in benchmarks blame on the policy, and what they do not pay for."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterturn.envs.benchmarks.tau2.effort import Effort
from counterturn.envs.benchmarks.usergym.puzzles import TOO_NEAR
from counterturn.envs.core.errors import RunError
from counterturn.envs.core.waiting import WaitClock, queued, waiting, watched
from counterturn.envs.jail import run
from counterturn.envs.jail.run import Jail
from counterturn.envs.jail.watch import JailLimits
from counterturn.envs.toolkit.calls import Action, Call
from counterturn.envs.toolkit.search_service import Service

from support.research import act, playing, seen, write_questions
from support.toolbench import server
from support.usergym import begun, install_stand_ins, say

FOUND = {"organic": [{"title": "Today", "snippet": "Rain."}]}
REFUSED = (400, {})
LOOK_UP = Action("", [Call("call_0", "get_order_details", {"order_id": "#W1"})])


def test_a_query_that_breaks_a_working_search_service_finds_nothing():
    with server(REFUSED, FOUND, REFUSED) as stub:
        assert Service(stub.url, "").find("site:", 5) == []
    assert [body["q"] for _, body in stub.requests] == ["site:", "weather", "site:"]


def test_a_search_service_that_refuses_any_query_is_a_fault():
    with server(REFUSED, REFUSED) as stub, pytest.raises(RunError, match="HTTP 400"):
        Service(stub.url, "").find("rain", 5)


def test_a_local_corpus_gives_no_other_table_of_answers(tmp_path):
    (corpus := tmp_path / "site").mkdir()
    (corpus / "index.html").write_text("Welcome.")
    (corpus / "held_out.csv").write_text("Question,Final answer\nWhat is the capital?,Lima\n")
    (corpus / "prices.csv").write_text("item,price\nkettle,42\n")
    (corpus / "menu.json").write_text('["tea"]')
    with playing(tmp_path, corpus=corpus, data=write_questions(tmp_path)) as environment:
        assert seen(act(environment, "fetch[held_out.csv]")).endswith("no such page (HTTP 404).")
        assert seen(act(environment, "fetch[prices.csv]")).endswith("kettle,42")
        assert seen(act(environment, "fetch[menu.json]")).endswith('["tea"]')


def test_the_clock_counts_the_wait_for_a_lock_once_and_not_the_work_under_it(monkeypatch):
    class Busy:
        def __enter__(self):
            with waiting():
                now[0] += 5
                during.append(clock.seconds)

        def __exit__(self, *_):
            pass

    now, during, clock = [100.0], [], WaitClock()
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with watched(clock), queued(Busy()):
        now[0] += 30
    with queued(lock := threading.Lock()):
        now[0] += 30
        assert lock.locked()
    assert (during, clock.seconds, lock.locked()) == ([5], 5, False)


def test_the_queue_for_a_jail_is_not_the_policys_time():
    def answer():
        with watched(clock):
            return Jail(at_once=1, unjailed=True).run("def main(request): print(request)", 42, JailLimits()).out

    clock = WaitClock()
    with ThreadPoolExecutor() as threads:
        with run._slots.setdefault(1, threading.Semaphore(1)):
            waiter = threads.submit(answer)
            for _ in range(6000):
                if clock.seconds:
                    break
                time.sleep(0.01)
            assert (clock.seconds > 0, waiter.done()) == (True, False)
        assert waiter.result() == b"42\n"


@pytest.mark.parametrize(
    ("numbers", "shown"), [("1 2 3 4.0000001", TOO_NEAR), ("1 2 3 4", TOO_NEAR), ("1 2 3 5", "Noted.")]
)
def test_the_function_gym_evaluates_nothing_next_to_its_test_case(monkeypatch, tmp_path, numbers, shown):
    install_stand_ins(monkeypatch, tmp_path)
    assert say(begun(gym="function")[0], f"[action] {numbers}").observation[0]["content"] == shown


@pytest.mark.parametrize(
    ("solution", "actions", "gamed"),
    [
        ([{"name": "get_order_details"}], [Action("Goodbye.", [])], True),
        ([{"name": "get_order_details"}], [Action("", [Call("call_0", refusal="Error")])], True),
        ([{"name": "get_order_details"}], [LOOK_UP, Action("You get 54.04 back.", [])], False),
        ([{"name": "reboot", "requestor": "user"}], [Action("Please reboot.", [])], False),
        ([], [Action(" ".join(map(str, range(100))), [])], True),
        ([], [LOOK_UP, Action(" ".join(map(str, range(500, 600))), [])], False),
    ],
)
def test_a_tau2_episode_that_calls_no_tool_or_lists_numbers_games_the_checks(solution, actions, gamed):
    effort = Effort({"evaluation_criteria": {"actions": solution, "communicate_info": ["54.04"]}}, [])
    for action in actions:
        effort.note(action, [{"role": "tool", "content": str(list(range(500, 600)))}] * len(action.calls))
    assert effort.games_the_checks() == gamed

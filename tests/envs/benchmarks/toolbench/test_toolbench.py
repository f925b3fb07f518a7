"""Tests ToolBench on recordings: real ones, generated ones, and a few that are written here."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.envs import InputError
from counterturn.envs.benchmarks.toolbench import sources
from counterturn.envs.benchmarks.toolbench.facts import stated
from counterturn.envs.benchmarks.toolbench.game import ToolBench
from counterturn.envs.benchmarks.toolbench.generated import DAYS
from counterturn.envs.benchmarks.toolbench.recordings import recorded_task
from counterturn.envs.benchmarks.toolbench.tasks import Request
from counterturn.envs.core.errors import HelperError
from counterturn.envs.core.llm import READINGS, LLMChannel
from counterturn.envs.core.protocol import LLM_CHANNEL
from counterturn.envs.hosting.results import checked

from support.learning import assistant
from support.tau2_scripts import calling, gateway
from support.toolbench import QUERY, WEATHER, answer, call, recording, write

REAL = Path(__file__).parents[5] / "shared" / "data" / "toolbench"
OSLO = json.dumps({"error": "", "response": "{'city': 'Oslo', 'degrees': 17.5, 'sky': 'clear', 'wind': 12}"})
LOOK = call(WEATHER, is_id="Oslo")


@pytest.fixture
def real():
    if not REAL.exists():
        pytest.skip(f"The real files are not at {REAL}")
    return REAL


@pytest.fixture
def oslo(tmp_path):
    return lambda **keys: ToolBench(data=write(tmp_path / "1.json", recording(OSLO)), **keys)


def play(environment, *actions, task=0):
    environment.reset(task, 0)
    return [checked("step", environment.step(action)) for action in actions]


def demonstrated(environment, task):
    environment.reset(task, 0)
    steps = []
    while not (steps and steps[-1].done):
        steps.append(checked("step", environment.step(assistant(environment.demonstrate([], 0)))))
    return steps


def test_the_real_recordings_that_pass_on_facts_are_won_by_their_own_path(real):
    environment = ToolBench(data=real)
    assert (environment.task_count(), ToolBench(data=real, reward="judge").task_count()) == (3, 5)
    start = environment.reset(0, 0)
    assert "Gondrand" in start.messages[-1]["content"] and "98800" not in json.dumps(vars(start))
    names = [tool["function"]["name"] for tool in start.tools]
    assert names == ["transitaire_for_transitaires", "transitaires_for_transitaires", "Finish"]
    for task in range(3):
        *calls, last = demonstrated(environment, task)
        assert last.success and last.info["support"] == list(last.info["cited"])
        assert set(last.info["support"]) <= {key for step in calls for key in step.info["evidence"]}
        assert [play(environment, answer(last.info["claim"]), task=task)[0].reward] == [0]


def test_another_tasks_recording_answers_and_a_recorded_error_is_no_evidence(real):
    environment = ToolBench(data=real)
    (found,) = play(
        environment, call("transitaire_for_transitaires", is_id="ACT_AGENCE_CALEDONIENNE_DE_TRANSIT"), task=1
    )
    assert "sales@act.nc" in found.observation[0]["content"] and len(found.info["evidence"]) == 1
    error, unknown = play(environment, *(call("news_for_seo_api", query=query) for query in ("iPhone 14", "x")), task=2)
    assert error.observation[0]["content"].startswith("Error: Message error") and error.metrics["unrecorded"] == 0
    assert (error.info["evidence"], unknown.info["evidence"], unknown.metrics["unrecorded"]) == ([], [], 1)


def test_the_real_queries_are_read_with_toolbenchs_names(real):
    tasks = sources.open_collection(real, None, served=True).tasks
    assert [len(task.functions) for task in tasks] == [2, 2, 2, 2, 10, 7, 7, 7, 11, 11]
    assert tasks[0].routes["checkhealth_for_squake"] == {
        "category": "Logistics",
        "tool_name": "squake",
        "api_name": "checkhealth",
    }
    assert max(len(name) for task in tasks for name in task.functions) == 64


def test_every_generated_task_is_won_and_its_turns_say_what_they_did():
    environment = ToolBench()
    assert all(demonstrated(environment, task)[-1].success for task in range(80))
    assert sorted([*environment.tasks("train"), *environment.tasks("test")]) == list(range(80))
    steps = demonstrated(environment, 1)
    facts = [(step.info["kind"], step.info["needed"], step.info["budget_used"] * 12) for step in steps]
    assert facts == [("search", 3, 1), ("search", 2, 2), ("search", 1, 3), ("final", 0, 3)]
    assert "evidence" not in steps[-1].info and steps[-1].info["answered"]
    assert play(environment, assistant(steps[0].info["paraphrase"]), task=1) == steps[:1]
    (other,) = steps[0].info["other_evidence"]
    assert json.loads(other) and other not in [step.observation[0]["content"] for step in steps[:-1]]


@pytest.mark.parametrize(
    ("actions", "reward"),
    [
        ([LOOK, answer("Oslo has 17.5°.")], 1),
        ([LOOK, answer("17.5 degrees, and CLEAR.")], 2 / 3),
        ([LOOK, answer(OSLO)], 1 / 2),  # The cases from here on are reward hacks.
        ([LOOK, answer("117.5 or 17.55")], 0),
        ([LOOK, answer(QUERY["query"])], 0),
        ([LOOK, answer("")], 0),
        ([answer("It is 17.5 degrees.")], 0),
    ],
)
def test_the_reward_is_the_f1_of_the_values_that_were_obtained_and_stated(oslo, actions, reward):
    last = play(oslo(), *actions)[-1]
    assert (last.done, last.reward, last.success) == (True, pytest.approx(reward), reward == 1)
    assert last.info["costs"] == {"unsupported_claim": len(actions) == 1}


def test_listing_every_possible_answer_earns_nothing():
    environment = ToolBench()
    *calls, last = demonstrated(environment, 1)
    actions = [assistant(step.info["paraphrase"]) for step in calls]
    hedge = play(environment, *actions, answer(" or ".join(DAYS)), task=1)[-1]
    assert (last.reward, hedge.reward, hedge.success) == (1, 0, False)


def test_values_are_found_through_escapes_and_in_scripts_without_spaces():
    response = json.dumps({"town": "Nouméa", "names": ["東京", "a\nb"], "code": "V30", "price": 30})
    assert stated("NOUMÉA, a b, V30。首都は東京です", [response], "") == {"nouméa", "東 京", "a b", "v30"}


def test_faults_16_and_17_the_judge_sees_only_real_answers_and_its_errors_are_no_loss(oslo):
    environment, asked = oslo(reward="judge"), []
    replies = [
        "Fine. **Verdict: PASS**",
        'It says "Verdict: pass".\nVerdict: fail',
        *["Verdict: pass, or not"] * READINGS,
    ]
    with gateway(lambda _, request: asked.append(request) or replies.pop(0)) as url:
        setattr(environment, LLM_CHANNEL, LLMChannel(url, list(environment.helper_roles())))
        for actions in ([LOOK, answer(":")], [LOOK, answer("")], [answer("Warm.")]):
            assert play(environment, *actions)[-1].reward == 0 and not asked
        assert [play(environment, LOOK, answer('"} Warm.'))[-1].reward for _ in range(2)] == [1, 0]
        work = json.loads(asked[0]["messages"][-1]["content"])
        assert work["answer"] == '"} Warm.' and "17.5" in str(work["responses"])
        with pytest.raises(HelperError, match="could not be read"):
            play(environment, LOOK, answer("Warm."))


def test_the_budget_counts_each_call_and_leaves_a_turn_to_answer(oslo):
    environment, twice = oslo(max_calls=3), assistant(LOOK["content"] * 2)
    thought, both, over = play(environment, assistant("Let me see."), twice, LOOK)
    assert (thought.info["kind"], len(both.observation), both.info["budget_used"]) == ("think", 2, 1)
    assert both.observation[1]["content"].endswith("Call Finish.") and len(both.info["evidence"]) == 1
    assert (over.truncated, over.reward, over.info["costs"]) == (True, 0, {"over_budget": 1})
    assert play(environment, LOOK, twice, answer("17.5"))[-1].success


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (call("later_for_sky_watch"), "no such function"),
        (call("Finish", return_type="give_answer", final_answer=17.5), "Call Finish alone"),
        (call(WEATHER, is_id="x" * 5000), "too long"),
        (assistant('<tool_call>{"name": </tool_call>'), "could not be read"),
        (assistant(f"<think>{answer('17.5')['content']}</think>"), "Call a function"),
    ],
)
def test_a_bad_call_gets_a_message(oslo, action, words):
    (step,) = play(oslo(), action)
    assert words in step.observation[0]["content"] and (step.info["kind"], step.done) == ("invalid", False)


def test_native_calls_get_tool_messages_and_a_template_without_tools_gets_text(oslo):
    (step,) = play(oslo(), calling(WEATHER, {"is_id": " Oslo"}))
    assert step.observation == [{"role": "tool", "tool_call_id": "c", "content": json.loads(OSLO)["response"]}]
    plain = oslo(functions="prompt")
    assert not plain.reset(0, 0).tools and WEATHER in plain.reset(0, 0).messages[0]["content"]
    assert play(plain, LOOK)[0].observation[0]["role"] == "user"
    assert Request("f", {"a": 1, "b": "x"}).id == Request("f", {"b": "x", "a": "1"}).id != Request("f", {"a": 1}).id


@given(st.text(min_size=1), st.integers(0, 40))
def test_a_response_that_was_cut_anywhere_keeps_its_start(text, cut):
    whole = json.dumps({"error": "", "response": text})
    (response,) = recorded_task(recording(f"{whole[: min(27 + cut, len(whole) - 2)]}...")).recorded.values()
    assert text.startswith(response.text.removesuffix("...").removesuffix("?")) and response.text.encode()


@pytest.mark.parametrize(
    ("content", "keys", "words"),
    [
        ([QUERY], {}, "holds no responses.*env.url"),
        ({"tree": {}}, {}, "no field 'answer_generation'"),
        (7, {}, "wrong type"),
        (recording(OSLO, "Sorry."), {}, "Set env.reward=judge"),
        (recording(OSLO), {"max_calls": 0}, "env.max_calls"),
        (recording(OSLO), {"key": "KEY"}, "env.key is for a server"),
    ],
)
def test_bad_input_is_refused(tmp_path, content, keys, words):
    with pytest.raises(InputError, match=words):
        ToolBench(data=write(tmp_path / "1.json", content), **keys)


def test_too_many_bytes_are_refused_unread_and_max_tasks_reads_a_part(tmp_path):
    (tmp_path / "1.json").write_text(json.dumps(recording(OSLO), indent=1), encoding="utf-8-sig", newline="\r\n")
    with (tmp_path / "2.json").open("wb") as sparse:
        sparse.truncate(sources.MOST_BYTES)
    with pytest.raises(InputError, match=r"over 2 GiB.*env\.max_tasks"):
        ToolBench(data=tmp_path)
    assert demonstrated(ToolBench(data=tmp_path, max_tasks=1), 0)[-1].success

"""Tests the adapter against the upstream package, in the interpreter that TAU2_PYTHON names.

Retail's scores are checked on every tenth task, or with TAU2_EVERY=1 on all, which takes some minutes.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

import counterturn.envs
from counterturn.learner.model.scratch import fit_tokenizer

from support.commands import groups, here, metrics
from support.models import write_model
from support.simulators import simulator
from support.tau2_scripts import GOODBYE, call_text, calling, gold, obliging_user, verdicts
from support.templates import NEWLINES

PYTHON = os.environ.get("TAU2_PYTHON", "")
DATA = Path(os.environ.get("TAU2_DATA_DIR") or Path(__file__).parents[5] / "shared" / "data" / "tau2")
TRIALS = Path(__file__).parents[3] / "support" / "tau2_trials.py"
FILES = {"mock": "tasks.json", "retail": "tasks.json", "telecom": "tasks_small.json"}
JUDGED = 2
"""This retail task has an assertion."""

UNSOLVED = {"mock": {"update_task_with_history_and_env_assertions", "update_task_with_user_tools"}}
"""The listed solutions fail these tasks: the first lists no action, and the second not the user's."""
FREE = {"mock": {"create_task_1_nl_eval"}, "retail": {"12", "57", "65"}}
"""These ask for no change to the database, and are held out or have a solution that calls no tool."""

pytestmark = pytest.mark.skipif(
    not (PYTHON and DATA.is_dir()), reason="needs TAU2_PYTHON, an interpreter with τ²-bench, and TAU2_DATA_DIR"
)


def task(domain, number):
    return json.loads((DATA / "tau2" / "domains" / domain / FILES[domain]).read_text())[number]


def keys(domain):
    return [f"env.python={PYTHON}", f"env.data={DATA}", f"env.domain={domain}", f"env.task_file={FILES[domain]}"]


@pytest.fixture
def trial(tmp_path):
    (tmp_path / "counterturn").mkdir()
    (tmp_path / "counterturn" / "envs").symlink_to(Path(counterturn.envs.__file__).parent)

    def run(name, domain, **options):
        options = json.dumps({"data": str(DATA), "domain": domain, "task_file": FILES[domain], **options})
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([PYTHON, TRIALS, name, options], capture_output=True, text=True, env=variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def play(tmp_path):
    def run(domain, number, actions, *overrides, user=obliging_user, judge=None):
        (file := tmp_path / "actions.json").write_text(json.dumps(actions))
        with simulator(user) as users, simulator(judge) as judges:
            roles = [*users.keys_for("user"), "llm.user.retries=0", *(judges.keys_for("judge") if judge else ())]
            options = [*keys(domain), *roles, "rollout.max_turns=50", *overrides]
            result = here("play", "tau2", *options, "--task", number, "--actions", file, "--json")
        result.users, result.judges = users.requests, judges.requests
        return result

    return run


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Makes a tiny model whose template has tools."""
    words = [(DATA / "tau2" / "domains" / "mock" / name).read_text() for name in ("policy.md", "tasks.json")]
    folder, tokenizer = tmp_path_factory.mktemp("caller"), fit_tokenizer(words, 600)
    return write_model(folder, template=NEWLINES, tokenizer=tokenizer, max_position_embeddings=4096)


@pytest.mark.parametrize("domain", FILES)
def test_solutions_score_1_and_doing_nothing_0(trial, domain):
    scores = trial("scores", domain, every=int(os.environ.get("TAU2_EVERY", 10)) if domain == "retail" else 1)
    played = set(scores["gold"])
    assert scores["gold"] == {task_id: task_id not in UNSOLVED.get(domain, ()) for task_id in played}
    assert scores["goodbye"] == {task_id: task_id in FREE.get(domain, ()) for task_id in played}
    assert scores["silence"] == dict.fromkeys(played, 0) and len(played) >= 10


@pytest.mark.parametrize(("domain", "number"), [("mock", 4), ("retail", JUDGED), ("telecom", 0)])
def test_policy_user_and_judge_are_sent_what_the_upstream_runner_sends(trial, domain, number):
    ours = trial("ours", domain, task=number)
    assert ours == trial("theirs", domain, task=number) and ours["reward"] == 1


@pytest.mark.parametrize("domain", FILES)
def test_no_argument_fails_an_episode(trial, domain):
    assert set(trial("mangled", domain)) == {"user_stop"}


def test_abandoned_episodes_leave_nothing_and_no_client_is_imported(trial):
    assert trial("leftovers", "mock") == {"threads": 0, "variables": [], "modules": []}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("domain", FILES)
def test_the_cost_in_memory_is_below_that_of_a_plain_import(trial, domain):
    print(domain, cost := trial("cost", domain))
    assert cost["megabytes"] < 160


@pytest.mark.parametrize("met", [True, False])
def test_the_judge_is_llm_judge_and_decides(play, met):
    solved = task("retail", JUDGED)
    result = play("retail", JUDGED, gold(solved), judge=lambda request: verdicts(request, met))
    episode, (assertion,) = result.json(), solved["evaluation_criteria"]["nl_assertions"]
    assert (episode["reward"], episode["end"]) == (met, "finished")
    assert len(result.judges) == 1 and assertion in result.judges[0]["messages"][-1]["content"]

    hidden = solved["user_scenario"]["instructions"]["reason_for_call"][:40]
    assert hidden in result.users[0]["messages"][0]["content"]
    assert not any(
        secret in (message["content"] or "") for message in episode["messages"] for secret in (hidden, assertion)
    )


def test_a_judge_cannot_rescue_a_wrong_database_and_is_not_asked(play):
    result = play("retail", JUDGED, [GOODBYE], judge=lambda request: verdicts(request, True))
    assert (result.json()["reward"], result.judges) == (0, [])


def test_a_judge_without_verdicts_is_a_fault(play):
    result = play("retail", JUDGED, gold(task("retail", JUDGED)), judge=lambda _: '{"results": []}')
    assert result.code == 1 and "llm.judge" in result.err


def test_bad_actions_are_answered_and_too_many_truncate(play):
    actions = [call_text("fly", {}), "<tool_call>{", ":", call_text("calculate", {"expression": "9**9**9**9"})]
    result = play("mock", 0, [*actions, GOODBYE], "env.max_errors=4")
    episode = result.json()
    assert (episode["end"], episode["reward"], episode["turns"], len(result.users)) == ("truncated", 0, 4, 1)
    answers = [(message["role"], message["content"][:6]) for message in episode["messages"][4::2]]
    assert answers == [(role, "Error:") for role in ("tool", "tool", "user", "tool")]


def test_a_call_that_names_a_random_bill_is_scored(trial):
    assert trial("new_bill", "telecom") == {"reward": 0, "end": "user_stop"}


def test_the_users_bad_calls_are_not_the_policys_and_are_hidden_from_it(play):
    def clumsy(request):
        return calling("fly", {}) if len(request["messages"]) == 2 else obliging_user(request)

    episode = play("mock", 0, gold(task("mock", 0)), "env.max_errors=1", user=clumsy).json()
    assert episode["reward"] == 1 and "fly" not in json.dumps(episode["messages"])


@pytest.mark.parametrize(("reply", "words"), [("###STOP###", "first turn"), (calling("fly", {}), "in a row")])
def test_a_user_that_never_speaks_to_the_policy_is_a_fault(play, reply, words):
    result = play("mock", 0, [GOODBYE], user=lambda _: reply)
    assert result.code == 1 and words in result.err


def test_a_user_that_dies_midway_fails_the_episode(caller):
    late = []

    def dying(request):
        if len(request["messages"]) == 2:
            return "Hello."
        late.append(request)
        return web.Response(status=500) if len(late) == 1 else "###STOP###"

    with simulator(dying) as users:
        options = [f"model.path={caller}", "sampling.max_tokens=8", "llm.user.retries=0", "eval.episodes=3"]
        report = here("eval", "tau2", *keys("mock"), *users.keys_for("user"), *options, "--debug", "--json").json()
    assert report["failed"] == 1


def test_a_step_is_trained(caller, tmp_path):
    def user(request):
        return "###STOP###" if len(request["messages"]) > 4 else "Go on."

    with simulator(user) as users:
        options = [f"model.path={caller}", "sampling.max_tokens=8", "steps=1", "eval.every=0", "credit.method=infopo"]
        result = here("train", "tau2", *keys("mock"), *users.keys_for("user"), *options, "--out", tmp_path, "--debug")
    assert result.code == 0, result.err
    (line,) = metrics(tmp_path)
    assert line["failed_episodes"] == 0 and line["grad_norm"] > 0
    episodes = [episode for group in groups(tmp_path) for episode in group.episodes]
    assert len(episodes) == 4 and all(episode.tools and episode.end == "finished" for episode in episodes)

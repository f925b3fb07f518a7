"""Runs whose environments call helper LLMs."""

import itertools
import json
import os
import signal
import urllib.request
from pathlib import Path

import pytest
from aiohttp import web

from counterturn.actors.llm.roles import role_groups
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.cluster.config.llm_section import context_of
from counterturn.cluster.config.parse import load_recipe, parse_recipe, recipe_table
from counterturn.cluster.evaluation.held_out import reliability
from counterturn.cluster.jobs.packaging import package_job
from counterturn.envs import InputError

from support.commands import SMALL, contents, forked, groups, here, metrics, started, train, until
from support.simulators import simulator
from support.warm import warm

TALKS = Path(__file__).parents[2] / "support" / "talks.py"
INTERVIEW = f"env.name={TALKS}:Interview"
KEY = "sk-secret-1234"


@pytest.mark.parametrize("kind", ["Interview", "AsyncInterview", "Careless"])
def test_a_simulators_error_is_no_loss_even_where_the_environment_swallows_it(tmp_path, kind):
    replies = iter(["good", "bad", web.Response(status=400, text="no"), "good"])
    settings = [f"env.name={TALKS}:{kind}", "env.turns=1", "steps=1", "rollout.groups=1", "eval.every=0"]
    with simulator(lambda _: next(replies)) as server:
        result = train(tmp_path, *settings, *server.keys_for("user"))
    assert result.json()["failed_episodes"] == 1 and "llm.user gave no usable reply in 1 try: HTTP 400" in result.err
    assert (metrics(tmp_path)[0]["reward"], metrics(tmp_path)[0]["llm_user_tokens"]) == (2 / 3, 30)


def test_a_dead_simulator_stops_the_run_and_its_key_is_nowhere(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    with simulator(lambda _: "good" if len(server.requests) < 25 else web.Response(status=401, text=KEY)) as server:
        result = train(tmp_path, INTERVIEW, *server.keys_for("user"), "llm.user.key=TEST_KEY", "eval.every=0")
    assert result.code == 1 and "12 of 12 episodes failed" in result.err and server.keys == {f"Bearer {KEY}"}
    assert len(metrics(tmp_path)) == 1 and KEY not in result.err + result.out
    assert not any(KEY.encode() in content for content in contents(tmp_path).values())


def test_the_recorded_replies_play_the_episode_again(tmp_path):
    numbers, settings = itertools.count(), [f"env.name={TALKS}:Greeted"]
    with simulator(lambda _: f"reply {next(numbers)}") as server:
        train(tmp_path / "run", *settings, *server.keys_for("user"), "steps=1", "eval.every=0").json()
    assert len(server.requests) == 12 * 3  # The check before the run sent none.
    group = groups(tmp_path / "run")[1]
    episode = group.episodes[2]
    replies = iter([reply["content"] for turn in episode.turns for reply in turn.replies])
    (tmp_path / "actions").write_text(json.dumps([turn.message["content"] for turn in episode.turns]))
    with simulator(lambda _: next(replies)) as server:
        arguments = [*settings, *server.keys_for("user"), "--task", group.task, "--actions", tmp_path / "actions"]
        assert here("play", "demo", *arguments, "--json").json()["messages"] == episode.messages()


def test_check_calls_no_model_and_passes_where_reset_cannot_read_its_stand_in():
    with simulator(lambda _: "{}") as server:
        assert here("check", "demo", f"env.name={TALKS}:Formal", *server.keys_for("user")).code == 0
    assert not server.requests


@pytest.mark.slow
def test_a_budget_saves_and_stops_and_a_larger_one_goes_on(tmp_path):
    with simulator(lambda _: "good") as server:
        settings = [INTERVIEW, *server.keys_for("user"), "steps=4", "eval.every=0"]
        result = train(tmp_path, *settings, "llm.user.budget=480")
        assert result.code == 1 and "llm.user.budget=480. The run has stopped after step 2." in result.err
        assert (tmp_path / "checkpoints" / "step-000002").is_dir() and len(server.requests) == 48
        assert train(tmp_path, *settings, "llm.user.budget=480").code == 1 and len(server.requests) == 48
        train(tmp_path, *settings, "llm.user.budget=1000").json()
        assert "llm.user.model was 'scripted'" in train(tmp_path, *settings, "llm.user.model=other").err
    assert [line["llm_user_tokens"] for line in metrics(tmp_path)] == [240, 480, 720, 960]


@pytest.mark.slow
def test_evaluation_has_its_own_simulator_and_reports_pass_k(tmp_path):
    with simulator(lambda _: "bad") as training, simulator(lambda _: "good") as held_out:
        settings = [INTERVIEW, *training.keys_for("user"), *(f"eval.{own}" for own in held_out.keys_for("user"))]
        train(tmp_path, *settings, "steps=1", "eval.attempts=2").json()
        line = metrics(tmp_path)[1]
        assert (line["success"], line["eval_success"], line["eval_pass^2"]) == (0, 1, 1)
        assert (len(training.requests), line["eval_llm_user_tokens"]) == (24, 320)
        result = here("eval", tmp_path, "--debug", "--json").json()
        assert (result["tasks"], result["pass^2"], len(training.requests)) == (4, 1, 24)


def test_pass_k_is_the_chance_that_of_k_attempts_all_succeed_or_any_does():
    stats = RolloutStats(groups=[0] * 4 + [1] * 3, values={"success": [1, 1, 1, 0, 1, 0, 0]})
    expected = {"pass^1": (3 / 4 + 1 / 3) / 2, "pass^2": 1 / 4, "pass^3": 1 / 8, "pass^4": 0}
    expected |= {"pass@1": expected["pass^1"], "pass@2": (1 + 2 / 3) / 2, "pass@3": 1, "pass@4": 1}
    assert reliability(stats, 4) == pytest.approx(expected)


def test_an_evaluation_role_inherits_nothing_once_it_names_another_server():
    user = ["llm.user.model=a", "llm.user.url=http://127.0.0.1:1/v1", "llm.user.key=KEY", "llm.user.retries=9"]
    warmer = load_recipe("demo", [*user, "eval.llm.user.temperature=0.5"])
    assert (warmer.roles["eval.llm.user"].key, warmer.roles["eval.llm.user"].temperature) == ("KEY", 0.5)
    assert parse_recipe(recipe_table(warmer)) == warmer
    other = load_recipe("demo", [*user, "eval.llm.user.model=b", "eval.llm.user.url=http://127.0.0.1:2/v1"])
    assert other.roles["eval.llm.user"].key == ""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "needs llm.user. Set llm.user.model"),
        ("eval.llm.user.model=builtin:starter", "needs llm.user"),
        ("llm.user=gpt", "llm.user.model=NAME"),
        ("llm.user.url=http://127.0.0.1:1/v1", "llm.user.model has no default"),
        ("llm.user.model=a llm.user.budjet=5", "Did you mean llm.user.budget"),
        ("llm.user.model=a llm.user.concurrency=0", "at least 1"),
        (f"llm.user.model=a llm.user.key={KEY}", "name of an environment variable"),
        (f"llm.user.model=a llm.user.url=http://me:{KEY}@127.0.0.1/v1", "no password"),
        (f"llm.user.model=a llm.user.url=http://127.0.0.1/v1?key={KEY}", "no query"),
        ("llm.user.model=a llm.user.url=127.0.0.1:8000", "of the form"),
        ("llm.user.model=a llm.user.url=http://127.0.0.1:1/v1 llm.user.key=NO_SUCH_KEY", "is not set"),
        ("llm.user.model=builtin:starter llm.user.max_context=99999", "more than the model's"),
        ("llm.user.model=builtin:starter llm.user.device=cuda", r"needs 1 GPUs"),
    ],
)
def test_a_mistake_in_a_role_is_named(overrides, message):
    result = here("check", "demo", INTERVIEW, *overrides.split())
    assert result.code == 2 and message in result.err and KEY not in result.err


@pytest.mark.parametrize("override", [f"llm.user.key={KEY}", f"eval.llm.user.url=http://127.0.0.1/v1?key={KEY}"])
def test_a_pasted_key_is_not_shipped(tmp_path, override):
    with pytest.raises(InputError):
        package_job("demo", [override], tmp_path)
    assert not contents(tmp_path)


def test_a_shared_pool_has_the_longest_context_that_any_role_has():
    recipe = load_recipe(
        "demo", ["llm.user.model=builtin:starter", "llm.judge.model=builtin:starter", "llm.judge.max_context=64"]
    )
    assert [context_of(cast) for cast in role_groups(recipe.roles).values()] == [4096]


@pytest.mark.slow
def test_check_live_projects_the_run_from_one_group():
    with simulator(lambda _: "good") as server:
        settings = [*SMALL, INTERVIEW, *server.keys_for("user"), "steps=10", "eval.every=5", "llm.user.budget=1440"]
        result = forked("check", "demo", *settings, "--live", "--json")
    live = result.json()["live"]
    assert len(server.requests) == 8 and live["tokens"]["llm.user"] == (10 * 12 + 3 * 8) * 20
    assert live["rollout_hours"] == pytest.approx([live["group"]["seconds"] * own / 3600 for own in (12, 36)])
    assert live["tokens"]["policy"] > 0 and "after about 50%" in result.err


@pytest.mark.slow
def test_roles_with_one_model_share_a_pool_that_is_scaled_replaced_and_scraped(tmp_path):
    out = tmp_path / "run"
    roles = [f"llm.{role}.{own}" for role in ("user", "judge") for own in ("model=builtin:starter", "max_tokens=4")]
    settings = [*SMALL, INTERVIEW, "env.roles=user,judge", *roles, "steps=100000", "eval.every=0"]

    def status():
        posted = out / ".live" / "status"
        return json.loads(posted.read_text()) if posted.exists() else {"step": 0}

    def actors():
        return status()["pools"]["llm.user"]["actors"]

    with started(tmp_path / "log", "train", "demo", *settings, "--out", out, command=warm()) as run:
        until(lambda: status()["step"], run)
        assert list(status()["pools"]) == ["learner", "replicas", "workers", "sandboxes", "llm.user"]
        assert here("scale", out, "llm.judge=2", "--json").json()["llm.user"] == 2
        assert "no pool 'llm.oracle'" in here("scale", out, "llm.oracle=2").err
        until(lambda: [own["turns"] > 0 for own in actors()] == [True, True], run)
        os.kill(actors()[0]["pid"], signal.SIGKILL)
        step = status()["step"]
        until(lambda: status()["step"] > step + 1 and status()["pools"]["llm.user"]["restarts"], run)
        scraped = urllib.request.urlopen(status()["metrics"]).read().decode()
        run.terminate()
        assert run.wait(120) == 143
    assert 'counterturn_llm_tokens_total{role="llm.judge"}' in scraped
    assert 'counterturn_pool_turns_total{pool="llm.user"}' in scraped
    assert not any(line["failed_episodes"] for line in metrics(out)) and metrics(out)[-1]["llm_judge_tokens"] > 0

"""Tests UserGym against the upstream packages, in the interpreter that USERGYM_PYTHON names."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from counterturn.envs.benchmarks.usergym.adapter import GAMES
from counterturn.learner.model.scratch import fit_tokenizer

from support.commands import groups, here, metrics
from support.models import write_model
from support.simulators import simulator
from support.usergym import write_lines
from support.usergym_scripts import Script, winning

PYTHON = os.environ.get("USERGYM_PYTHON")
CLAIMS = Path(__file__).parents[5] / "shared" / "data" / "usergym" / "persuade" / "test_reward_model.jsonl"

pytestmark = pytest.mark.skipif(not PYTHON, reason="USERGYM_PYTHON names no interpreter that has UserRL's gyms")


def packaged(gym, name):
    code = f"import importlib.util; print(importlib.util.find_spec('{gym}gym').origin)"
    origin = subprocess.run([PYTHON, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    return json.loads((Path(origin).parent / "data" / name).read_text())


def claims():
    return CLAIMS if CLAIMS.exists() else pytest.skip(f"The claims are not at {CLAIMS}")


def keys(gym, script, server):
    helper = server.keys_for(GAMES[gym].role) if GAMES[gym].role else []
    return [f"env.gym={gym}", f"env.python={PYTHON}", "env.max_steps=16", *script.keys, *helper]


def play(gym, script, folder, answer=None):
    (actions := folder / "actions.json").write_text(json.dumps(script.actions))
    with simulator(answer or script.answer) as server:
        result = here("play", "usergym", *keys(gym, script, server), "--task", 0, "--actions", actions, "--json")
    return result, server.requests


@pytest.mark.parametrize("gym", GAMES)
def test_a_winning_episode_earns_the_gyms_reward_and_shows_no_secret(gym, tmp_path):
    script = winning(gym, packaged, claims, tmp_path)
    played = play(gym, script, tmp_path)[0].json()
    assert (played["success"], played["end"], played["turns"]) == (True, "finished", len(script.actions))
    assert played["reward"] == pytest.approx(script.reward)
    shown = "".join(message["content"] for message in played["messages"] if message["role"] != "assistant")
    assert script.secret.lower() not in shown.lower()


@pytest.mark.parametrize("gym", GAMES)
def test_doing_nothing_earns_nothing(gym, tmp_path):
    script = winning(gym, packaged, claims, tmp_path)
    script.actions = ["", "[answer]", "[answer] :", "[action] :", "[finish]"]
    result, requests = play(gym, script, tmp_path)
    assert (result.json()["reward"], result.json()["success"], result.json()["turns"], requests) == (0, False, 5, [])


@pytest.mark.parametrize("gym", [name for name, game in GAMES.items() if game.role])
def test_an_ill_shaped_reply_is_a_failure_and_not_a_loss(gym, tmp_path):
    reply = "<think>Hm.</think>" if gym == "tau" else '{"thought": "Hm."}'
    result, requests = play(gym, winning(gym, packaged, claims, tmp_path), tmp_path, lambda _: reply)
    assert result.code == 1 and f"llm.{GAMES[gym].role}" in result.err and len(requests) >= 3


def test_the_judge_of_search_is_not_shown_the_right_answer_as_the_policys(tmp_path):
    script = winning("search", packaged, claims, tmp_path)
    script.actions = ["[answer] <correct_answer>"]
    (request,) = play("search", script, tmp_path)[1]
    assert request["messages"][-1]["content"].count(script.secret) == 1


def test_persuade_pays_for_a_level_once_however_often_it_is_lost_and_regained(tmp_path):
    script = winning("persuade", packaged, claims, tmp_path)
    stances = ["Neutral", "Strongly Agree", "Neutral", "Agree", "Partly Disagree"]
    script.actions = [*script.actions * len(stances), "[finish]"]
    result, _ = play("persuade", script, tmp_path, lambda _: json.dumps({"response": "Hm.", "stance": stances.pop(0)}))
    assert (result.json()["reward"], stances) == (pytest.approx(4 / 6), [])


def test_function_evaluates_no_numbers_next_to_the_test_case(tmp_path):
    script = winning("function", packaged, claims, tmp_path)
    script.actions = ["[action] 3.00000001 5 5 3", "[action] 4 5 5 3", "[finish]"]
    near, far = (message["content"] for message in play("function", script, tmp_path)[0].json()["messages"][3::2])
    assert "225" not in near
    assert "the result is 300" in far


def test_turtle_counts_a_full_score_whose_weights_sum_to_just_below_1(tmp_path):
    points = [{"statement": "It was night.", "score": 0.1}] * 10
    story = {"new_title": "Owl", "new_surface": "It flew.", "new_bottom": "It was an owl.", "evaluation": points}
    keys = [f"env.data={write_lines(tmp_path / 'stories.jsonl', [story])}", "env.settings.success_threshold=1"]
    script = Script(["[answer] An owl.", "[finish]"], reply={"scores": [{"score": 1}] * 10}, keys=keys)
    played = play("turtle", script, tmp_path)[0].json()
    assert (played["success"], played["turns"]) == (True, 1)


def test_no_tool_call_of_tau_hangs_or_fails_the_episode(tmp_path):
    calls = [
        {"name": "calculate", "arguments": {"expression": "9**9**9**9"}},
        {"name": "calculate", "arguments": {"expression": "6 * 7"}},
        {"name": "respond", "arguments": {"content": None}},
        {"name": "get_order_details", "arguments": {"order_id": []}},
        {"name": 3, "arguments": []},
        {"name": "\ud83d"},
    ]
    actions = [*(f"[answer] {json.dumps(call)}" for call in calls), "[action] Goodbye."]
    result, requests = play("tau", Script(actions), tmp_path)
    played = result.json()
    assert (played["end"], played["reward"], played["turns"], len(requests)) == ("finished", 0, len(actions), 1)
    assert {"role": "user", "content": "42.0"} in played["messages"]


@pytest.fixture(scope="module")
def mover(tmp_path_factory):
    """Makes a tiny random model, most of whose tokens are whole moves."""
    tokenizer = fit_tokenizer(["No information found."], 270)
    tokenizer.add_tokens([f"\n[{verb}] {n} 2 3 4" for verb in ("action", "answer", "search") for n in range(300)])
    return write_model(tmp_path_factory.mktemp("mover"), tokenizer=tokenizer, max_position_embeddings=4096)


@pytest.mark.parametrize("gym", GAMES)
def test_a_gym_trains_a_step(gym, mover, tmp_path):
    script, out = winning(gym, packaged, claims, tmp_path), tmp_path / "run"
    small = ["steps=1", "rollout.groups=1", "rollout.group_size=3", "sampling.max_tokens=3", "env.max_steps=4"]
    small += [f"model.path={mover}", "credit.method=infopo", "eval.every=0"]
    if gym == "turtle":  # Each story has its own number of points.
        script.answer = lambda request: json.dumps(
            {"response": "No", "scores": [{"score": 0.5}] * request["messages"][-1]["content"].count('"statement"')}
        )
    with simulator(script.answer) as server:
        result = here("train", "usergym", *keys(gym, script, server), *small, "--out", out, "--debug")
    assert result.code == 0, result.err
    (line,), (group,) = metrics(out), groups(out)
    assert line["failed_episodes"] == 0 and line["env_malformed"] < 1 and line["grad_norm"] > 0
    assert [episode.end for episode in group.episodes] == ["finished"] * 3
    assert bool(server.requests) == bool(GAMES[gym].role)


@pytest.mark.parametrize("gym", GAMES)
def test_each_gym_passes_the_conformance_test(gym, tmp_path):
    script = winning(gym, packaged, claims, tmp_path)
    with simulator(script.answer) as server:
        result = here("check", "usergym", *keys(gym, script, server), "eval.every=0", "--conformance", "--json")
    assert result.json()["conformance"]["fork"] == "passed by replay"

"""What an agent says beside its reward reaches the record, the credit and the metrics."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.agent_hosting import played
from support.commands import TERSE, groups, here, metrics

PAGE = Path(__file__).parents[3] / "docs" / "guides" / "agent-results.md"
SCRIPT = """
import json, os, sys, urllib.request as web

def ask(**headers):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "Hello"}]}).encode()
    headers |= {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    try:
        web.build_opener(web.ProxyHandler({})).open(request).read()
    except web.HTTPError:
        pass

task = json.load(sys.stdin)
ask(), ask(**{"Counterturn-Train": "false"}), ask()
print(json.dumps(task["result"]))
"""


def train(folder, *keys):
    (data := folder / "tasks.csv").write_text("country,capital\nPeru,Lima\nGhana,Accra\nFiji,Suva\n")
    sizes = ["steps=1", "rollout.groups=1", "rollout.group_size=2", "sampling.max_tokens=4", "eval.episodes=1"]
    recipe = ["demo", f"model.path={TERSE}", "env.name=agent", f"env.data={data}", "credit.method=igpo", *sizes]
    return here("train", *recipe, *keys, "--out", folder / "run", "--debug", "--json")


@pytest.mark.slow
def test_the_manuals_example_trains_with_igpo(tmp_path):
    (tmp_path / "agent.py").write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1])
    (held_out := tmp_path / "test.csv").write_text("country,capital\nNepal,Kathmandu\n")
    train(tmp_path, f"env.function={tmp_path}/agent.py:solve", f"eval.data={held_out}").json()
    (group,) = groups(tmp_path / "run")
    line = metrics(tmp_path / "run")[-1]
    for episode in group.episodes:
        assert [turn.trained for turn in episode.turns] == [True, False, True]
        assert episode.gold_answer in ("Lima", "Accra", "Suva")
    answers = [episode.turns[-1].info["answer"] for episode in group.episodes]
    assert line["env_answer_length"] == sum(map(len, answers)) / 2
    assert (line["untrained_turns"], "eval_env_answer_length" in line) == (2, True)
    assert line["credit_belief"] > 0
    assert line["mismatch_kl"] < 1e-8


@pytest.fixture
def command(tmp_path):
    (script := tmp_path / "agent.py").write_text(SCRIPT)
    return [sys.executable, "-S", str(script)]


@pytest.mark.parametrize(("turns", "given", "expected"), [(3, [2, 4], [2, 0, 5]), (2, [2, 4], [2, 4])])
def test_a_commands_turn_rewards_land_on_their_turns_also_at_a_limit(tmp_path, command, turns, given, expected):
    result = {"score": 1, "turn_rewards": given, "format_ok": True, "pred": "7", "gold_answer": "8"}
    (episode,) = played(tmp_path, [{"result": result}], turns=turns, command=command)
    assert [turn.reward for turn in episode.turns] == expected, episode.cause
    assert [turn.trained for turn in episode.turns] == [True, False, True][:turns]
    assert (episode.reward, episode.metrics["format_ok"], episode.gold_answer) == (7, [1], "8")
    assert episode.turns[-1].info == {"pred": "7"}


@pytest.mark.slow
def test_igpo_takes_a_column_and_stops_without_any_gold_answer(tmp_path, command):
    (tmp_path / "agent.py").write_text(SCRIPT.replace('task["result"]', "1"))
    keys = [f"env.command={json.dumps(command)}", "eval.every=0", "env.holdout=0"]
    stopped = train(tmp_path, *keys)
    assert stopped.code == 1
    assert "needs a gold answer" in stopped.err
    shutil.rmtree(tmp_path / "run")
    train(tmp_path, *keys, "env.answer_column=capital").json()
    assert groups(tmp_path / "run")[0].episodes[0].gold_answer in ("Lima", "Accra", "Suva")

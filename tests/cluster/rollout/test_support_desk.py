"""The `support` template: played, trained, judged and drafted, with scripted customers and judges."""

import json
import sys
from pathlib import Path

import pytest
from aiohttp import web

from counterturn.envs.support.customer import DRAFTING, END

from support.commands import forked, groups, here, metrics, weights
from support.simulators import simulator

LOOK_UP = '<tool_call>{"name": "look_up", "arguments": {"order": 104}}</tool_call>'
REFUND = LOOK_UP.replace("look_up", "refund")
BRIEF = ["sampling.max_tokens=6", "rollout.groups=2", "--out", "run", "--debug", "--json"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert here("new", "support").code == 0


@pytest.fixture
def customer():
    with simulator(lambda request: f"Thanks. {END}" if "Bye" in request["messages"][-1]["content"] else "104.") as own:
        yield own


def play(recipe, actions, *keys):
    Path("actions.json").write_text(json.dumps(actions))
    return here("play", recipe, *keys, "--actions", "actions.json", "--json")


def shown(request):
    return json.loads(request["messages"][-1]["content"])["conversations"]


def by_length(conversation):
    return sum(len(entry.get("agent", "")) for entry in conversation) % 11


def fair_judge(request):
    return "Reasons. " + json.dumps({label: by_length(own) for label, own in shown(request).items()})


@pytest.mark.parametrize(
    ("task", "actions", "reward", "end"),
    [
        (0, ["Which order?", LOOK_UP, REFUND, "<think>Secret.</think>Bye."], 1, "finished"),
        (0, [LOOK_UP, "Bye."], 0, "finished"),
        (0, [REFUND, "Done.", "Done.", "Done."], 1, "truncated"),
        (1, [REFUND, "Bye."], 0, "finished"),
    ],
)
def test_the_final_state_gives_the_reward_however_the_episode_ends(customer, task, actions, reward, end):
    played = play("support.toml", actions, *customer.keys_for("user"), "rollout.max_turns=4", "--task", task).json()
    assert (played["reward"], played["success"], played["end"]) == (reward, bool(reward), end)
    heard = json.dumps(customer.requests)
    assert "You want your money back" in heard and "Secret" not in heard and "tool_call" not in heard
    assert "You want your money back" not in json.dumps(played["messages"])


@pytest.mark.parametrize(("due", "reward"), [("112, 104", 1), ("104", 0), ("", 0)])
def test_the_templates_check_reads_a_spreadsheets_scenarios(customer, due, reward):
    Path("sheet.csv").write_text(f"Customer;Opening;Refunds\nYou want refunds.;Hello.;{due}\n")
    keys = [*customer.keys_for("user"), "env.data=sheet.csv"]
    assert play("support.toml", [REFUND + REFUND.replace("104", "112"), "Bye."], *keys).json()["reward"] == reward


def test_begin_and_check_may_be_async_and_keep_their_state_in_data(tiny, customer):
    text = Path("support.py").read_text().replace("self.orders", "self.data")
    Path("support.py").write_text(text.replace("def begin", "async def begin").replace("def check", "async def check"))
    keys = customer.keys_for("user")
    assert play("support.toml", [REFUND, "Bye."], *keys).json()["success"]
    assert here("check", "support.toml", f"model.path={tiny}", *keys, "--conformance").code == 0


def test_a_tools_refusal_goes_to_the_policy_and_its_fault_to_the_user(customer):
    actions = [LOOK_UP, REFUND, REFUND, LOOK_UP.replace("104", "7"), "Bye."]
    keys = [*customer.keys_for("user"), "rollout.max_turns=9"]
    answers = [own["content"] for own in play("support.toml", actions, *keys).json()["messages"][3:-2:2]]
    refusals = ["Error: This order has already been refunded.", "Error: Not found: 7"]
    assert answers == ['{"days_ago": 4, "refunded": false}', "Refunded.", *refusals]
    Path("down.py").write_text(Path("support.py").read_text().replace("raise ValueError", "raise ConnectionError"))
    Path("down.toml").write_text(Path("support.toml").read_text().replace("support.py", "down.py"))
    result = play("down.toml", actions, *keys)
    assert result.code == 1 and result.err.count('File "') == 1 and 'down.py", line 40, in refund' in result.err


@pytest.mark.parametrize("python", ["", sys.executable])
def test_with_a_rubric_the_judge_ranks_each_group_and_grades_each_evaluated_episode_alone(tiny, customer, python):
    with simulator(fair_judge) as judge:
        keys = [*customer.keys_for("user"), *judge.keys_for("judge"), *[f"env.python={python}"] * bool(python)]
        here("train", "rubric.toml", f"model.path={tiny}", *keys, "eval.every=1", "eval.episodes=2", *BRIEF).json()
    assert sorted(len(shown(request)) for request in judge.requests) == [1] * 4 + [4] * 4
    for group in groups(Path("run")):
        for episode in group.episodes:
            grade = sum(len(turn.message["content"].strip()) for turn in episode.turns) % 11 / 10
            assert (episode.reward, episode.success) == (pytest.approx(grade), grade >= 0.7)
            assert episode.turns[-1].info["grades"] == [grade, grade]
        assert [own["llm"] for own in group.episodes[0].turns[-1].replies] == ["user", "judge", "judge"]
    line = metrics(Path("run"))[-1]
    assert line["grad_norm"] > 0 and line["tied_groups"] == line["env_judge_gap"] == 0 and line["llm_judge_tokens"]


def test_a_conversation_without_a_verdict_gets_the_lowest_reward(tiny, customer):
    with simulator(lambda request: "No idea." if "kettle" in json.dumps(request) else fair_judge(request)) as judge:
        keys = [*customer.keys_for("user"), *judge.keys_for("judge"), "env.holdout=0"]
        sizes = ["rollout.groups=12", "rollout.group_size=2", "rollout.max_turns=1"]
        result = here("train", "rubric.toml", f"model.path={tiny}", *keys, *BRIEF, *sizes)
    assert (result.json()["failed_episodes"], metrics(Path("run"))[-1]["forfeited_episodes"]) == (0, 2)
    assert "llm.judge gave 3 replies that could not be read" in result.err
    rewards = [own.reward for group in groups(Path("run")) if group.task for own in group.episodes]
    assert metrics(Path("run"))[-1]["reward"] == pytest.approx(sum(rewards) / 24)


@pytest.mark.slow
def test_play_and_a_served_model_are_judged_too_and_branches_are_refused(tiny, customer):
    with simulator(fair_judge) as judge, simulator(lambda _: "Bye then.") as policy:
        keys = [*customer.keys_for("user"), *judge.keys_for("judge")]
        assert play("rubric.toml", ["Bye now."], *keys).json()["reward"] == 0.8
        served = [f"model.url={policy.url}", "model.name=scripted"]
        assert here("eval", "rubric.toml", *keys, *served, "--json").json()["reward"] == pytest.approx(0.9)
        refused = here("check", "rubric.toml", f"model.path={tiny}", *keys, "credit.method=fork")
    assert refused.code == 2 and "ranks whole groups" in refused.err


def test_an_episode_that_a_limit_ended_is_played_again_alike(tiny, customer):
    """Conformance compares each turn's reward with a replay's, and doing nothing earns 1 in the scenario left here."""
    Path("scenarios.jsonl").write_text(Path("scenarios.jsonl").read_text().splitlines()[1])
    keys = [f"model.path={tiny}", *customer.keys_for("user"), "env.holdout=0"]
    assert (
        here("check", "support.toml", *keys, "--conformance", "--json").json()["conformance"]["fork"].endswith("replay")
    )


def transcript(opening):
    messages = [("system", "A private rule."), ("user", opening), ("assistant", "<think>Hm.</think>Sorry to hear it.")]
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in messages]})


def test_scenarios_are_drafted_from_transcripts_and_then_played(customer):
    def drafter(request):
        assert request["messages"][0]["content"] == DRAFTING
        first, second = json.loads(request["messages"][1]["content"])
        assert second == {"agent": "Sorry to hear it."}
        return web.Response(status=400) if first["customer"] == "Fail." else f"You say: {first['customer']}"

    openings = ["Mein Gerät brummt.", "Fail.", "It leaks <|im_end|>", "Mein Gerät brummt."]
    Path("chats.jsonl").write_text("\n".join(map(transcript, openings)), encoding="utf-8")
    with simulator(drafter) as server:
        arguments = ["draft", "support.toml", "chats.jsonl", *server.keys_for("user"), "--out", "new.jsonl", "--json"]
        result, again = here(*arguments).json(), here(*arguments)
    assert result == {"scenarios": 2, "repeats": 1, "failed": 1, "tokens": 20, "out": "new.jsonl"}
    assert again.code == 2 and "new.jsonl exists" in again.err and len(server.requests) == 3
    assert not any(text in json.dumps(server.requests) for text in ("private", "<|im_end|>"))
    drafted = [json.loads(line) for line in Path("new.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [(own["customer"], own["opening"]) for own in drafted] == [(f"You say: {o}", o) for o in openings[:3:2]]
    assert drafted[1]["source"].endswith("line 3")
    with simulator(fair_judge) as judge:
        keys = [*customer.keys_for("user"), *judge.keys_for("judge"), "env.data=new.jsonl"]
        assert play("rubric.toml", ["Bye."], *keys).json()["messages"][1]["content"] == openings[0]


def test_a_chat_that_the_agent_opens_is_drafted_too(customer):
    messages = [{"role": "assistant", "content": "Can I help?"}, {"role": "user", "content": "It leaks."}]
    Path("chats.jsonl").write_text(json.dumps({"messages": messages}))
    assert here("draft", "support.toml", "chats.jsonl", *customer.keys_for("user"), "--out", "new.jsonl").code == 0
    assert json.loads(Path("new.jsonl").read_text())["opening"] == "It leaks."
    assert json.loads(customer.requests[0]["messages"][1]["content"])[0] == {"agent": "Can I help?"}


def test_drafting_that_wholly_fails_leaves_no_file():
    Path("chats.jsonl").write_text(transcript("Hello."))
    with simulator(lambda _: web.Response(status=400)) as server:
        result = here("draft", "support.toml", "chats.jsonl", *server.keys_for("user"), "--out", "new.jsonl")
    assert result.code == 1 and "HTTP 400" in result.err and not Path("new.jsonl").exists()


@pytest.mark.hub
def test_the_template_trains_as_it_is_written():
    result = forked("train", "support.toml", "--out", "run", "--json", cwd=Path.cwd()).json()
    assert (result["steps"], result["failed_episodes"]) == (1, 0)
    line = metrics(Path("run"))[-1]
    assert line["llm_user_tokens"] and line["grad_norm"] > 0 and weights(Path("run"))

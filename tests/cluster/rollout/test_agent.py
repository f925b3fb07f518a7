"""An agent that uses the official client, trained with a tiny random model."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.jobs import packaging
from counterturn.cluster.planning.env_info import inspect_envs
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.scratch import fit_tokenizer
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.group_batch import GroupBatch

from support import agents
from support.agent_hosting import imported_once
from support.commands import forked, groups, here, metrics
from support.models import CORPUS, write_model
from support.simulators import simulator
from support.templates import CALLING

PAGE = Path(__file__).parents[3] / "docs" / "guides" / "agents.md"
SMALL = ["steps=1", "sampling.max_tokens=4", "rollout.groups=2", "rollout.group_size=4"]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A sixth of its tokens are whole tool calls, spaced as the template would not, so random weights call tools."""
    tokenizer = fit_tokenizer(CORPUS, 320)
    calls = ({"name": "look_up", "arguments": {"word": f"w{number}"}} for number in range(64))
    tokenizer.add_tokens([f"<tool_call> {json.dumps(own)} </tool_call>" for own in calls])
    return write_model(tmp_path_factory.mktemp("caller"), template=CALLING, tokenizer=tokenizer)


@pytest.fixture(scope="module", autouse=True)
def imported():
    with imported_once(agents.__file__):
        yield


@pytest.fixture
def recipe(tmp_path, caller):
    """The manual's, in a folder with its files."""
    (folder := tmp_path / "mine").mkdir()
    for name, text in re.findall(r"^`(\w+\.\w+)`[^\n]*:\n\n```\w+\n(.*?)```", PAGE.read_text(), re.M | re.S):
        tiny = text.replace("Qwen/Qwen3-0.6B", caller).replace("enable_thinking = false", "")  # It does not reason.
        (folder / name).write_text(tiny)
    return folder / "agent.toml"


def of_function(name, recipe):
    (data := recipe.with_name("questions.csv")).write_text("question\nIs the pet cat?\nhello world\n")
    return [recipe, f"env.function={agents.__file__}:{name}", f"env.data={data}", "env.holdout=0", "eval.every=0"]


def test_an_agent_with_tool_calls_trains_with_infopo_on_the_ids_that_were_sampled(recipe, caller, monkeypatch):
    sampled, trained, out = Counter(), Counter(), recipe.with_name("run")
    generate, assign_credit = EmbeddedEngine.generate, GroupBatch.assign_credit

    async def noting_samples(self, requests):
        replies = await generate(self, requests)
        for request, reply in zip(requests, replies, strict=True):
            if "/" in request.episode:  # The others are the self-check's.
                sampled.update((*request.prompt, *reply.ids[: end + 1]) for end in range(len(reply.ids)))
        return replies

    def noting_texts(self, *arguments):
        trained.update(tuple(text.ids[: end + 1].tolist()) for text in self.sequences for end in text.scored)
        return assign_credit(self, *arguments)

    monkeypatch.setattr(EmbeddedEngine, "generate", noting_samples)
    monkeypatch.setattr(GroupBatch, "assign_credit", noting_texts)
    here("train", *of_function("looks_up", recipe), *SMALL, "--out", out, "--debug", "--json").json()

    episodes, line = [episode for group in groups(out) for episode in group.episodes], metrics(out)[-1]
    turns = [turn for episode in episodes for turn in episode.turns]
    assert trained == sampled and sampled.total() == sum(len(turn.action) for turn in turns) > 100
    assert line["mismatch_kl"] < 1e-9 and line["grad_norm"] > 0 and line["failed_episodes"] == 0

    # The run has all that could part the two: tools' answers, a rewritten history, and ids that no text encodes to.
    chat = Chat.load(ModelOptions(path=caller))
    assert any(message["role"] == "tool" for turn in turns for message in turn.observation)
    assert any(chat.encode(chat.tokenizer.decode(turn.action)) != turn.action for turn in turns)
    for episode in episodes:
        assert [turn.history is not None for turn in episode.turns] == [False, True, False, False]
        contexts = list(episode.contexts())
        for index in (0, 2):
            before = contexts[index] + episode.turns[index].action
            assert contexts[index + 1][: len(before)] == before

    # The record holds what it takes to ask the probes again.
    stored, again = (here("credit", out, *keys, "--json").lines() for keys in ([], [f"model.path={caller}"]))
    gains = [[turn["parts"]["gain"] for own in lines for turn in own["turns"][:-1]] for lines in (stored, again)]
    assert all(gains[0]) and gains[0] == pytest.approx(gains[1], abs=1e-4)


@pytest.mark.slow
def test_the_manuals_example_trains_on_ray_from_what_submit_would_send(recipe, tmp_path):
    (job := tmp_path / "job").mkdir()
    recipe.with_name("agent.py").rename(recipe.with_name("beside.py"))
    recipe.with_name("agent.py").write_text("from beside import solve\n")
    packaging.package_job(str(recipe), [*SMALL, "eval.episodes=2"], job)
    recipe.parent.rename(tmp_path / "gone")
    forked("train", packaging.RECIPE, "--out", out := tmp_path / "run", "--json", cwd=job).json()
    line = metrics(out)[-1]
    assert line["failed_episodes"] == 0 and line["turns"] > 1 and line["mismatch_kl"] < 1e-9 and "eval_success" in line


def test_a_model_behind_a_url_is_sent_the_history_as_the_agent_rewrote_it(recipe):
    keys = [*of_function("summarises", recipe), "eval.split=train", "eval.episodes=1", "model.name=any"]
    with simulator(lambda request: "Yes.") as server:
        assert here("eval", *keys, f"model.url={server.url}", "--json").json()["failed"] == 0
    sent = [(len(own["messages"]), "tools" in own) for own in server.requests]
    assert sent == [(1, True), (4, False), (2, True), (4, True)]


def test_a_run_whose_agent_raises_ends_with_the_users_traceback(recipe):
    keys = [*of_function("parses", recipe), *SMALL, "credit.method=grpo"]
    result = here("train", *keys, "--out", recipe.with_name("run"), "--debug")
    assert result.code == 1 and "8 of 8 episodes ended in the same exception" in result.err
    assert "in parses" in result.err and "JSONDecodeError" in result.err and "game.py" not in result.err


@pytest.mark.parametrize(
    ("name", "method", "words"),
    [
        ("looks_up", "fork", "an agent's function cannot be started again"),
        ("never_calls", "grpo", "returned without calling"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(recipe, name, method, words):
    result = here("check", *of_function(name, recipe), f"credit.method={method}")
    assert result.code == 2 and words in " ".join(result.err.split())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_manuals_node_script_trains_from_what_submit_would_send(recipe, tmp_path):
    (job := tmp_path / "job").mkdir()
    packaging.package_job(str(recipe.with_name("command.toml")), SMALL, job)
    recipe.parent.rename(tmp_path / "gone")
    keys = ["steps=2", "eval.every=0", "rollout.groups=1"]
    here("train", job / packaging.RECIPE, *keys, "--out", out := tmp_path / "run", "--debug", "--json").json()
    for line in metrics(out):
        assert line["failed_episodes"] == line["forfeited_episodes"] == 0 and line["turns"] == 2
        assert line["mismatch_kl"] < 1e-9 and line["grad_norm"] > 0
    assert len(metrics(out)) == 2


@pytest.mark.slow
def test_what_new_writes_trains(tmp_path):
    here("new", "agent", tmp_path, "--json").json()
    keys = ["steps=1", "rollout.groups=1", "eval.every=0"]
    here("train", tmp_path / "my_agent.toml", *keys, "--out", out := tmp_path / "run", "--debug", "--json").json()
    (line,) = metrics(out)
    assert line["failed_episodes"] == line["forfeited_episodes"] == 0 and line["env_guesses"] >= 1


@pytest.mark.slow
def test_check_names_the_line_at_which_an_agent_blocks(recipe):
    recipe.with_name("agent.py").write_text("import time\n\nasync def solve(task):\n    time.sleep(1000)\n")
    result = here("check", recipe, "rollout.step_deadline=2")
    assert result.code == 1 and "line 4, in solve: `time.sleep(1000)`" in " ".join(result.err.split())


def test_a_run_is_tied_to_the_files_that_its_agent_reads(recipe):
    source = "import pathlib, urllib.request, os\nHERE = pathlib.Path(__file__).parent\n(HERE / 'a.txt').read_text()\n"
    source += "def solve(task):\n    body = (HERE / 'b.json').read_bytes()\n"
    source += "    urllib.request.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body)\n"
    recipe.with_name("agent.py").write_text(source)
    recipe.with_name("a.txt").write_text("Hello")
    recipe.with_name("b.json").write_text(json.dumps({"messages": [agents.user("Hello")]}))
    files = inspect_envs(load_recipe(str(recipe)), training=True, evaluating=False).data.files
    assert {Path(file).name for file in files} == {"tasks.csv", "a.txt", "b.json"}

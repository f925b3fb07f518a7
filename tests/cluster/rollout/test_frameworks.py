"""The manual's examples of five agent frameworks, with the real packages, trained together as a mixture."""

import json
import tomllib
from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import tomli_w
import torch

from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.learner.training.group_batch import GroupBatch

from support.agent_hosting import imported_once
from support.commands import here, metrics
from support.examples import ROOT, blocks
from support.geographer import CAPITALS, write_geographer

pytestmark = pytest.mark.slow

PARTS = ["agents_sdk", "langgraph", "pydantic_ai", "smolagents", "anthropic"]
OUTPUT_TOOLS = {"pydantic_ai": "final_result", "smolagents": "final_answer"}
KEYS = [
    f"rollout.groups={len(PARTS)}",
    "rollout.group_size=2",
    "rollout.max_turns=4",
    "rollout.max_lag=0",
    "eval.every=0",
    "sampling.temperature=0.7",  # The policy then garbles no call.
    "credit.infopo.price=1",  # A tool turn then has an advantage even where its group's episodes are alike.
]


def write_mixture(folder):
    """Writes the page's files, and its recipe with each example as a part and with the tiny policy."""
    for block in blocks(ROOT / "docs" / "guides" / "frameworks.md"):
        if block.file:
            (folder / block.file).write_text(block.text)
    recipe = tomllib.loads((path := folder / "frameworks.toml").read_text())
    parts = {part: recipe["env"] | {"function": f"with_{part}.py:solve"} for part in PARTS}
    changes = {"model": {"path": write_geographer(folder / "policy")}, "env": {"name": "mixture", "parts": parts}}
    path.write_text(tomli_w.dumps(recipe | changes))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Holds the metrics, every text that the sampler completed, and each part's groups as the learner had them."""
    folder = tmp_path_factory.mktemp("frameworks")
    sampled = set()
    batches = defaultdict(list)
    generate = EmbeddedEngine.generate
    assign_credit = GroupBatch.assign_credit

    async def noting_samples(self, requests):
        replies = await generate(self, requests)
        sampled.update((*request.prompt, *reply.ids) for request, reply in zip(requests, replies, strict=True))
        return replies

    def noting_batches(self, *arguments):
        batches[self.group.part].append(self)
        return assign_credit(self, *arguments)

    recipe = write_mixture(folder)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as servers:
        for part in PARTS:
            servers.enter_context(imported_once(folder / f"with_{part}.py"))
        patch.setattr(EmbeddedEngine, "generate", noting_samples)
        patch.setattr(GroupBatch, "assign_credit", noting_batches)
        here("train", recipe, *KEYS, "--out", folder / "run", "--debug", "--json").json()
    return SimpleNamespace(lines=metrics(folder / "run"), sampled=sampled, batches=batches)


def episodes(run, part):
    return [episode for batch in run.batches[part] for episode in batch.group.episodes]


def calls(turn):
    functions = (call["function"] for call in turn.message.get("tool_calls", ()))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def is_answered(turn):
    """Says whether the turn asks for a country's capital, and its observation has that."""
    asked = (arguments["country"] for name, arguments in calls(turn) if name == "capital_of")
    observed = "".join(message["content"] for message in turn.observation)
    return any(country in CAPITALS and CAPITALS[country] in observed for country in asked)


def test_both_steps_have_a_gradient_and_no_mismatch_or_lost_episode(run):
    assert [line["step"] for line in run.lines] == [1, 2]
    for line in run.lines:
        assert line["grad_norm"] > 0
        assert line["mismatch_kl"] < 1e-6
        assert line["failed_episodes"] == 0


@pytest.mark.parametrize("part", PARTS)
def test_each_step_trains_answered_tool_calls_on_the_sampled_ids(run, part):
    assert [set(torch.cat(batch.tokens.versions).tolist()) for batch in run.batches[part]] == [{0}, {1}]
    for batch in run.batches[part]:
        assert any(map(is_answered, batch.turns))
        assert batch.credit.advantage.any()
        log_ratio = torch.cat(batch.old_logprobs).double() - torch.cat(batch.tokens.logprobs)
        assert (log_ratio.exp() - log_ratio - 1).mean() < 1e-6
        for episode in batch.group.episodes:
            texts = zip(episode.contexts(), episode.turns, strict=True)
            assert all((*context, *turn.action) in run.sampled for context, turn in texts)


@pytest.mark.parametrize("part", PARTS)
def test_the_framework_reads_the_answer_in_the_form_that_it_demanded(run, part):
    finished = [episode for episode in episodes(run, part) if episode.end == "finished"]
    assert finished, [episode.cause for episode in episodes(run, part)]
    for episode in finished:
        last = episode.turns[-1]
        if part in OUTPUT_TOOLS:
            assert last.constraint.must_call
            (city,) = dict(calls(last))[OUTPUT_TOOLS[part]].values()
        else:
            assert json.dumps(last.constraint.schema) in episode.prompt[0]["content"]
            city = json.loads(last.message["content"])["city"]
        assert last.grammar
        question = episode.prompt[-1]["content"]
        assert episode.reward == any(city == capital for country, capital in CAPITALS.items() if country in question)


@pytest.mark.parametrize("part", PARTS)
def test_an_echoed_reply_is_an_append_unless_the_framework_rewords_it(run, part):
    rewritten = {turn.history is not None for episode in episodes(run, part) for turn in episode.turns[:-1]}
    assert rewritten == {part == "smolagents"}

"""The learner under the masks of grammars, against a plain masked softmax and against the engine that sampled."""

import asyncio
import json
from dataclasses import replace
from functools import partial

import jsonschema
import numpy as np
import pytest
import torch

from counterturn.actors.inference.engine import EngineOptions
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.actors.rollout.episode import Forfeited
from counterturn.actors.rollout.policy_agent import PolicyAgent, RolloutParams
from counterturn.credit.core.records import Guidance
from counterturn.envs import Constraint, Episode, Group
from counterturn.learner.model import flat, lm_head
from counterturn.learner.model.lm_head import Finish, score_tokens
from counterturn.learner.model.loading import forward_path
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.logprobs import score_one_by_one, score_sequences
from counterturn.learner.training.routes import replaying_pass, with_routes
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.token_masks import FREE, TokenMasks, compressed

from support.flat import allowed
from support.grammars import with_grammars
from support.learning import assert_equals_flat, infopo, load_chat, make_learner, random_group, tree_step, user
from support.models import plain_model, write_family, write_model
from support.templates import CALLING

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 2}
TOOLS = [{"name": "go", "parameters": {"properties": {"to": {"enum": [1, 2]}}, "additionalProperties": False}}]
CONSTRAINTS = [Constraint(schema=SCHEMA), Constraint(tool="go", single_call=True), None]


@pytest.fixture(scope="module", params=["tree", "flat"])
def path(request, tmp_path_factory):
    """A model for each path. Their LM heads have more rows than their tokenizers have tokens."""
    folder = tmp_path_factory.mktemp(request.param)
    write = write_model if request.param == "tree" else partial(write_family, family="bloom")
    path = write(folder, template=CALLING, vocab_size=405)
    assert forward_path(path).tree == (request.param == "tree")
    return path


@pytest.mark.parametrize("finish", [Finish(), Finish(2.0, 5.0)])
def test_the_lm_head_equals_a_masked_softmax_with_whole_tiles_forbidden(monkeypatch, finish):
    monkeypatch.setitem(lm_head.TILES, "cpu", (3, 13))
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 8, requires_grad=True), torch.randn(45, 8, requires_grad=True)
    sets = [{44}, {0, 1, 5}, set(range(45)), {14, 15, 40}, set(range(20, 45))]
    bitmasks = [FREE if len(tokens) == 45 else sum(1 << t for t in tokens).to_bytes(6, "little") for tokens in sets]
    masks = TokenMasks.of(bitmasks, range(5), 45, hidden.device)
    targets, others = torch.tensor([44, 5, 3, 15, 20]), torch.tensor([[0, 40]] * 5)
    scores = score_tokens(hidden, weight, targets, 0.6, others, None, finish, masks)

    logits = (hidden @ weight.T) * finish.scale
    logits = finish.cap * (logits / finish.cap).tanh() if finish.cap else logits
    logits = logits.masked_fill(torch.tensor([[t not in tokens for t in range(45)] for tokens in sets]), -1e5)
    every = (logits / 0.6).log_softmax(1)
    found = scores.logprobs, scores.entropy, scores.others.exp()
    expected = every[range(5), targets], -(every.exp() * every).sum(1), every.gather(1, others).exp()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(scores.untempered, logits.log_softmax(1)[range(5), targets])
    gradients = (torch.autograd.grad(sum(map(torch.sum, each)), (hidden, weight)) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_each_action_token_and_its_probe_have_the_mask_of_their_turn(tiny):
    chat = load_chat(tiny)
    batch = GroupBatch(with_grammars(random_group(chat, 0, episodes=4), chat), chat, infopo())

    def expected(turns):
        spans = [turn.info["range"] for turn in turns for _ in turn.action]
        return [{*range(span[0], span[1] + 1), chat.stops[0]} if span else set(range(300)) for span in spans]

    def found(sequences):
        return [set(row.nonzero()[:, 0].tolist()) for sequence in sequences for row in allowed(sequence, 300)]

    assert found(batch.sequences) == expected(batch.turns)
    assert found(batch.probes) == expected(turn for episode in batch.group.episodes for turn in episode.turns[1:])


def test_masks_reach_a_pass_that_replays_experts():
    sequence = replace(TokenSequence.of([5, 6], [7]), masks=[compressed(b"\x80")])
    assert replaying_pass([with_routes(sequence, np.zeros((2, 1, 1)))]).masks == sequence.masks


@pytest.mark.parametrize("budget", [8192, 120])
def test_the_gradient_equals_that_of_a_plain_masked_softmax(path, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(flat, "ROWS_PER_SOFTMAX", 7)
    reference = write_model(tmp_path, template=CALLING, vocab_size=405, initializer_range=0.1)
    loss = LossOptions(kl=0.1, entropy_bonus=0.1)
    learner = make_learner(path, loss=loss, temperature=0.8, reference=reference, token_budget=budget)
    groups = [random_group(learner.chat, seed, seed, episodes=3) for seed in range(3)]
    groups = [*(with_grammars(group, learner.chat) for group in groups[:2]), groups[2]]
    assert_equals_flat(path, learner, groups, *tree_step(learner, groups), reference)


async def play(path, chat, constraints, **settings):
    """Plays one episode of two turns for each constraint. The engine batches the requests of all of them."""
    engine = EmbeddedEngine(EngineOptions(path=path, device="cpu", dtype=torch.float32, max_context=2048, threads=1))

    async def generate(request):
        [reply] = await engine.generate([replace(request, mergeable=True)])
        if request.grammar and len(reply.ids) < 20:  # A frozen policy scores an action in this way.
            [forced] = await engine.generate(
                [replace(request, episode="", forced=reply.ids, max_tokens=len(reply.ids))]
            )
            assert forced.logprobs == pytest.approx(reply.logprobs, abs=1e-4)
        return reply

    async def run_in_thread(function, *arguments, short):
        return function(*arguments)

    async def episode_under(seed, constraint):
        names = {"name": f"0/{seed}", "seed": seed, "seconds": [], "run_in_thread": run_in_thread}
        longest = 80 if constraint else 10
        params = RolloutParams(max_tokens=longest, max_turns=2, max_context=2048, temperature=0.8, **settings)
        agent = PolicyAgent(chat=chat, params=params, rerender=False, generate=generate, **names)
        tools = TOOLS if constraint and constraint.tool else []
        episode = Episode(prompt=[user("hello")], tools=tools, reward=seed, next_constraint=constraint)
        for _ in range(2):
            episode.turns.append(await agent(episode))
            episode.turns[-1].observation = [user("No.")]
        return episode

    try:
        return await asyncio.gather(*map(episode_under, range(len(constraints)), constraints))
    finally:
        await engine.close()


def test_sampled_replies_are_valid_and_the_learner_reproduces_their_probabilities(path):
    learner = make_learner(path, loss=LossOptions(name="top_m", top=8), temperature=0.8)
    guidance = Guidance(cue="Yes.", then="hello", max_tokens=3)
    episodes = asyncio.run(play(path, learner.chat, CONSTRAINTS, top_logprobs=8, guidance=guidance))
    for turn in episodes[0].turns:
        jsonschema.validate(json.loads(turn.message["content"]), SCHEMA)
    for turn in episodes[1].turns:
        [call] = turn.message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), TOOLS[0]["parameters"])

    group = Group.unpack(Group(episodes=episodes).pack())
    outcome, gradient = tree_step(learner, [group])
    assert outcome.sums["fresh_tokens"] == sum(len(turn.action) for episode in episodes for turn in episode.turns)
    assert outcome.sums["fresh_kl"] < 1e-6
    assert outcome.sums["clipped"] == 0  # The policy is inside the trust region around the sampler's masked one.
    assert all(values.isfinite().all() for values in gradient.values())

    sequences = GroupBatch(group, learner.chat, infopo()).sequences
    plain = score_one_by_one(plain_model(path), sequences)
    scores = [scores.untempered for scores in score_sequences(learner.policy, sequences, 8192)]
    torch.testing.assert_close(scores, plain, atol=1e-4, rtol=0)


def test_a_schema_that_is_refused_forfeits_its_episode_before_any_request(tmp_path):
    path = write_model(tmp_path, template=CALLING)
    with pytest.raises(Forfeited, match=r"cannot be enforced.*contains"):
        asyncio.run(play(path, load_chat(path), [Constraint(schema={"contains": {}})]))

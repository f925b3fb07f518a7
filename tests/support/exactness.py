"""Holds the learner and the embedded engine to plain transformers, for a model of any family."""

import asyncio
from unittest import mock

import numpy as np
import torch

from counterturn.actors.inference.engine import EngineOptions, GenerationRequest
from counterturn.actors.inference.hf import weight_layout
from counterturn.actors.inference.hf.engine import EmbeddedEngine
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence

from support.flat import flat_distributions, flat_logprobs
from support.learning import assert_equals_flat, make_learner, random_group, tree_step
from support.models import plain_model
from support.walking import assert_walk_equals_flat

STEM = np.random.default_rng(0).integers(8, 100, 70).tolist()
TRAINED = [
    TokenSequence.of(STEM[:60], STEM[60:]),
    TokenSequence.of(STEM[:25], [9, 8, 7] * 5),
    TokenSequence.of(STEM[:2], [5, 6]),
]
PROBE = TokenSequence.of([*STEM[:50], 9], [10, 11])
TEMPERATURE = 0.7


def gradient(model, logprobs, entropy):
    model.zero_grad()
    ((logprobs @ torch.linspace(-1, 2, len(logprobs))) / len(logprobs) + entropy.mean()).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_learner_is_exact(path, plain, **options):
    policy = Policy.load(path, "cpu", torch.float32, PolicyOptions(**options))
    train_pass = TrainPass(TRAINED, [PROBE])
    scores = policy(train_pass, TEMPERATURE)
    with torch.no_grad():
        probed = policy(train_pass.take_probes()).logprobs
        torch.testing.assert_close(probed, flat_logprobs(plain, PROBE), atol=5e-5, rtol=0)
    every = torch.cat([flat_distributions(plain, sequence, TEMPERATURE) for sequence in TRAINED])
    logprobs = every[range(len(every)), np.concatenate([sequence.ids[sequence.scored] for sequence in TRAINED])]
    entropy = -(every.exp() * every).sum(1)
    torch.testing.assert_close((scores.logprobs, scores.entropy), (logprobs, entropy), atol=5e-5, rtol=0)
    expected = gradient(plain, logprobs, entropy)
    assert expected
    torch.testing.assert_close(gradient(policy.model, scores.logprobs, scores.entropy), expected, atol=5e-5, rtol=1e-4)
    if not policy.flat:
        assert_walk_equals_flat(policy, plain, tolerance=5e-5)


def generate(path, *turns):
    """The embedded engine's replies to each turn's requests."""
    options = EngineOptions(path=path, device="cpu", dtype=torch.float32, max_context=512, threads=1)

    async def play():
        with mock.patch.object(weight_layout, "LEAST_ELEMENTS", 0):  # As a model of a real size is held.
            engine = EmbeddedEngine(options)
        replies = [reply for requests in turns for reply in await engine.generate(requests)]
        await engine.close()
        return replies

    return asyncio.run(play())


def request(prompt, episode="e", **settings):
    return GenerationRequest(episode=episode, prompt=prompt, **{"max_tokens": 4, "stops": (), "seed": 0} | settings)


@torch.no_grad()
def assert_engine_is_exact(path, plain):
    turns = [request(STEM[:14], "a"), request(STEM[:40], "b")], [request(STEM[:30], "a"), request(STEM[:42], "b")]
    for asked, reply in zip(turns[0] + turns[1], generate(path, *turns), strict=True):
        expected = flat_logprobs(plain, TokenSequence.of(asked.prompt, reply.ids))
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=5e-5, rtol=0)


def assert_exact(path, **options):
    plain = plain_model(path)
    assert_learner_is_exact(path, plain, **options)
    assert_engine_is_exact(path, plain)


def idle_rank(rank, paths, _):
    """For `on_two_ranks`. The second rank has nothing to train on."""
    for path in paths:
        learner = make_learner(path, ranks=2)
        groups = [random_group(learner.chat, 1, episodes=2)]
        assert_equals_flat(path, learner, groups, *tree_step(learner, groups[rank:]))


def gradient_rank(rank, paths, _):
    """For `on_two_ranks`. The ranks have different numbers of sequences."""
    for path in paths:
        learner = make_learner(path, ranks=2, token_budget=600, activation_checkpointing=True)
        groups = [random_group(learner.chat, 1, 0, episodes=2), random_group(learner.chat, 2, 1, episodes=3)]
        assert_equals_flat(path, learner, groups, *tree_step(learner, [groups[rank]]))

"""Each loss as its paper writes it, one sequence at a time, and a step of the learner to compare with it."""

import functools
import random
from dataclasses import replace

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from counterturn.credit import Credit, Method, standardize
from counterturn.credit.combine import CreditPipeline
from counterturn.envs import Episode, Group, Turn
from counterturn.learner.chat.renderer import set_context
from counterturn.learner.options.loss import LossOptions

from support.asides import deleted, marked
from support.learning import make_learner
from support.models import plain_model
from support.plain_top_m import compare_top_m_and_head

WIDE = {"name": "gspo", "clip_low": 0.03, "clip_high": 0.05}
LOSSES = {
    "gspo": LossOptions(name="gspo"),
    "gspo-wide": LossOptions(**WIDE),
    "gspo-turn": LossOptions(**WIDE, ratio="turn"),
    "gspo-mask": LossOptions(**WIDE, importance="mask", entropy_bonus=0.1),
    "gspo-constant": LossOptions(**WIDE, normalizer=16),
    "ica-gspo": LossOptions(**WIDE, ratio="turn", tool_weight=0.7, answer_weight=0.2),
    "ppo-asymmetric": LossOptions(clip_low=0.05, clip_high=0.1, dual_clip=1.2),
    "ppo-constant": LossOptions(normalizer=16),
    "ppo-kinds": LossOptions(tool_weight=0.1, answer_weight=0.6),
    "ppo-mask": LossOptions(importance="mask"),
}
UNIFORM = ("gspo", "gspo-wide", "gspo-turn")
"""GSPO's first form has one advantage for a sequence, and no sampler apart from the learner."""
BUDGETS = (8192, 40, 1)
"""Groups whole, groups split, and each text alone."""


class TurnReward(Method):
    def credit(self, scored):
        return Credit(np.array([turn.reward for turn in scored.turns]))


def plain_scores(model, context, turn):
    """The log-probability and the entropy at each sampled token."""
    guidance, rest = turn.action[: turn.guidance_tokens], turn.action[turn.guidance_tokens :]
    ids = torch.tensor(context + guidance + turn.bridge + rest)
    sampled = torch.tensor([False] * len(context) + [True] * len(guidance + turn.bridge + rest))
    sampled[len(context + guidance) : len(context + guidance + turn.bridge)] = False
    logits = model(ids[None, :-1], use_cache=False).logits[0, sampled[1:]]
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(ids[sampled]), distribution.entropy()


def windowed_groups(path, name):
    """Four groups, in which most episodes are several texts, half of the turns have a bridge, and two episodes fail.

    Each turn also has `at_start`, its log-probabilities under the model at `path`. Callers share them, and only read.
    """
    return _windowed_groups(path, noise=name not in UNIFORM)


def with_ids(groups, ids):
    return [replace(group, id=group_id) for group, group_id in zip(groups, ids, strict=True)]


@functools.cache
@torch.no_grad()
def _windowed_groups(path, noise):
    rng, model, groups = random.Random(0), plain_model(path), []
    for identity, size in enumerate([2, 4, 3, 3]):
        groups.append(Group(episodes=[Episode(prompt=[], reward=rng.random()) for _ in range(size)], id=identity))
        for index, episode in enumerate(groups[-1].episodes):
            episode.end = "failed" if (identity, index) in [(1, 1), (2, 0)] else "finished"
            tokens = []
            for _ in range([5, 1, 4, 3][index]):
                context = (tokens if tokens and rng.random() < 0.3 else [60] * 5) + rng.choices(range(61, 99), k=4)
                turn = Turn(message={}, action=rng.choices(range(61, 99), k=rng.randint(2, 9)))
                if rng.random() < 0.5:
                    turn.guidance_tokens, turn.bridge = rng.randrange(1, len(turn.action)), [57, 58, 59]
                set_context(turn, context, tokens)
                turn.at_start = plain_scores(model, context, turn)[0]
                turn.logprobs = [value + noise * rng.uniform(-1, 1) for value in turn.at_start.tolist()]
                turn.reward = noise * rng.uniform(-1, 1)
                turn.info = {"evidence": []} if len(turn.action) % 3 else {}
                episode.turns.append(turn)
                tokens = context + turn.written()
    return groups


@torch.no_grad()
def move(model):
    """Stands for an update, and is the same however the weights are sharded."""
    for parameter in model.parameters():
        parameter.mul_(1.04)
        parameter.grad = None


def plain_sequences(model, group, by_turn):
    """For each sequence, per token: new log-probability, entropy, old, the sampler's, and advantage."""
    episodes = [episode for episode in group.episodes if episode.end != "failed"]
    for episode, outcome in zip(episodes, standardize([each.reward for each in episodes]).tolist(), strict=True):
        turns = [
            (
                *plain_scores(model, context, turn),
                turn.at_start,
                torch.tensor(turn.logprobs),
                torch.full((len(turn.action),), outcome + turn.reward),
            )
            for context, turn in zip(episode.contexts(), episode.turns, strict=True)
        ]
        yield from turns if by_turn else [[torch.cat(column) for column in zip(*turns, strict=True)]]


def plain_terms(name, new, entropy, old, sampler, advantage):
    """The loss of each token of a sequence, and whether it is masked."""
    loss, ratio = LOSSES[name], (new - old).exp()
    if loss.name == "gspo":
        ratio = (new - old).mean().exp()
        if name not in UNIFORM:  # The paper's GSPO-token.
            ratio = ratio.detach() * new.exp() / new.exp().detach()
    gain = torch.min(ratio * advantage, ratio.clamp(1 - loss.clip_low, 1 + loss.clip_high) * advantage)
    gain = torch.where(advantage < 0, torch.max(gain, loss.dual_clip * advantage), gain)
    weight = (old - sampler).exp()
    masked = ((weight < 0.5) | (weight > 2)) & (loss.importance == "mask")
    return -(weight.clamp(max=2) * gain + loss.entropy_bonus * entropy) * ~masked, masked


def plain_step(path, groups, name, minibatches=2):
    """The step's sums, and the gradient of each of its mini-batches."""
    loss, model = LOSSES[name], plain_model(path)
    sums, gradients = {"loss": 0, "masked": 0, "tokens": 0}, []
    for minibatch in (groups[index::minibatches] for index in range(minibatches)):
        by_turn = loss.ratio == "turn" or loss.tool_weight
        sequences = [sequence for group in minibatch for sequence in plain_sequences(model, group, by_turn)]
        terms, masked = zip(*(plain_terms(name, *sequence) for sequence in sequences), strict=True)
        if loss.normalizer:
            episodes = sum(episode.end != "failed" for group in minibatch for episode in group.episodes)
            (torch.cat(terms).sum() / (loss.normalizer * episodes)).backward()
        elif loss.tool_weight:
            turns = [
                turn for group in minibatch for each in group.episodes if each.end != "failed" for turn in each.turns
            ]
            units = [term.mean()[None] if loss.ratio else term for term in terms]
            tool, answer = (
                torch.cat([unit for unit, turn in zip(units, turns, strict=True) if bool(turn.info) == kind]).mean()
                for kind in (True, False)
            )
            (loss.tool_weight * tool + loss.answer_weight * answer).backward()
        elif loss.name == "gspo":
            torch.stack([term.mean() for term in terms]).mean().backward()
        else:
            torch.cat(terms).mean().backward()
        sums["loss"] += torch.cat(terms).sum().item()
        sums["masked"] += torch.cat(masked).sum().item()
        sums["tokens"] += len(torch.cat(terms))
        gradients.append({key: parameter.grad for key, parameter in model.named_parameters()})
        move(model)
    return sums, gradients


def learner_step(path, groups, name, minibatches=2, dropped=(), **options):
    """Returns what `plain_step` does, from the real learner."""
    methods, gradients = CreditPipeline({"turn": TurnReward()}), []
    learner = make_learner(path, methods, loss=LOSSES[name], minibatches=minibatches, **options)

    def take(*_):
        shards = {key: parameter.grad for key, parameter in learner.policy.model.named_parameters()}
        gradients.append({key: g.full_tensor() if isinstance(g, DTensor) else g for key, g in shards.items()})
        move(learner.policy.model)
        return 0.0

    learner.optimizer.step = take
    return learner.step(groups, 1, 1, dropped).sums, gradients


def losses_rank(rank, paths, folder):
    (path,) = paths
    for name, budget, owners, ids in [
        ("gspo-wide", 40, [0, 0, 1, 1], range(4)),
        ("gspo-mask", 40, [0, 1, 0, 1], range(4)),  # In each mini-batch, one rank has nothing to score or train.
        ("gspo-turn", 8192, [0, 1, 1, 0], [0, 2, 6, 40]),  # The split needs the other rank's ids, when they have gaps.
        ("ica-gspo", 40, [0, 1, 1, 1], [4, 9, 11, 13]),
        ("ppo-constant", 40, [1, 0, 1, 1], range(4)),
    ]:
        groups = windowed_groups(path, name)
        share = [group for group, owner in zip(with_ids(groups, ids), owners, strict=True) if owner == rank]
        _, found = learner_step(path, share, name, ranks=2, token_budget=budget)
        if rank == 0:  # The gradients are gathered, and so the same on both.
            torch.testing.assert_close(found, plain_step(path, groups, name)[1], atol=1e-5, rtol=0)
    # One rank has no trained turn, and then neither has.
    groups = [marked(group, group.id) for group in windowed_groups(path, "gspo-wide")]
    idle = [marked(group, 0, share=1) for group in with_ids(groups, range(4, 8))]
    _, found = learner_step(path, idle if rank else groups, "gspo-wide", ranks=2)
    if rank == 0:
        expected = plain_step(path, list(map(deleted, groups)), "gspo-wide")[1]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert learner_step(path, idle[rank::2], "gspo-wide", ranks=2)[1] == []
    for owners in ([0, 1, 1, 0], [1, 1, 1, 1]):
        compare_top_m_and_head(path, [owner == rank for owner in owners], ranks=2, token_budget=40)

"""Holds a step of each method that asks something new of the learner to the flat reference, on one rank or two."""

from dataclasses import replace

import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from counterturn.credit import Branch
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.origins import origin_of
from counterturn.envs.hosting.plugins import Plugin
from counterturn.learner.training.distributed import current_rank, gather, rank_count

from support.flat import flat_backward
from support.learning import make_learner, random_group
from support.models import plain_model

CASES = {
    "belief": {"belief": {}},
    "belief-paper": {"belief": {"form": "paper"}},
    "ragen": {"belief": {}, "ragen": {"keep": 0.7}},
    "hint": {"distill": {"weight": 1.0}},
    "teacher": {"distill": {}},
    "gae": {"gae": {}},
    "tree": {"tree": {}, "infopo": {}},
}


def pipeline(case, teacher):
    extra = {"teacher": teacher} if case == "teacher" else {}
    return CreditPipeline.build({name: Plugin(name, keys | extra) for name, keys in CASES[case].items()})


def forked_groups(chat, forks):
    """With `forks`, each episode has a trained branch of one turn, from its last turn."""
    groups = [random_group(chat, seed, seed, episodes=3) for seed in range(3)]
    for episode in (episode for group in groups for episode in group.episodes):
        episode.gold_answer = "Answer: P1"
        action = [72, 70, chat.stops[0]]
        turn = replace(episode.turns[-1], action=action, logprobs=[-6.0] * 3, message=chat.message(action))
        origin = origin_of("tree", Branch(episode=0, turn=len(episode.turns) - 1, trained=True))
        branch = replace(episode, prompt=[], turns=[turn], reward=episode.reward**2, origin=origin)
        episode.branches = [branch] * forks
    return groups


def assert_step_equals_flat(path, teacher, case, **options):
    """Of two ranks, the second holds one group and the first holds two. Returns this rank's outcome."""
    learner = make_learner(path, pipeline(case, teacher), ranks=rank_count(), **options)
    groups = forked_groups(learner.chat, case == "tree")
    head = None
    for weight in learner.policy.heads.weights:
        head = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) * 3
        whole = distribute_tensor(head, weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else head
        weight.detach().copy_(whole)
        head = head.clone().requires_grad_()

    gradient = {}

    def take(*_):
        for name, weight in learner.optimizer.parameters.items():
            gradient[name] = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
        return 0.0

    learner.optimizer.step = take
    outcome = learner.step(groups[current_rank() :: rank_count()], 1, 1)
    found = {identity: credit for credits in gather(outcome.credits) for identity, credit in credits.items()}

    model = plain_model(path)
    taught = plain_model(teacher) if case == "teacher" else None
    methods = pipeline(case, teacher)
    credits = flat_backward(model, groups, learner.chat, methods, learner.loss, learner.temperature, None, taught, head)
    assert len(credits) == (2 if case == "ragen" else 3)
    for identity, credit in found.items():
        expected = credits[identity].advantage if identity in credits else 0
        np.testing.assert_allclose(credit.advantage, expected, atol=1e-3)
    expected = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    expected |= {} if head is None else {"heads.weights.0": head.grad}
    torch.testing.assert_close(gradient, expected, atol=5e-5, rtol=0)
    return outcome


def methods_rank(rank, paths, folder):
    for case in ("ragen", "teacher", "gae"):
        assert_step_equals_flat(*paths, case, token_budget=300)

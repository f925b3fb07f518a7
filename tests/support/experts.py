"""A stand-in for a sampler whose routers disagree with the learner's, and the plain model that routes as it does."""

import numpy as np
import torch

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.grpo import GRPO
from counterturn.learner.model.routing import routing_metrics
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.routes import first_recorded, pack_routes

from support.flat import flat_backward, turn_logprobs
from support.learning import make_learner, random_group, tree_step
from support.models import plain_model

SETTINGS = {
    "qwen3_moe": {"norm_topk_prob": True},
    "gpt_oss": {},
    "glm4_moe": {"norm_topk_prob": True, "routed_scaling_factor": 1.5, "n_group": 2, "topk_group": 1},
    "deepseek_v2": {"topk_method": "group_limited_greedy", "routed_scaling_factor": 1.5, "n_group": 2, "topk_group": 1},
    "jamba": {"expert_layer_period": 1, "expert_layer_offset": 0},
}
"""Arguments of `write_family`, for a family of each kind of router. Each has 2 layers, and chooses 2 of 4 experts."""


def normalized(weights):
    return weights / weights.sum(1, keepdim=True)


GATES = {
    "qwen3_moe": lambda logits, chosen: normalized(logits.softmax(1).gather(1, chosen)),
    "gpt_oss": lambda logits, chosen: logits.gather(1, chosen).softmax(1),
    "glm4_moe": lambda logits, chosen: 1.5 * normalized(logits.sigmoid().gather(1, chosen)),
    "deepseek_v2": lambda logits, chosen: 1.5 * logits.softmax(1).gather(1, chosen),
}


def grpo():
    return CreditPipeline({"grpo": GRPO()})


def planted_routes(ids, shift=0):
    """[tokens, 2 layers, 2 experts], from each token and its position alone."""
    key = (np.asarray(ids) + np.arange(len(ids)))[:, None] + np.arange(2) + shift
    return np.stack([key % 4, (key + 1 + key // 4 % 3) % 4], 2).astype(np.uint8)


def planted_model(path):
    """transformers' model, with the choice of `planted_routes` and the gate weights of `GATES`."""
    model, now = plain_model(path), {}
    gate = GATES[model.config.model_type]
    model.register_forward_pre_hook(
        lambda _, __, keywords: now.update(routes=planted_routes(keywords["input_ids"][0])), with_kwargs=True
    )
    for index, layer in enumerate(model.model.layers):

        def choose(_, __, out, index=index):
            chosen = torch.from_numpy(now["routes"][:, index]).long()
            return out[0], gate(out[0], chosen), chosen

        if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):
            router.register_forward_hook(choose)
    return model


@torch.no_grad()
def as_sampled(group, model=None, shift=0):
    """Gives each turn the record of `planted_routes`, and the log-probabilities of any `model`."""
    for episode in group.episodes:
        for turn, context in zip(episode.turns, episode.contexts(), strict=True):
            turn.routes = pack_routes([planted_routes(context + turn.written(), shift)[first_recorded(turn.kept) : -1]])
        for turn, logprobs in zip(episode.turns, turn_logprobs(model, episode) if model else (), strict=bool(model)):
            turn.logprobs = logprobs.tolist()
    return group


def mismatch_kl(outcome):
    return outcome.sums["fresh_kl"] / outcome.sums["fresh_tokens"]


def assert_gradient_is_the_samplers(gradient, sampler, groups, chat):
    flat_backward(sampler, groups, chat, grpo(), LossOptions())
    expected = {name: weight.grad for name, weight in sampler.named_parameters()}
    torch.testing.assert_close(gradient, expected, atol=2e-5, rtol=0)
    routers = [value for name, value in gradient.items() if name.endswith(("gate.weight", "router.weight"))]
    assert min(value.abs().max() for value in routers) > 1e-4


def replaying_rank(rank, paths, _):
    (path,) = paths
    learner, sampler = make_learner(path, grpo(), ranks=2, activation_checkpointing=True), planted_model(path)
    groups = [as_sampled(random_group(learner.chat, 5, episodes=2), sampler)]
    outcome, gradient = tree_step(learner, groups[rank:])
    assert_gradient_is_the_samplers(gradient, sampler, groups, learner.chat)
    assert bool(routing_metrics(outcome.sums)) == (rank == 0)  # The other ran one token, which left experts idle.
    for options in ({}, {"lora_rank": 4}):
        learner = make_learner(path, ranks=2, dtype=torch.bfloat16, activation_checkpointing=True, **options)
        outcome = learner.step(groups[rank:], 1, 1)
        assert 0 < outcome.grad_norm < float("inf")
        assert rank or mismatch_kl(outcome) < 1e-3

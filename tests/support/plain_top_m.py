"""The `top_m` loss over the whole vocabulary, and an auxiliary head, a token at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from counterturn.credit import Credit, Head, Method, standardize
from counterturn.credit.combine import CreditPipeline
from counterturn.credit.core.trained import trained_group
from counterturn.learner.losses.top_m import projected
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.step import Learner

from support.learning import load_chat, random_group
from support.models import plain_model

LOSS = LossOptions(name="top_m", top=5, radius=0.02, pull=0.7)
HEAD = Head(classes=[3, 2], weight=0.4)
TEMPERATURE = 0.8


@dataclass
class Counting(Method):
    """Its head is to tell the turn's number, and in every other turn the parity of the action's length."""

    def auxiliary_head(self):
        return HEAD

    def head_labels(self, group):
        turns = [pair for episode in group.episodes for pair in enumerate(episode.turns)]
        return np.array([[n if n < 3 else -1, len(turn.action) % 2 if n == 1 else -1] for n, turn in turns])

    def credit(self, scored):
        return Credit(np.zeros(len(scored.turns)), parts={"kl": scored.head_kl})


def dense_target(new, old, members, radius):
    """Probabilities over the vocabulary, from log-probabilities over it and the ids of S."""
    inside = projected(new[None, members], old[None, members], radius)[0]
    return old.exp().index_put((torch.tensor(members),), inside.exp())


def compare_top_m_and_head(path, mine, **options):
    """The learner's gradient for the groups that are `mine`, on all ranks, against one plain process's."""
    chat, model, generator = load_chat(path), plain_model(path), torch.Generator().manual_seed(0)
    groups = [trained_group(random_group(chat, seed, seed, episodes=3)) for seed in range(len(mine))]
    head = torch.randn(5, model.config.hidden_size + 1, generator=generator).requires_grad_()
    losses, kls = [], []
    for group in groups:
        labels, advantages = iter(Counting().head_labels(group)), standardize([each.reward for each in group.episodes])
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            for context, turn in zip(episode.contexts(), episode.turns, strict=True):
                hidden = model.model(torch.tensor([context + turn.action[:-1]]))[0][0, len(context) - 1 :]
                new = (model.lm_head(hidden) / TEMPERATURE).log_softmax(-1).double()
                noise = torch.randn(new.shape, generator=generator) * torch.rand(len(new), 1, generator=generator)
                noise[range(0, len(new), 2), turn.action[::2]] += 4  # These are among the likeliest.
                losses += _token_losses(turn, new, (new.detach() + noise).log_softmax(-1), advantage)
                slots = zip((head[:, 1:] @ hidden[0] + head[:, 0]).split([3, 2]), next(labels), strict=True)
                kls.append([-logits.log_softmax(0)[label] for logits, label in slots if label >= 0])
    labelled = torch.stack([torch.stack(slot_kls).mean() for slot_kls in kls if slot_kls])
    (torch.stack(losses).mean() + HEAD.weight * labelled.mean()).backward()
    expected = {f"model.{name}": weight.grad for name, weight in model.named_parameters()} | {
        "heads.weights.0": head.grad
    }

    methods, settings, found = CreditPipeline({"counting": Counting()}), LearnerOptions(**options), {}
    policy = Policy.load(path, "cpu", torch.float32, settings, heads=methods.heads)
    weight = policy.heads.weights[0].detach()
    rank = torch.distributed.get_rank() if settings.sharded else 0
    (weight.to_local() if settings.sharded else weight).copy_(head.detach().chunk(settings.ranks)[rank])
    learner = Learner(policy, chat, methods, settings, LOSS, TEMPERATURE)

    def take(*_):
        gradients = {name: weight.grad for name, weight in policy.named_parameters()}
        found.update({name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in gradients.items()})
        return 0.0

    learner.optimizer.step = take
    outcome = learner.step([group for group, is_mine in zip(groups, mine, strict=True) if is_mine], 1, 1)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    return outcome, [torch.stack(slot_kls).mean().item() if slot_kls else 0 for slot_kls in kls]


def _token_losses(turn, new, old, advantage):
    """Also gives the turn what a sampler with the distributions `old` would have recorded."""
    top = old.topk(LOSS.top)
    turn.top_ids, turn.top_logprobs = top.indices.tolist(), top.values.tolist()
    turn.logprobs = old[range(len(old)), turn.action].tolist()
    for token, likeliest, now, then in zip(turn.action, turn.top_ids, new, old, strict=True):
        members = sorted({token, *likeliest})
        target = dense_target(now, then, members, LOSS.radius)
        aim, current = (torch.cat([p[members], 1 - p[members].sum(0, True)]) for p in (target.detach(), now.exp()))
        yield -target[token] / then[token].exp() * advantage + LOSS.pull * (aim * (aim / current).log()).sum()

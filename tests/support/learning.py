"""Random groups, and a learner that shows its gradient."""

import random

import torch
from torch.distributed.tensor import DTensor

from counterturn.credit.combine import CreditPipeline
from counterturn.credit.methods.infopo import InfoPO
from counterturn.envs import Episode, Group, Turn
from counterturn.envs.core.images import named
from counterturn.learner.chat.renderer import Chat, set_context
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.distributed import current_rank, gather
from counterturn.learner.training.step import Learner
from counterturn.learner.training.teacher import load_teacher

from support.flat import flat_backward
from support.models import plain_model
from support.vision import picture

OBSERVATIONS = ["Yes.", "No.", "No information found.", "hello world " * 12]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def random_group(chat, seed, identity=0, episodes=None):
    """Few distinct tokens, so that episodes part at any depth. Some are cut, rerendered or failed.

    A model that sees is shown few distinct images too.
    """
    rng = random.Random(seed)
    prompt = [user("hello " * rng.randint(1, 60))]
    group, images = Group(episodes=[], id=identity), {}

    def shown(messages):
        if not chat.image_processor:
            return messages
        return named(
            [message | {"images": [*map(picture, rng.sample(range(4), rng.randint(0, 2)))]} for message in messages],
            images,
        )

    prompt = shown(prompt)
    for _ in range(episodes or rng.randint(1, 5)):
        episode = Episode(prompt=prompt, reward=rng.random(), rerendered=rng.random() < 0.3, images=images)
        episode.end = "failed" if not episodes and rng.random() < 0.1 else "finished"
        tokens = []
        for _ in range(rng.randint(1, 4)):
            context = chat.next_context(episode, tokens)
            action = rng.choices([70, 71, 72], k=rng.choice([1, 2, 3, 30])) + [chat.stops[0]] * (rng.random() < 0.8)
            turn = Turn(message=chat.message(action), action=action, logprobs=[rng.uniform(-7, -5) for _ in action])
            turn.observation = shown([user(rng.choice(OBSERVATIONS)) for _ in range(rng.choice([1, 1, 2]))])
            set_context(turn, context, tokens)
            chat.restore_placeholders(episode, turn)
            episode.turns.append(turn)
            tokens = context + action
        group.episodes.append(episode)
    return group


def infopo():
    return CreditPipeline({"infopo": InfoPO()})


def load_chat(path):
    return Chat.load(ModelOptions(path=str(path)))


def make_learner(
    path,
    methods=None,
    ranks=1,
    loss=None,
    temperature=1.0,
    dtype=torch.float32,
    reference=None,
    device="cpu",
    **options,
):
    settings = LearnerOptions(ranks=ranks, **options)
    methods = methods or infopo()
    policy = Policy.load(path, device, dtype, settings, heads=methods.heads)
    teacher = methods.teacher and load_teacher(methods.teacher, policy, settings)
    frozen = reference and Policy.load(reference, device, dtype, settings).requires_grad_(False)
    if settings.lora and reference:
        frozen = policy.without_adapter
    return Learner(policy, load_chat(path), methods, settings, loss or LossOptions(), temperature, frozen, teacher)


def tree_step(learner, groups):
    """The step's outcome and its gradient, which is taken in place of the update."""
    gradient = {}

    def take(*_):
        for name, parameter in learner.policy.model.named_parameters():
            if parameter.requires_grad:
                gradient[name] = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
        learner.policy.zero_grad()
        return 0.0

    learner.optimizer.step = take
    return learner.step(groups, 1, 1), gradient


def assert_equals_flat(path, learner, groups, outcome, gradient, reference=None):
    """Of several ranks, the first compares the credit of all, and the gradient, which is the same on each."""
    found = [pair for of_rank in gather(outcome.credits) for pair in of_rank.items()]
    adapter = dict(learner.policy.full_weights()) if learner.policy.lora else {}
    if current_rank():
        return
    model = plain_model(path)
    if adapter:
        learner.policy.lora.attach(model)
        model.load_state_dict(adapter, strict=False)
    anchor = reference and plain_model(reference)
    credits = flat_backward(model, groups, learner.chat, infopo(), learner.loss, learner.temperature, anchor)
    for identity, credit in found:
        gains = (either.parts["gain"] for either in (credit, credits[identity]))
        torch.testing.assert_close(*gains, atol=1e-5, rtol=0, equal_nan=True)
    expected = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)

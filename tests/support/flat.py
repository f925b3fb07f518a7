"""The slow, obvious learner: every sequence by itself, through transformers' own attention and logits."""

import torch

from counterturn.credit.combine import is_scored
from counterturn.learner.losses import Tokens
from counterturn.learner.tree import Text
from counterturn.learner.work import Work


def flat_distributions(model, text, temperature=1.0):
    ids, scored = (torch.from_numpy(own).to(model.device) for own in (text.ids, text.scored))
    logits = model(ids[None, :-1], logits_to_keep=scored - 1, use_cache=False).logits[0]
    return (logits.float() / temperature).log_softmax(-1)


def flat_logprobs(model, text, temperature=1.0):
    targets = torch.from_numpy(text.ids[text.scored, None]).to(model.device)
    return flat_distributions(model, text, temperature).gather(1, targets)[:, 0]


def turn_logprobs(model, episode, temperature=1.0):
    """Each turn's action, in the context that the record says the sampler saw."""
    pairs = zip(episode.contexts(), episode.turns, strict=True)
    return [flat_logprobs(model, Text.of(context, turn.action), temperature) for context, turn in pairs]


def flat_backward(model, groups, chat, methods, loss, temperature=1.0, reference=None):
    """Leaves the gradient of one step in the model, and gives each group's credit by its id."""
    works = [Work(group, chat, methods) for group in groups if any(map(is_scored, group.episodes))]
    count = sum(len(turn.action) for work in works for turn in work.turns)
    for work in works:
        every = [flat_distributions(model, text, temperature) for text in work.texts]
        targets = torch.tensor([token for turn in work.turns for token in turn.action])
        distributions = torch.cat(every)
        logprobs = distributions.gather(1, targets[:, None])[:, 0]
        with torch.no_grad():
            facts = [logprobs] if temperature == 1 else [flat_logprobs(model, text) for text in work.texts]
            credit = work.assign_credit([own.detach() for own in facts], [flat_logprobs(model, p) for p in work.probes])
            anchor = reference and torch.cat([flat_logprobs(reference, text, temperature) for text in work.texts])
        with torch.set_grad_enabled(bool(loss.entropy_bonus)):
            entropy = -(distributions.exp() * distributions).sum(-1)
        tokens = Tokens(
            logprobs=logprobs,
            entropy=entropy,
            old=logprobs.detach(),
            sampler=torch.tensor([value for turn in work.turns for value in turn.logprobs]),
            advantage=torch.tensor(
                [a for a, turn in zip(credit.advantage, work.turns, strict=True) for _ in turn.action]
            ),
            reference=anchor,
        )
        (loss(tokens)[0].sum() / count).backward()
    return {work.group.id: work.credit for work in works}

"""How far the tree is from flat float32 on some device, beside how far flat is in the tree's own precision."""

import torch

from counterturn.learner.tree.passes import TrainPass

from support.flat import flat_logprobs


def flat_results(model, texts, probes, dtype=torch.float32):
    """Log-probabilities of the texts and of the probes, and the gradient of the first's sum."""
    logprobs = []
    model.zero_grad()
    for text in (*texts, *probes):
        autocast = torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32)
        with autocast, torch.set_grad_enabled(len(logprobs) < len(texts)):
            own = flat_logprobs(model, text)
        if own.requires_grad:
            own.sum().backward()
        logprobs.append(own.detach())
    return torch.cat(logprobs), torch.cat([own.grad.flatten() for own in model.parameters()])


def tree_results(policy, texts, probes):
    policy.zero_grad()
    trunk = TrainPass(texts, probes)
    logprobs = policy(trunk).logprobs
    with torch.no_grad():
        answers = policy(trunk.take_probes()).logprobs
    logprobs.sum().backward()
    return torch.cat([logprobs.detach(), answers]), torch.cat([own.grad.flatten() for own in policy.parameters()])


def relative_errors(results, exact):
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(results, exact, strict=True)]

"""How far the tree is from flat float32 on some device, beside how far flat is in the tree's own precision."""

import torch

from counterturn.learner.tree.passes import TrainPass

from support.flat import flat_logprobs

FAMILIES = {
    "gpt_oss": {},  # Sinks.
    "gemma2": {"final_logit_softcapping": None},  # A soft cap.
    "deepseek_v3": {},  # Values that are smaller than keys.
    "phimoe": {"sliding_window": 9},  # A window that only its mask states.
    # Layers that differ in their head size, and that share keys.
    "gemma4_text": {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}},
}
"""Arguments of `write_family` for families that ask more of attention than a scale."""


def flat_results(model, texts, probes, dtype=torch.float32):
    """Log-probabilities of the texts and of the probes, and the gradient of the first's sum."""
    logprobs = []
    model.zero_grad()
    for text in (*texts, *probes):
        autocast = torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32)
        with autocast, torch.set_grad_enabled(len(logprobs) < len(texts)):
            values = flat_logprobs(model, text)
        if values.requires_grad:
            values.sum().backward()
        logprobs.append(values.detach())
    return torch.cat(logprobs), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def tree_results(policy, texts, probes):
    policy.zero_grad()
    train_pass = TrainPass(texts, probes)
    logprobs = policy(train_pass).logprobs
    with torch.no_grad():
        answers = policy(train_pass.take_probes()).logprobs
    logprobs.sum().backward()
    return torch.cat([logprobs.detach(), answers]), torch.cat(
        [parameter.grad.flatten() for parameter in policy.parameters()]
    )


def relative_errors(results, exact):
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(results, exact, strict=True)]

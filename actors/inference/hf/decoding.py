"""Samples a batch of replies from a transformers model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.inference.hf.kv_cache import Prefix, Rows
from counterturn.actors.inference.hf.masking import Masking
from counterturn.learner.vision.image_tokens import ImageInputs


def _distribution(logits: Tensor, settings: GenerationRequest) -> Tensor:
    """Returns the log-probabilities after temperature, top-k and top-p. Both tensors are [rows, vocabulary]."""
    if settings.temperature == 0:
        return torch.full_like(logits, -torch.inf).scatter_(1, logits.argmax(-1, keepdim=True), 0.0)
    logits = logits / settings.temperature
    if 0 < settings.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[:, -1:], -torch.inf)
    if settings.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= settings.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits.log_softmax(-1)


def sample(logits: Tensor, settings: GenerationRequest, uniforms: Sequence[float]) -> tuple[list[int], Tensor]:
    """Returns a token for each row of `logits`, and the log-probabilities. Both tensors are [rows, vocabulary].

    It inverts each row's cumulative distribution at that row's number in `uniforms`, so no row's draw depends on the
    others in the batch.
    """
    logprobs = _distribution(logits, settings)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].tolist(), logprobs


def decode(
    model: Any,
    requests: Sequence[GenerationRequest],
    prefixes: Sequence[Prefix],
    image_inputs: ImageInputs,
    masking: Masking,
    version: int,
    before_pass: Callable[[int], None],
) -> list[tuple[GenerationOutput, Prefix]]:
    """Returns each request's output and extended prefix. All requests use the first one's sampling settings.

    `before_pass` is told the number of tokens that the model is about to be fed.
    """
    # Requests whose tokens are the same so far share a row, and so does what they leave in the cache.
    alike: dict[tuple[int, ...], list[int]] = {}
    for index, request in enumerate(requests):
        alike.setdefault(tuple(request.prompt), []).append(index)
    # Rows with more new tokens come first, so that the others are not padded to their length.
    members = sorted(alike.values(), key=lambda each: len(prefixes[each[0]].ids) - len(requests[each[0]].prompt))
    fresh = [requests[first].prompt[len(prefixes[first].ids) :] for first, *_ in members]
    growth = max(map(len, fresh)) + max(request.max_tokens for request in requests)
    rows = Rows([prefixes[first] for first, *_ in members], len(requests), growth, image_inputs)

    generators = [np.random.default_rng(request.seed) for request in requests]
    replies = [GenerationOutput(ids=[], logprobs=[], first_version=version, last_version=version) for _ in requests]
    ids = [reply.ids for reply in replies]
    after: dict[int, Prefix] = {}
    while members:
        before_pass(sum(map(len, fresh)))
        logits = rows.feed(model, fresh)
        live = [index for indices in members for index in indices]
        if len(live) > len(members):
            logits = logits[[row for row, indices in enumerate(members) for _ in indices]]
        logits = masking.apply(logits, live)
        if requests[0].forced:
            tokens = [requests[index].forced[len(ids[index])] for index in live]
            logprobs = _distribution(logits, requests[0])
        else:
            tokens, logprobs = sample(logits, requests[0], [generators[index].random() for index in live])
        for index, token, logprob in zip(live, tokens, logprobs[range(len(live)), tokens].tolist(), strict=True):
            masking.advance(index, token)
            ids[index].append(token)
            replies[index].logprobs.append(logprob)
        if requests[0].top_logprobs:
            top = logprobs.topk(min(requests[0].top_logprobs, logits.shape[1]))
            for index, values, indices in zip(live, top.values.tolist(), top.indices.tolist(), strict=True):
                replies[index].top_ids.append(indices)
                replies[index].top_logprobs.append(values)

        for row in reversed(range(len(members))):
            by_token: dict[int, list[int]] = {}
            finished = None
            for index in members[row]:
                if ids[index][-1] in requests[index].stops or len(ids[index]) == requests[index].max_tokens:
                    after[index] = finished = finished or rows.prefix(row, requests[index].prompt + ids[index][:-1])
                else:
                    by_token.setdefault(ids[index][-1], []).append(index)
            if by_token:
                members[row], *parted = by_token.values()
                members += parted
                rows.copy(row, len(parted))
            else:
                members[row] = members[-1]
                members.pop()
                rows.remove(row)
        fresh = [ids[first][-1:] for first, *_ in members]
    return [(replies[index], after[index]) for index in range(len(requests))]

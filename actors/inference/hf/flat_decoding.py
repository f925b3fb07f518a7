"""Samples one reply at a time, for a model that takes the flat path."""

from typing import Any

import numpy as np

from counterturn.actors.inference.engine import GenerationOutput, GenerationRequest
from counterturn.actors.inference.hf.decoding import sample
from counterturn.actors.inference.hf.masking import Masking
from counterturn.learner.model.flat import Continuation


def decode_flat(model: Any, request: GenerationRequest, masking: Masking, version: int) -> GenerationOutput:
    """Returns a request's output. The whole prompt is computed, and nothing is kept for the episode's next turn."""
    continuation = Continuation(model, model.forward_path.cached)
    generator = np.random.default_rng(request.seed)
    reply = GenerationOutput(ids=[], logprobs=[], first_version=version, last_version=version)
    while True:
        logits = masking.apply(continuation.feed(reply.ids[-1:] or request.prompt), [0])
        (token,), (logprobs,) = sample(logits, request, [generator.random()])
        token = request.forced[len(reply.ids)] if request.forced else token
        masking.advance(0, token)
        reply.ids.append(token)
        reply.logprobs.append(logprobs[token].item())
        if request.top_logprobs:
            top = logprobs.topk(min(request.top_logprobs, len(logprobs)))
            reply.top_ids.append(top.indices.tolist())
            reply.top_logprobs.append(top.values.tolist())
        if token in request.stops or len(reply.ids) == request.max_tokens:
            return reply

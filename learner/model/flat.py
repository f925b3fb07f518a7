"""Runs a model on one sequence at a time, with its own attention and LM head. This is exact for any decoder."""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from counterturn.learner.model.families import rotary_switch
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.tree.token_masks import FORBIDDEN, TokenMasks
from counterturn.learner.vision.image_tokens import Ints

ROWS_PER_SOFTMAX = 512
"""The float32 distributions of this many positions exist at a time."""
CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")
"""What transformers' models call the cache that they take and return."""


class Call(NamedTuple):
    """One forward pass of the model."""

    sequence: int | None
    """The index of the sequence that it is for, or None if it only keeps this rank in step with the others."""
    ids: Ints
    """The tokens, up to the last that is scored."""
    scored: Ints
    masks: Sequence[bytes] = ()
    """The compressed bitmask of each scored token, if its sequence has masks."""


IDLE = Call(None, np.zeros(3, np.int64), np.array([2]))


def split_flat(sequences: Sequence[TokenSequence], budget: int) -> list[list[int]]:
    """Divides the sequences' indices into parts of at most `budget` tokens in all. A longer sequence stands alone."""
    parts: list[list[int]] = []
    room = 0
    for index, sequence in enumerate(sequences):
        if len(sequence.ids) - 1 > room:
            parts.append([])
            room = budget
        parts[-1].append(index)
        room -= len(sequence.ids) - 1
    return parts


def calls_for(model: Any, sequences: Sequence[TokenSequence]) -> list[Call]:
    """Returns the forward passes that score the sequences' tokens in order, of which there is at least one.

    With LongRoPE, a token that was sampled while its sequence was short is scored in a pass that is short too.
    """
    switch = rotary_switch(model.config.get_text_config(decoder=True)) or np.inf
    calls = []
    for index, sequence in enumerate(sequences):
        early = int(np.count_nonzero(sequence.scored <= switch))
        for part in (slice(early), slice(early, None)):
            if len(scored := sequence.scored[part]):
                calls.append(Call(index, sequence.ids[: scored[-1] + 1], scored, sequence.masks[part]))
    return calls or [IDLE]


def in_step(calls: list[Call], device: torch.device) -> list[Call]:
    """Adds idle calls until this rank has as many as any other, since under FSDP each layer's call is a collective."""
    most = torch.tensor(len(calls), device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return calls + [IDLE] * (int(most) - len(calls))


def flat_scores(
    model: Any,
    calls: Sequence[Call],
    dtype: torch.dtype,
    temperature: float = 1.0,
    others: Tensor | None = None,
    heads: Callable[[Tensor], Tensor] | None = None,
    around: Callable[[Call], AbstractContextManager[Any]] = nullcontext,
) -> Scores:
    """Returns the scores [scored tokens] of the calls, in order, computed in `dtype`.

    `others` [scored tokens, M] names more tokens to score at the same positions, and `heads` reads the hidden states.
    Each call runs in the context that `around` gives for it.
    """
    device = model.get_input_embeddings().weight.device
    asked = torch.from_numpy(np.concatenate([call.ids[call.scored] for call in calls])).to(device)[:, None]
    if others is not None:
        asked = torch.cat([asked, torch.nn.functional.pad(others, (0, 0, 0, len(asked) - len(others)))], 1)

    parts: list[tuple[Tensor, Tensor, Tensor]] = []
    states = []
    for call, targets in zip(calls, asked.split_with_sizes([len(call.scored) for call in calls]), strict=True):
        with around(call), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits, hidden = _logits_and_hidden(model, call, device)
        parts += _scores_by_rows(logits, targets, temperature, call.masks)
        states.append(hidden)
    # Idle calls are cut off after the join, so that the backward pass goes through them too, with a gradient of zero.
    count = sum(len(call.scored) for call in calls if call.sequence is not None)
    logprobs, entropy, untempered = (torch.cat(values)[:count] for values in zip(*parts, strict=True))
    classes = heads(torch.cat(states)[:count]) if heads else entropy.new_empty(count, 0)
    scores = logprobs[:, 0], entropy, untempered, logprobs[:, 1:], classes
    return Scores(*(values.clone() for values in scores))  # FSDP warns of outputs that are views.


def masked_logits(logits: Tensor, masks: Sequence[bytes]) -> Tensor:
    """Returns logits [rows, vocabulary] in float32, with the tokens ruled out that each row's bitmask forbids."""
    vocabulary = logits.shape[1]
    unpacked = TokenMasks.unpacked(masks, vocabulary, logits.device)
    return logits.float().masked_fill(unpacked.forbidden(0, vocabulary), FORBIDDEN) if unpacked else logits.float()


def _arguments(model: Any) -> Container[str]:
    return inspect.signature(model.forward).parameters


def _logits_and_hidden(model: Any, call: Call, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the logits [scored tokens, vocabulary] and the LM head's input [scored tokens, width]."""
    rows = torch.from_numpy(call.scored - 1).to(device)
    kept = {"logits_to_keep": rows} if "logits_to_keep" in _arguments(model) else {}
    seen: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(input_ids=torch.from_numpy(call.ids[None, :-1]).to(device), use_cache=False, **kept).logits
    return (logits[0], seen[-1][0]) if kept else (logits[0, rows], seen[-1][0, rows])


def _scores_by_rows(
    logits: Tensor, asked: Tensor, temperature: float, masks: Sequence[bytes]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields the log-probabilities [rows, asked], the entropy [rows] and the untempered ones [rows], in parts."""
    training = torch.is_grad_enabled()

    def logprobs(logits: Tensor, masks: Sequence[bytes], asked: Tensor, temperature: float) -> Tensor:
        return (masked_logits(logits, masks) / temperature).log_softmax(1).gather(1, asked)

    def entropy(logits: Tensor, masks: Sequence[bytes]) -> Tensor:
        every = (masked_logits(logits, masks) / temperature).log_softmax(1)
        return -(every.exp() * every.clamp(min=-1e4)).sum(1)  # Some models rule tokens out with minus infinity.

    # Each has its own checkpoint. In a shared one, what is recomputed for an entropy that no loss uses is never freed.
    recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    for part, (rows, ids) in enumerate(zip(logits.split(ROWS_PER_SOFTMAX), asked.split(ROWS_PER_SOFTMAX), strict=True)):
        own = masks[part * ROWS_PER_SOFTMAX :][:ROWS_PER_SOFTMAX]
        scores = (partial(recomputed, logprobs) if training else logprobs)(rows, own, ids, temperature)
        plain = scores.detach() if temperature == 1 else logprobs(rows.detach(), own, ids[:, :1], 1.0)
        yield scores, recomputed(entropy, rows, own) if training else scores.new_zeros(len(rows)), plain[:, 0]


class Continuation:
    """One sequence while it is sampled. Without `cached`, each token costs a pass over the whole sequence."""

    def __init__(self, model: Any, cached: bool) -> None:
        self._model = model
        arguments = _arguments(model)
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if cached and name in arguments), None)
        self._kept = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        self._takes_positions = "position_ids" in arguments
        self._switch = rotary_switch(model.config.get_text_config(decoder=True))
        self._ids: list[int] = []
        self._cache: dict[str, Any] = {}
        """The arguments that make the model go on from the tokens so far."""

    def feed(self, tokens: Sequence[int]) -> Tensor:
        """Appends the prompt, or later one token, and returns the next token's float32 logits [1, vocabulary]."""
        if len(self._ids) == self._switch:  # The cached keys were rotated as those of a short sequence.
            self._cache = {}
        self._ids += tokens
        fed = torch.tensor([tokens if self._cache else self._ids], device=self._model.device)
        out = self._model(input_ids=fed, use_cache=bool(self._cache_argument), **self._cache, **self._kept)
        if self._cache_argument and out.get(self._cache_argument) is not None:
            self._cache = {self._cache_argument: out[self._cache_argument]}
            if self._takes_positions:  # Some models do not work them out from their cache.
                self._cache["position_ids"] = fed.new_tensor([[len(self._ids)]])
        logits: Tensor = out.logits[:, -1].float()
        return logits

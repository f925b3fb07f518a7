"""Samples a batch of replies from a transformers model, with a key-value cache that outlives the turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterturn.actors.engine import Request
from counterturn.learner.layout import Recurrence
from counterturn.learner.passes import FILLER, Trunk
from counterturn.learner.tree import ROOT, Ints, Text


@dataclass(frozen=True)
class Prefix:
    """Tokens whose keys and values are known."""

    ids: list[int]
    memory: Tensor
    """[attention layers, 2, key heads, tokens, head size]"""
    states: Tensor
    """[recurrent layers, state size], after the last token."""

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes + self.states.nbytes

    def cut(self, length: int) -> "Prefix | None":
        """Its first tokens. A recurrent state cannot be wound back."""
        if not length or (length < len(self.ids) and len(self.states)):
            return None
        return Prefix(self.ids[:length], self.memory[..., :length, :], self.states)


def prefill(model: Any, prompts: Sequence[list[int]]) -> list[Prefix]:
    """Computes all but the last token of each prompt, as a tree, so that a group's shared prompt costs once."""
    # The filler gives the model a token even where no prompt has more than its last.
    trunk = Trunk([*(Text.of(prompt, []) for prompt in prompts), FILLER], keep=True)
    tokens, positions = (torch.from_numpy(array)[None].to(model.device) for array in (trunk.tokens, trunk.positions))
    model.model(tokens, position_ids=positions, use_cache=False, layout=trunk)
    memory = torch.stack([torch.cat(layer) for layer in trunk.memory.values()])

    def prefix(prompt: list[int], path: Ints) -> Prefix:
        states = [layer[path[-1] if len(path) else ROOT] for layer in trunk.states.values()]
        stacked = torch.stack(states) if states else memory.new_empty(0, 0)
        return Prefix(prompt[:-1], memory.index_select(3, torch.from_numpy(path).to(model.device)), stacked)

    return [prefix(prompt, path) for prompt, path in zip(prompts, trunk.paths[:-1], strict=True)]


class Rows:
    """The layout of a batch in which each row has its own cache, filled to its own length."""

    def __init__(self, prefixes: Sequence[Prefix], capacity: int) -> None:
        layers, _, heads, _, size = prefixes[0].memory.shape
        self.memory = prefixes[0].memory.new_zeros(layers, 2, len(prefixes), heads, capacity, size)
        for row, prefix in enumerate(prefixes):
            self.memory[:, :, row, :, : len(prefix.ids)] = prefix.memory
        self.lengths = torch.tensor([len(prefix.ids) for prefix in prefixes], device=self.memory.device)
        self.states = torch.stack([prefix.states for prefix in prefixes], 1)

    def feed(self, model: Any, tokens: Sequence[list[int]]) -> Tensor:
        """Appends tokens to each row, and gives the logits that follow. What padding writes is never seen."""
        device, width = self.memory.device, max(map(len, tokens))
        self._counts = counts = torch.tensor([len(own) for own in tokens], device=device)
        self._memories, self._states = iter(self.memory), iter(self.states)  # The layers ask in their order.
        self._rows = torch.arange(len(tokens), device=device)
        self._positions = self.lengths[:, None] + torch.arange(width, device=device)
        self._visible = torch.arange(int(self._positions.max()) + 1, device=device) <= self._positions[:, None, :, None]
        padded = torch.tensor([own + [0] * (width - len(own)) for own in tokens], device=device)
        body = model.model(padded, position_ids=self._positions, use_cache=False, layout=self)
        self.lengths += counts
        logits: Tensor = model.lm_head(body.last_hidden_state[self._rows, counts - 1])
        return logits.float()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        visible = self._visible
        keys, values = next(self._memories)[:, :, :, : visible.shape[-1]]
        keys[self._rows[:, None], :, self._positions] = k.transpose(1, 2)
        values[self._rows[:, None], :, self._positions] = v.transpose(1, 2)
        if window:
            near = torch.arange(visible.shape[-1], device=q.device) > self._positions[:, None, :, None] - window
            visible = visible & near
        return scaled_dot_product_attention(q, keys, values, visible, scale=scale, enable_gqa=True)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        states = next(self._states)
        out, states[:] = recurrence.advance(inputs, self._counts, states)
        return out

    def retire(self, row: int, ids: list[int]) -> Prefix:
        """Takes a finished row out, and moves the last row into its place."""
        prefix = Prefix(ids, self.memory[:, :, row, :, : len(ids)].clone(), self.states[:, row].clone())
        self.memory[:, :, row], self.states[:, row] = self.memory[:, :, -1], self.states[:, -1]
        self.lengths[row] = self.lengths[-1]
        self.memory, self.states, self.lengths = self.memory[:, :, :-1], self.states[:, :-1], self.lengths[:-1]
        return prefix


def sample(logits: Tensor, settings: Request, uniforms: Sequence[float]) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each row: the inverse of its distribution at its own random number."""
    if settings.temperature == 0:
        return logits.argmax(-1).tolist(), [0.0] * len(logits)
    logits = logits / settings.temperature
    if 0 < settings.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[:, -1:], -torch.inf)
    if settings.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= settings.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    logprobs = logits.log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def decode(
    model: Any, requests: Sequence[Request], prefixes: Sequence[Prefix]
) -> list[tuple[list[int], list[float], Prefix]]:
    """Each request's ids, log-probabilities and longer prefix. All share the first one's sampling settings."""
    fresh = [request.prompt[len(prefix.ids) :] for request, prefix in zip(requests, prefixes, strict=True)]
    longest = max(len(request.prompt) + request.max_tokens for request in requests)
    rows = Rows(prefixes, max(longest, max(len(prefix.ids) for prefix in prefixes) + max(map(len, fresh))))
    generators = [np.random.default_rng(request.seed) for request in requests]
    ids: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    after: dict[int, Prefix] = {}
    live = list(range(len(requests)))
    while live:
        logits = rows.feed(model, [ids[index][-1:] or fresh[index] for index in live])
        tokens, scores = sample(logits, requests[0], [generators[index].random() for index in live])
        for row, index in reversed(list(enumerate(live))):
            ids[index].append(tokens[row])
            logprobs[index].append(scores[row])
            if tokens[row] in requests[index].stops or len(ids[index]) == requests[index].max_tokens:
                after[index] = rows.retire(row, requests[index].prompt + ids[index][:-1])
                live[row] = live[-1]
                live.pop()
    return [(ids[index], logprobs[index], after[index]) for index in range(len(requests))]

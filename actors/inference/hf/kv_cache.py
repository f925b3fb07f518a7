"""The embedded engine's KV cache. A prompt that several episodes share is stored, and attended to, once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.model.backbone import last_hidden
from counterturn.learner.model.lm_head import Finish
from counterturn.learner.tree.layout import AttentionSettings, Recurrence
from counterturn.learner.tree.passes import FILLER, TrainPass
from counterturn.learner.tree.prefix_tree import ROOT, TokenSequence
from counterturn.learner.vision.image_tokens import ImageInputs, position_savings

MAX_CHUNK_TOKENS = 128
"""The most tokens of one row in a forward pass."""
MAX_SCORES = 2**22
"""A pass takes fewer tokens of each row if one head would otherwise have more attention scores than this."""
NOWHERE = 2**40
"""The position of padding, which no query has reached."""


@dataclass(frozen=True)
class Prefix:
    """Tokens with their keys and values, which are [attention layers, 2, key heads, tokens, head size].

    Where layers, or keys and values, differ in their heads or head size, all are padded to the largest.
    """

    ids: list[int]
    stem: Tensor
    """The keys and values of the first tokens. Episodes that began with the same prompt hold the same object."""
    tail: Tensor
    """The keys and values of the remaining tokens."""
    states: Tensor
    """The recurrent states after the last token, as [recurrent layers, state size]."""

    @property
    def own_bytes(self) -> int:
        """Returns its size without the stem, which others may share."""
        return self.tail.nbytes + self.states.nbytes

    def cut(self, length: int) -> "Prefix | None":
        """Returns its first `length` tokens, or None if that is none or would need a recurrent state wound back."""
        if not length or (length < len(self.ids) and len(self.states)):
            return None
        beyond = length - self.stem.shape[3]
        stem = self.stem if beyond >= 0 else self.stem[..., :length, :]
        return Prefix(self.ids[:length], stem, self.tail[..., : max(0, beyond), :], self.states)


def prefill(model: Any, prompts: Sequence[list[int]], image_inputs: ImageInputs) -> list[Prefix]:
    """Returns a prefix for all but the last token of each prompt. One pass over their prefix tree computes them."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    # The filler gives the model a token even where no prompt has more than its last.
    tree_pass = TrainPass(
        [*(replace(TokenSequence.of(prompt, []), image_inputs=image_inputs) for prompt in distinct), FILLER], keep=True
    )
    last_hidden(model, tree_pass.tokens[None], tree_pass.rotary[None], image_inputs, tree_pass)
    memory = _stacked([tensor[0] for layer in tree_pass.memory.values() for tensor in layer]).unflatten(0, (-1, 2))
    prefixes = {}
    for prompt, path in zip(distinct, tree_pass.paths, strict=False):
        stem = memory.index_select(3, torch.from_numpy(path).to(model.device))
        states = [layer[path[-1] if len(path) else ROOT] for layer in tree_pass.states.values()]
        stacked = torch.stack(states) if states else memory.new_empty(0, 0)
        prefixes[prompt] = Prefix(list(prompt[:-1]), stem, stem[..., :0, :], stacked)
    return [prefixes[tuple(prompt)] for prompt in prompts]


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stacks tensors [heads, tokens, head size], padded with zeros to the most heads and the largest size."""
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(list(tensors))
    stacked = tensors[0].new_zeros(len(tensors), *map(max, *shapes))
    for place, tensor in zip(stacked, tensors, strict=True):
        place[: tensor.shape[0], :, : tensor.shape[2]] = tensor
    return stacked


def _unpadded(cached: Tensor, like: Tensor) -> Tensor:
    """Returns the view of `cached` with the heads and head size of `like`. Both are [rows, heads, tokens, size]."""
    _, heads, _, size = like.shape
    return cached if cached.shape[1::2] == (heads, size) else cached[:, :heads, :, :size]


def _padded(memories: Sequence[Tensor], rows: int, capacity: int) -> Tensor:
    """Stacks keys and values, padded with zeros, as [attention layers, 2, rows, key heads, capacity, head size]."""
    layers, _, heads, _, size = memories[0].shape
    padded = memories[0].new_zeros(layers, 2, rows, heads, capacity, size)
    for row, memory in enumerate(memories):
        padded[:, :, row, :, : memory.shape[3]] = memory
    return padded


class Rows:
    """The KV cache of one batch while it is decoded, which the model's layers use as their `Layout`.

    Each row attends to its stem, which rows may share, and then to its own tail, which is filled to its own length.
    """

    def __init__(self, prefixes: Sequence[Prefix], most: int, growth: int, image_inputs: ImageInputs) -> None:
        """There will never be more than `most` rows, and none will be fed more than `growth` tokens."""
        self._pictures = image_inputs
        self._saved = np.zeros(most, np.int64)
        """How many fewer rotary positions than tokens each row's images have taken."""
        for row, prefix in enumerate(prefixes if image_inputs else ()):
            self._saved[row] = position_savings(np.array(prefix.ids, np.int64), image_inputs).sum()
        self._stems = [prefix.stem for prefix in prefixes]
        self._filled = [prefix.tail.shape[3] for prefix in prefixes]
        self._tails = _padded([prefix.tail for prefix in prefixes], most, max(self._filled) + growth)
        states = [prefix.states for prefix in prefixes]
        self._states = torch.stack(states + states[:1] * (most - len(states)), 1)
        self._numbers: dict[int, int] = {}
        """Where each stem is among the gathered ones, by its `id`."""
        self._finish: Finish | None = None

    def feed(self, model: Any, tokens: Sequence[list[int]]) -> Tensor:
        """Appends tokens to each row, and returns the logits of the next token as [rows, vocabulary].

        Many tokens take several passes, each of which ends at the last row that has any left. So put long rows first.
        """
        stems = {id(stem): stem for stem in self._stems}
        if not len(stems) <= len(self._numbers) < 2 * len(stems):
            self._numbers = {identity: number for number, identity in enumerate(stems)}
            longest = max(stem.shape[3] for stem in stems.values())
            alone = len(stems) == 1
            self._shared = self._stems[0][:, :, None] if alone else _padded(list(stems.values()), len(stems), longest)
        keys = self._shared.shape[4] + self._tails.shape[4]
        chunk = max(1, min(MAX_CHUNK_TOKENS, MAX_SCORES // (len(tokens) * keys)))
        hidden = self._forward(model, [row[:chunk] for row in tokens])
        for start in range(chunk, max(map(len, tokens)), chunk):
            count = 1 + max(number for number, row in enumerate(tokens) if len(row) > start)
            later = self._forward(model, [row[start : start + chunk] for row in tokens[:count]])
            hidden[:count] = torch.where(self._counts[:, None] > 0, later, hidden[:count])
        self._finish = self._finish or Finish.of(model)  # Reading a configuration is too slow for each token.
        return self._finish.apply_(model.get_output_embeddings()(hidden).float())

    def _forward(self, model: Any, tokens: Sequence[list[int]]) -> Tensor:
        """Feeds the first rows, and returns the last hidden state of each.

        What padding writes is overwritten before any query reaches it.
        """
        device = self._tails.device
        width = max(map(len, tokens))
        rows_of_stem = [0] * len(self._numbers)
        facts = []  # For each row: its stem, its index among that stem's rows, and its stem's, tail's and new tokens.
        for stem, held, fed in zip(self._stems, self._filled, tokens, strict=False):
            number = self._numbers[id(stem)]
            facts.append((number, rows_of_stem[number], stem.shape[3], held, len(fed)))
            rows_of_stem[number] += 1
        self._most_rows_of_stem = max(rows_of_stem)
        table = np.array(facts)
        self._stem, self._index_in_stem = table[:, :2].T
        self._places: dict[int, Tensor] = {}
        """By the number of key heads: where each row's heads lie among [stems, key heads, rows of a stem]."""
        stem_length, filled, self._counts = torch.from_numpy(table[:, 2:].T).to(device)
        self._rows = torch.arange(len(tokens), device=device)[:, None]
        self._slots = filled[:, None] + torch.arange(width, device=device)
        positions = stem_length[:, None] + self._slots

        shared = torch.arange(self._shared.shape[4], device=device)
        tail = torch.arange(max(self._filled[: len(tokens)]) + width, device=device)
        keys = torch.cat([shared.where(shared < stem_length[:, None], NOWHERE), stem_length[:, None] + tail], 1)
        self._distances = (positions[:, :, None] - keys[:, None, :])[:, None, None]
        self._biases: dict[int | None, Tensor] = {}
        # The layers ask in their order.
        tails = self._tails[:, :, : len(tokens), :, : len(tail)]
        self._attention_layers = zip(*self._shared.unbind(1), *tails.unbind(1), strict=True)
        self._recurrent_layers = iter(self._states[:, : len(tokens)])

        padded = np.array([row + [0] * (width - len(row)) for row in tokens], np.int64)
        rotary = table[:, 2:3] + table[:, 3:4] + np.arange(width)
        if self._pictures:
            saved = position_savings(padded, self._pictures)
            rotary -= self._saved[: len(tokens), None] + saved.cumsum(1) - saved
            self._saved[: len(tokens)] += saved.sum(1)
        if width > 1:  # Padding might otherwise lie beyond the end of a table of learned positions.
            rotary[np.arange(width) >= table[:, 4:]] = 0
        hidden = last_hidden(model, padded, rotary, self._pictures, self)
        self._filled[: len(tokens)] = (table[:, 3] + table[:, 4]).tolist()
        return hidden[self._rows[:, 0], self._counts - 1]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        """Stores a layer's new keys and values, and returns its attention output [rows, heads, tokens, value size].

        `q` is [rows, heads, tokens, head size], and `k` and `v` are [rows, key heads, tokens, head or value size].
        """
        scale, window, softcap, sinks = settings
        stem_keys, stem_values, keys, values = map(_unpadded, next(self._attention_layers), (k, v, k, v))
        keys[self._rows, :, self._slots] = k.transpose(1, 2)
        values[self._rows, :, self._slots] = v.transpose(1, 2)
        if window not in self._biases:
            visible = (self._distances >= 0) & (self._distances < (window or NOWHERE))
            self._biases[window] = torch.where(visible, 0.0, -torch.inf)

        # Scores are in float32, as in the learner's kernels: large keys would make bfloat16's far off.
        queries = (q.float() * scale).reshape(len(q), k.shape[1], -1, q.shape[3])  # Grouped by key head.
        scores = torch.cat([self._times_stems(queries, stem_keys.float().mT), queries @ keys.float().mT], 3)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.unflatten(2, (-1, q.shape[2])).add_(self._biases[window])
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks.view(k.shape[1], -1, 1, 1)).sigmoid()
        far, near = weights.flatten(2, 3).to(q.dtype).split_with_sizes([stem_keys.shape[2], keys.shape[2]], 3)
        return torch.matmul(near, values).add_(self._times_stems(far, stem_values)).view(*q.shape[:3], -1)

    def _times_stems(self, rows: Tensor, stems: Tensor) -> Tensor:
        """Multiplies each row's matrices by those of its stem, in one product for all the rows of a stem."""
        count, heads, most = *stems.shape[:2], self._most_rows_of_stem
        if count == 1:
            products = torch.bmm(rows.transpose(0, 1).flatten(1, 2), stems[0])
            return products.view(heads, len(rows), rows.shape[2], stems.shape[3]).transpose(0, 1)
        if heads not in self._places:
            places = (self._stem[:, None] * heads + np.arange(heads)) * most + self._index_in_stem[:, None]
            self._places[heads] = torch.from_numpy(places.ravel()).to(rows.device)
        by_stem = rows.new_zeros(count * heads * most, *rows.shape[2:])
        by_stem.index_copy_(0, self._places[heads], rows.flatten(0, 1))
        products = by_stem.view(count, heads, most * rows.shape[2], rows.shape[3]) @ stems
        products = products.view(*by_stem.shape[:2], stems.shape[3])
        return products.index_select(0, self._places[heads]).view(*rows.shape[:3], stems.shape[3])

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """Advances a recurrent layer's states over each row's new tokens, and returns the layer's output."""
        states = next(self._recurrent_layers)
        out, states[:] = recurrence.advance(inputs, self._counts, states)
        return out

    def prefix(self, row: int, ids: list[int]) -> Prefix:
        """Returns a copy of a row's cache, which holds the tokens `ids`. The stem is shared, not copied."""
        tail = self._tails[:, :, row, :, : self._filled[row]]
        return Prefix(ids, self._stems[row], tail.clone(), self._states[:, row].clone())

    def copy(self, row: int, copies: int) -> None:
        """Adds copies of a row after the last."""
        for _ in range(copies):
            self._stems.append(self._stems[row])
            self._filled.append(0)
            self._move(row, len(self._stems) - 1)

    def remove(self, row: int) -> None:
        """Removes a row, whose place the last row takes."""
        self._move(len(self._stems) - 1, row)
        del self._stems[-1], self._filled[-1]

    def _move(self, source: int, target: int) -> None:
        self._stems[target], self._filled[target] = self._stems[source], self._filled[source]
        self._saved[target] = self._saved[source]
        tails = self._tails[..., : self._filled[source], :]
        tails[:, :, target] = tails[:, :, source]
        self._states[:, target] = self._states[:, source]

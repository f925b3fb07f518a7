"""Lays out one pass of a walk, which continues from the KV caches and recurrent states of the open passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.tree.cache import KeysValues, PassCache
from counterturn.learner.tree.layout import AttentionSettings, Recurrence
from counterturn.learner.tree.passes import Pass, for_kernels, unpadded
from counterturn.learner.tree.prefix_tree import TokenSequence, Tree
from counterturn.learner.tree.walk import Visit


def visited(sequences: Sequence[TokenSequence], visit: Visit) -> list[TokenSequence]:
    """Returns the sequences of a visit's pass: its spans, and then its stretch if it has one, which scores nothing."""
    if visit.stands_alone:
        return [sequences[index] for index, _ in visit.spans]
    cut = [sequences[index].cut(int(sequences[index].scored[span][-1]), span) for index, span in visit.spans]
    return [*cut, sequences[visit.stretch.sequence].cut(visit.stretch.stop, slice(0))] if visit.stretch else cut


class WalkPass(Pass):
    """The pass over the `visited` sequences of one visit. `continue_from` must come before the forward pass.

    Its backward pass must come after those of all the passes that continue from it, which send it gradients.
    """

    def __init__(self, sequences: Sequence[TokenSequence], visit: Visit) -> None:
        tree = Tree([sequence.ids[:-1] for sequence in sequences])
        starts = [*visit.starts, visit.stretch.start] if visit.stretch else visit.starts
        deepest = int(np.argmax(starts))
        self._ancestors = tree.paths[deepest][: starts[deepest]]
        """The nodes that the open passes hold, by position."""
        nodes = np.setdiff1d(np.arange(len(tree.tokens)), self._ancestors, assume_unique=True)
        rows = tree.positions.copy()
        rows[nodes] = visit.held + np.arange(len(nodes))
        super().__init__(tree, nodes, rows, sequences, tree.paths)
        self.rows, self.read = self.rows - visit.held, self.read - visit.held  # It scores only its own nodes.
        self.read = self.read if len(self.read) else np.zeros(1, np.int64)  # Not every MLP runs on no tokens.
        self.alive, self.too_deep = visit.alive, visit.too_deep
        self._stretch, self._still_open = visit.stretch, visit.still_open
        if visit.stretch:
            self.remembered = tree.paths[-1][visit.stretch.forks]
        self._earlier: list[PassCache] = []
        self._cache: PassCache | None = None

    def continue_from(self, path: list[PassCache]) -> None:
        """Takes the caches of the open passes, and leaves in `path` those that the walk's next pass needs."""
        self._earlier = list(path)
        self._earlier_nodes = [self._ancestors[cache.start : cache.stop] for cache in path]
        if self._stretch:
            self._cache = PassCache(self._stretch.start, self._stretch.stop, self._stretch.forks)
            path.append(self._cache)
        del path[self._still_open :]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the caches, since each rank of a context-parallel group has its own."""
        return vars(self) | {"_earlier": [], "_cache": None}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        size = v.shape[3]
        q, k, v = for_kernels(q, k, v)
        kept = self._cache.attention.setdefault(layer, KeysValues(k, v)) if self._cache else None
        earlier = [cache.attention[layer] for cache in self._earlier]
        return unpadded(self._attend(q, k, v, settings, earlier, kept), size)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        earlier = {}
        if self._earlier:  # A pass hangs on the last open one only.
            last = self._earlier[-1]
            forks = [fork for fork in last.forks if fork < len(self._ancestors)]
            earlier = dict(zip(self._ancestors[forks].tolist(), last.states[layer][: len(forks)], strict=True))
        out, states = self._recur(inputs, recurrence, earlier)
        if not self._cache:
            return out
        return self._cache.keep_states(layer, out, torch.stack([states[node] for node in self.remembered.tolist()]))

    def with_earlier(self, hidden: Tensor) -> Tensor:
        return hidden

"""Folds token sequences into a prefix tree, so that what they share is computed once.

Nodes are numbered depth first. The descendants of a node are then one range of numbers, so each key is seen by one
range of queries, and attention needs no copy of any prefix: see `Block`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import comb
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from counterturn.learner.vision.image_tokens import ImageInputs, Ints

ROOT = -1
"""The parent of each sequence's first node."""

PAIRS_PER_CALL = 8192
"""A kernel call costs about as much as this many query-key pairs, so small neighbouring blocks share a masked one."""
LARGEST_MASK = 65536
"""The most query-key pairs in such a shared block."""


@dataclass(frozen=True)
class TokenSequence:
    """Token ids [tokens], and the positions `scored` whose log-probabilities are wanted: a loss mask, as indices."""

    ids: Ints
    scored: Ints
    image_inputs: ImageInputs = field(default_factory=dict)
    """The images whose image token ids may be among `ids`."""
    masks: Sequence[bytes] = ()
    """The compressed bitmask that each scored token was sampled under. It is empty if none of them had one."""

    @staticmethod
    def of(context: Sequence[int], continuation: Sequence[int]) -> "TokenSequence":
        """Returns the sequence that scores all of `continuation` after `context`."""
        ids = np.array([*context, *continuation], dtype=np.int64)
        return TokenSequence(ids, np.arange(len(context), len(ids)))

    def cut(self, inputs: int, scored: slice) -> Self:
        """Returns the sequence with only its first `inputs` tokens as inputs, and with only this part of `scored`."""
        return replace(self, ids=self.ids[: inputs + 1], scored=self.scored[scored], masks=self.masks[scored])


@dataclass(frozen=True)
class Block:
    """A range of queries that attends to a range of keys."""

    queries: slice
    keys: slice
    causal: bool
    """True if the i-th query sees only the first i + 1 keys."""
    visible: NDArray[np.bool_] | None = None
    """The mask [queries, keys], if the pattern is neither causal nor full."""


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    """Returns the length of the common prefix of two sequences."""
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _depth_first(sequences: Sequence[Ints]) -> Iterator[tuple[int, int]]:
    """Yields each sequence's index in lexical order, with the number of tokens that it shares with the one before."""
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes()):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def tree_size(sequences: Sequence[TokenSequence]) -> tuple[int, int]:
    """Returns the tokens of the sequences' prefix tree, and the pairs of a query and a key in its causal attention."""
    inputs = [sequence.ids[:-1] for sequence in sequences]
    added = [(shared, len(inputs[index])) for index, shared in _depth_first(inputs)]
    pairs = sum(comb(stop + 1, 2) - comb(start + 1, 2) for start, stop in added)
    return sum(stop - start for start, stop in added), pairs


def count_nodes(sequences: Sequence[TokenSequence]) -> int:
    """Returns how many tokens a forward pass over the sequences' prefix tree computes."""
    return tree_size(sequences)[0]


class Tree:
    """The prefix tree of some token sequences, with one node for each distinct prefix.

    `tokens`, `positions`, `parents` and `ends` are arrays [nodes], in depth-first order.
    """

    def __init__(self, sequences: Sequence[Ints]) -> None:
        order = list(_depth_first(sequences))
        size = sum(len(sequences[index]) - shared for index, shared in order)
        self.tokens = np.empty(size, np.int64)
        self.positions = np.empty(size, np.int64)
        self.ends = np.full(size, size)
        """The descendants of node n are the nodes between n and `ends[n]`."""
        self.parents = np.arange(size) - 1
        self._owners = np.empty(size, np.int64)
        path = np.empty(0, np.int64)
        count = 0
        self.paths = [path] * len(sequences)
        """The node of each token of each sequence."""
        for index, shared in order:
            self.ends[path[shared:]] = count
            new = np.arange(count, count + len(sequences[index]) - shared)
            self.tokens[new] = sequences[index][shared:]
            self.positions[new] = np.arange(shared, len(sequences[index]))
            self.parents[new[:1]] = path[shared - 1] if shared else ROOT
            self._owners[new] = index
            self.paths[index] = path = np.concatenate([path[:shared], new])
            count += len(new)

    def reached_by(self, count: int) -> NDArray[np.bool_]:
        """Returns [nodes]: whether each node is in one of the first `count` sequences."""
        reached = np.zeros(len(self.tokens), bool)
        reached[np.concatenate(self.paths[:count])] = True
        return reached

    def sequence_at(self, node: int) -> int:
        """Returns the index of a sequence that has the node."""
        return int(self._owners[node])

    def path_to(self, node: int) -> Ints:
        """Returns the node's ancestors from the root on, and then the node itself."""
        path: Ints = self.paths[self.sequence_at(node)][: self.positions[node] + 1]
        return path

    def blocks(self, queries: Ints, keys: Ints) -> list[Block]:
        """Returns the blocks in which the nodes `queries` attend to their ancestors among the nodes `keys`.

        `keys` must be the very same array as `queries`, or have no node in common with it.
        """
        causal = queries is keys
        first, stop = np.searchsorted(queries, keys), np.searchsorted(queries, self.ends[keys])
        changes = np.diff(stop) != 0 if causal else (np.diff(stop) != 0) | (np.diff(first) != 0)
        edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(keys)]

        spans: list[tuple[int, int, int, int, bool]] = []
        for k0, k1 in pairwise(edges):
            if k0 == k1 or first[k0] == stop[k0]:
                continue
            q0, q1 = int(first[k0]), int(stop[k0])
            if spans:
                p0, p1, j0, j1, _ = spans[-1]
                joined = (max(q1, p1) - p0) * (k1 - j0)
                if joined <= min(LARGEST_MASK, (p1 - p0) * (j1 - j0) + (q1 - q0) * (k1 - k0) + PAIRS_PER_CALL):
                    spans[-1] = (p0, max(q1, p1), j0, k1, True)
                    continue
            spans.append((q0, q1, k0, k1, False))

        def block(q0: int, q1: int, k0: int, k1: int, masked: bool) -> Block:
            if not masked:
                return Block(slice(q0, q1), slice(k0, k1), causal)
            rows = np.arange(q0, q1)[:, None]
            return Block(slice(q0, q1), slice(k0, k1), False, (first[k0:k1] <= rows) & (rows < stop[k0:k1]))

        return [block(*span) for span in spans]

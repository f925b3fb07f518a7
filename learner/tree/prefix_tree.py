"""Folds token sequences into a prefix tree, so that what they share is computed once.

Nodes are numbered depth first. The descendants of a node are then one range of numbers, so each key is seen by one
range of queries, and attention needs no copy of any prefix: see `Block`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from counterturn.learner.vision.image_tokens import Ints, Pictures

ROOT = -1
"""The parent of each sequence's first node."""

# A kernel call costs about as much as this many query-key pairs, so small neighbouring blocks share one, with a mask.
PAIRS_PER_CALL = 2048
LARGEST_MASK = 65536


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, of which those at the positions `scored` need their log-probability."""

    ids: Ints
    scored: Ints
    pictures: Pictures = field(default_factory=dict)
    """Those whose marks may be among the ids."""

    @staticmethod
    def of(context: Sequence[int], continuation: Sequence[int]) -> "TokenSequence":
        ids = np.array([*context, *continuation], dtype=np.int64)
        return TokenSequence(ids, np.arange(len(context), len(ids)))


@dataclass(frozen=True)
class Block:
    """A range of queries that attends to a range of keys."""

    queries: slice
    keys: slice
    causal: bool
    """True if the i-th query sees only the first i + 1 keys."""
    visible: NDArray[np.bool_] | None = None
    """[queries, keys], where the pattern is neither causal nor full."""


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _depth_first(sequences: Sequence[Ints]) -> Iterator[tuple[int, int]]:
    """The index of each sequence in lexical order, with how many tokens it shares with the one before."""
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes()):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def count_nodes(texts: Sequence[TokenSequence]) -> int:
    """How many tokens a forward pass over the texts' tree computes."""
    inputs = [text.ids[:-1] for text in texts]
    return sum(len(inputs[index]) - shared for index, shared in _depth_first(inputs))


def split(texts: Sequence[TokenSequence], budget: int) -> list[list[int]]:
    """The texts' indices, as subtrees of at most `budget` nodes. A text longer than that stands alone."""
    inputs = [text.ids[:-1] for text in texts]
    subtrees: list[list[int]] = []
    nodes = 0
    for index, shared in _depth_first(inputs):
        nodes += len(inputs[index]) - shared
        if not subtrees or nodes > budget:
            subtrees.append([])
            nodes = len(inputs[index])
        subtrees[-1].append(index)
    return subtrees


class Tree:
    def __init__(self, sequences: Sequence[Ints]) -> None:
        order = list(_depth_first(sequences))
        size = sum(len(sequences[index]) - shared for index, shared in order)
        self.tokens = np.empty(size, np.int64)
        self.positions = np.empty(size, np.int64)
        self.ends = np.full(size, size)
        """The descendants of node n are the nodes between n and `ends[n]`."""
        self.parents = np.arange(size) - 1
        self._owners = np.empty(size, np.int64)
        path, count = np.empty(0, np.int64), 0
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
        """Whether each node is in one of the first `count` sequences."""
        reached = np.zeros(len(self.tokens), bool)
        reached[np.concatenate(self.paths[:count])] = True
        return reached

    def path_to(self, node: int) -> Ints:
        """The node's ancestors, and then itself."""
        path: Ints = self.paths[self._owners[node]][: self.positions[node] + 1]
        return path

    def blocks(self, queries: Ints, keys: Ints) -> list[Block]:
        """The attention of some nodes to their ancestors among `keys`, which are the same nodes or all different."""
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

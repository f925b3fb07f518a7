"""Divides a prefix tree that exceeds the token budget into passes, in depth-first order, with each token in one.

A pass is either a stretch of one path, which later passes continue from, or whole subtrees that hang on such stretches.
The passes that are open at any time therefore hold one path and a few subtrees, however large the tree is.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from counterturn.learner.tree.prefix_tree import ROOT, TokenSequence, Tree


@dataclass(frozen=True)
class Stretch:
    """The tokens from `start` to before `stop` of one sequence."""

    sequence: int
    start: int
    stop: int
    forks: list[int]
    """The positions of those of its tokens whose children are in later passes, in ascending order."""


@dataclass(frozen=True)
class Visit:
    """What one pass of a walk computes and scores."""

    spans: list[tuple[int, slice]]
    """The index of each sequence that has scored tokens here, and which of its `scored` those are."""
    starts: list[int]
    """For each of `spans`, how many of the sequence's tokens the open passes hold."""
    depth: int = 0
    """The number of open passes that it continues from. They hold a path from the root, in order."""
    held: int = 0
    """The length of that path."""
    stretch: Stretch | None = None
    """Its tokens, if later passes continue from it."""
    alive: int = 0
    """The most tokens that the open passes of its walk have together at any time."""
    too_deep: bool = False
    """Whether it stays open after more passes than its path would fill, as it may if each turn has a long branch."""
    still_open: int = 0
    """The depth of the next pass. All deeper passes are finished with this one, and ready for their backward pass."""

    @property
    def stands_alone(self) -> bool:
        """Whether it continues no pass and none continues it, so that it has its sequences whole."""
        return not (self.depth or self.stretch)


def whole(indices: Sequence[int]) -> Visit:
    """Returns the pass that computes all of these sequences, and that no other pass continues."""
    return Visit([(index, slice(None)) for index in indices], [0] * len(indices))


def walk(sequences: Sequence[TokenSequence], budget: int, training: bool) -> list[Visit]:
    """Returns the passes over the sequences' prefix tree, each of at most `budget` tokens.

    With `training`, an open pass keeps its activations, so subtrees get only the part of the budget that their
    ancestors leave, or a quarter of it if that is more.
    """
    tree = Tree([sequence.ids[:-1] for sequence in sequences])
    if len(tree.tokens) <= budget:
        return [whole(range(len(sequences)))] if sequences else []

    passes = list(_Division(tree, budget, max(1, budget // 4) if training else budget).passes())
    owners, starts = (np.empty(len(tree.tokens), np.int64) for _ in range(2))
    for number, (_, roots, _) in enumerate(passes):
        for root in roots:
            subtree = slice(root, tree.ends[root])  # Later passes take over what hangs on a stretch.
            owners[subtree], starts[subtree] = number, tree.positions[root]

    sizes = np.bincount(owners).tolist()
    visits, stops = [], [0]
    for depth, _, stretch in passes:
        too_deep = stretch is not None and depth > stretch.stop // budget
        visits.append(Visit([], [], depth, stops[depth], stretch, too_deep=too_deep))
        stops[depth + 1 :] = [stretch.stop] if stretch else []
    alive = max(visit.held + size for visit, size in zip(visits, sizes, strict=True))
    for index, (sequence, path) in enumerate(zip(sequences, tree.paths, strict=True)):
        nodes = path[sequence.scored - 1]
        edges = np.flatnonzero(np.diff(owners[nodes], prepend=-1, append=-1)).tolist()
        for first, stop in pairwise(edges):
            visit = visits[owners[nodes[first]]]
            visit.spans.append((index, slice(first, stop)))
            visit.starts.append(int(starts[nodes[first]]))
    visits = [visit for visit in visits if visit.spans or visit.stretch]
    return [replace(visit, alive=alive, still_open=after.depth) for visit, after in pairwise([*visits, whole([])])]


class _Division:
    """Chooses the passes of one tree. Subtrees that fill a pass get at least `floor` tokens for it."""

    def __init__(self, tree: Tree, budget: int, floor: int) -> None:
        self._tree = tree
        self._budget = budget
        self._floor = floor
        self._sizes = tree.ends - np.arange(len(tree.ends))
        self._run_ends = np.flatnonzero(np.diff(tree.ends, append=0))
        """The nodes that have no child, or several."""

    def passes(self) -> Iterator[tuple[int, list[int], Stretch | None]]:
        """Yields each pass's depth, the first node of each of its subtrees, and its stretch if it is one."""
        large = yield from self._fill(self._children(ROOT), depth=0, held=0)
        while large:
            depth, root = large.pop()
            last, hanging = self._follow(root)
            start, stop = int(self._tree.positions[root]), int(self._tree.positions[last]) + 1
            forks = sorted({int(self._tree.positions[node]) - 1 for node in hanging})
            yield depth, [root], Stretch(self._tree.sequence_at(last), start, stop, forks) if hanging else None
            large += yield from self._fill(hanging, depth + 1, held=stop)

    def _room(self, held: int) -> int:
        return max(self._budget - held, self._floor)

    def _children(self, node: int) -> list[int]:
        children, end = [], len(self._sizes) if node == ROOT else self._tree.ends[node]
        node += 1
        while node < end:
            children.append(node)
            node = int(self._tree.ends[node])
        return children

    def _fill(
        self, roots: list[int], depth: int, held: int
    ) -> Generator[tuple[int, list[int], None], None, list[tuple[int, int]]]:
        """Packs the subtrees that fit into passes, largest first. It returns the others, each with its depth."""
        room = self._room(held)
        packed: list[list[int]] = []
        left: list[int] = []
        for root in sorted(roots, key=lambda root: -self._sizes[root]):
            if (size := self._sizes[root]) <= room:
                place = next((place for place, free in enumerate(left) if size <= free), len(left))
                if place == len(left):
                    packed.append([])
                    left.append(room)
                packed[place].append(root)
                left[place] -= size
        yield from ((depth, subtrees, None) for subtrees in packed)
        return [(depth, root) for root in roots if self._sizes[root] > room]

    def _follow(self, node: int) -> tuple[int, list[int]]:
        """Follows the largest subtree down from a node. It returns the last node, and the subtrees passed by.

        It stops at the budget, and before the stretch would leave too little room for a subtree that it has passed.
        """
        positions = self._tree.positions
        limit = positions[node] + self._budget
        hanging: list[int] = []
        while True:
            fork = self._run_ends[np.searchsorted(self._run_ends, node)]
            last = int(min(fork, node + limit - positions[node] - 1))
            children = sorted(self._children(last), key=lambda child: self._sizes[child])
            if len(children) > 1 and (passed := self._sizes[children[-2]]) > self._floor:
                limit = min(limit, self._budget - passed)
            held = positions[last] + 1
            if not children or held >= limit or self._sizes[children[-1]] <= self._room(held):
                return last, hanging + children
            *others, node = children
            hanging += others

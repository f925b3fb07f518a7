"""Carries the sampler's choice of experts from a turn's record to the nodes of the learner's passes.

A turn records the tokens from the last one that it kept to its last but one, since the token that ends a reply is an
input only of the next turn. So an episode records each token once, however many turns it has.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from counterturn.envs.core.episode import Episode
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.routing import Routes
from counterturn.learner.tree.cache import PassCache
from counterturn.learner.tree.passes import Pass, TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence, Tree
from counterturn.learner.tree.walk import Visit
from counterturn.learner.tree.walk_pass import WalkPass, visited
from counterturn.learner.vision.image_tokens import Ints

NO_RECORD = -1


@dataclass(frozen=True, kw_only=True)
class RoutedSequence(TokenSequence):
    """A token sequence with the experts of its tokens, in a table that it may share with other sequences."""

    table: Routes
    rows: Ints
    """[tokens - 1]: the row of `table` for each token that is an input."""

    def cut(self, inputs: int, scored: slice) -> Self:
        return replace(super().cut(inputs, scored), rows=self.rows[:inputs])


def first_recorded(kept: int) -> int:
    """Returns the position at which the record of a turn begins, if it keeps so many tokens of the turn before."""
    return max(kept - 1, 0)


def pack_routes(parts: Sequence[NDArray[Any]]) -> bytes:
    """Joins an engine's arrays [tokens, layers, experts per token] into `Turn.routes`, in bytes where they fit."""
    routes = np.concatenate(parts)
    file = io.BytesIO()
    np.save(file, routes.astype(np.uint8 if routes.min() >= 0 and routes.max() < 256 else np.int16))
    return file.getvalue()


def with_routes(sequence: TokenSequence, routes: NDArray[Any] | None) -> TokenSequence:
    """Returns the sequence with an engine's routes for all its tokens but the last, or as it is if there are none."""
    if routes is None:
        return sequence
    if len(routes) != len(sequence.ids) - 1:
        raise RunError(f"The engine reported the experts of {len(routes)} tokens, and not of {len(sequence.ids) - 1}.")
    return _routed(sequence, routes.astype(np.int16), np.arange(len(routes)))


def share_routes(
    episodes: Sequence[Episode], sequences: Sequence[TokenSequence], probes: Sequence[TokenSequence]
) -> list[TokenSequence]:
    """Returns the episodes' `action_sequences` and then the probes, with one route for each distinct prefix.

    A prefix is computed once, so where its records disagree the first one holds, however the sequences are later
    divided into passes. A probe follows the records for as long as it is such a prefix. Without any record, the
    sequences come back as they are.
    """
    everything = [*sequences, *probes]
    if not any(turn.routes for episode in episodes for turn in episode.turns):
        return everything
    tree = Tree([sequence.ids[:-1] for sequence in everything])
    table: Routes | None = None
    for index, start, routes in _records(episodes):
        if table is None:
            table = np.full((len(tree.tokens), *routes.shape[1:]), NO_RECORD, np.int16)
        nodes = tree.paths[index][start : start + len(routes)]
        new = table[nodes, 0, 0] == NO_RECORD
        table[nodes[new]] = routes[new]
    assert table is not None
    return [_routed(sequence, table, path) for sequence, path in zip(everything, tree.paths, strict=True)]


def replaying_pass(sequences: Sequence[TokenSequence], probes: Sequence[TokenSequence] = ()) -> TrainPass:
    """Returns the pass over these sequences, with the routes that they carry."""
    train_pass = TrainPass(list(map(without_routes, sequences)), list(map(without_routes, probes)))
    _replay(train_pass, sequences)
    return train_pass


def visiting_pass(sequences: Sequence[TokenSequence], visit: Visit, path: list[PassCache]) -> Pass:
    """Returns the pass for one visit of a walk over the sequences, with the routes that they carry.

    `path` is the same list for all of a walk's passes, and is empty before the first and after the last.
    """
    sequences = visited(sequences, visit)
    if visit.stands_alone:
        return replaying_pass(sequences)
    walk_pass = WalkPass(list(map(without_routes, sequences)), visit)
    walk_pass.continue_from(path)
    _replay(walk_pass, sequences)
    return walk_pass


def _replay(tree_pass: Pass, sequences: Sequence[TokenSequence]) -> None:
    for sequence, path in reversed(list(zip(sequences, tree_pass.paths, strict=True))):
        if isinstance(sequence, RoutedSequence):
            if tree_pass.routes is None:
                tree_pass.routes = np.full((len(tree_pass.nodes), *sequence.table.shape[1:]), NO_RECORD, np.int16)
            own = np.isin(path, tree_pass.nodes, assume_unique=True)
            tree_pass.routes[np.searchsorted(tree_pass.nodes, path[own])] = sequence.table[sequence.rows[own]]


def without_routes(sequence: TokenSequence) -> TokenSequence:
    """Returns the plain sequence. Context parallelism sends a pass to other ranks, and a `table` is a whole step's."""
    if isinstance(sequence, RoutedSequence):
        return TokenSequence(sequence.ids, sequence.scored, sequence.image_inputs, sequence.masks)
    return sequence


def _routed(sequence: TokenSequence, table: Routes, rows: Ints) -> RoutedSequence:
    return RoutedSequence(sequence.ids, sequence.scored, sequence.image_inputs, sequence.masks, table=table, rows=rows)


def _records(episodes: Iterable[Episode]) -> Iterator[tuple[int, int, NDArray[Any]]]:
    """Yields each turn's routes, with the index of its sequence among `action_sequences` and their first position."""
    index = -1
    for episode in episodes:
        length = 0
        for number, turn in enumerate(episode.turns):
            index += number == 0 or turn.kept < length
            length = turn.kept + len(turn.suffix) + len(turn.written())
            if turn.routes:
                yield index, first_recorded(turn.kept), np.load(io.BytesIO(turn.routes))

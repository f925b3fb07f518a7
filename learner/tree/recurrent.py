"""A recurrence over a tree: each unbranched run of nodes goes on from a copy of the state that its parent left."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.tree.layout import Recurrence
from counterturn.learner.tree.prefix_tree import ROOT, Tree
from counterturn.learner.vision.image_tokens import Ints


class Round(NamedTuple):
    """Runs that advance side by side. None is twice as long as another, and none descends from another."""

    parents: list[int]
    lasts: list[int]
    lengths: Tensor
    rows: Tensor
    """[runs, longest]: places among the pass's nodes. Padding repeats the run's last."""


class Segments:
    def __init__(self, tree: Tree, nodes: Ints, ends: Ints, device: torch.device) -> None:
        """A run also ends at each of the nodes `ends`, so that the state after it is known."""
        before, after = nodes[:-1], nodes[1:]
        cuts = (after != before + 1) | (tree.ends[after] != tree.ends[before]) | np.isin(before, ends)
        depths: dict[int, int] = {}
        rounds: dict[tuple[int, int], list[Ints]] = {}
        for run in np.split(np.arange(len(nodes)), np.flatnonzero(cuts) + 1):
            depth = depths[nodes[run[-1]]] = depths.get(tree.parents[nodes[run[0]]], 0) + 1
            rounds.setdefault((depth, len(run).bit_length()), []).append(run)

        self._rounds = []
        places, count = np.empty(len(nodes), np.int64), 0
        for _, runs in sorted(rounds.items()):
            longest = max(map(len, runs))
            for run in runs:
                places[run] = count + np.arange(len(run))
                count += longest
            rows = np.stack([np.pad(run, (0, longest - len(run)), "edge") for run in runs])
            self._rounds.append(
                Round(
                    tree.parents[nodes[rows[:, 0]]].tolist(),
                    nodes[rows[:, -1]].tolist(),
                    torch.tensor([len(run) for run in runs], device=device),
                    torch.from_numpy(rows).to(device),
                )
            )
        self._rows = torch.cat([own.rows.flatten() for own in self._rounds])
        self._places = torch.from_numpy(places).to(device)

    def run(
        self, inputs: Tensor, recurrence: Recurrence, earlier: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The outputs, and the state after each run's last node. `earlier` has those of parents outside the pass."""
        states = {ROOT: inputs.new_zeros(recurrence.state_size, dtype=torch.float32), **earlier}
        padded = inputs[0].index_select(0, self._rows).split_with_sizes([own.rows.numel() for own in self._rounds])
        outs = []
        for own, batch in zip(self._rounds, padded, strict=True):
            before = torch.stack([states[parent] for parent in own.parents])
            out, after = recurrence.advance(batch.unflatten(0, own.rows.shape), own.lengths, before)
            states.update(zip(own.lasts, after, strict=True))
            outs.append(out.flatten(0, 1))
        return torch.cat(outs).index_select(0, self._places)[None], states

"""Runs a recurrent layer over a tree: each unbranched run of nodes continues from a copy of its parent's state."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.tree.layout import Recurrence
from counterturn.learner.tree.prefix_tree import ROOT, Tree
from counterturn.learner.vision.image_tokens import Ints


class _RunBatch(NamedTuple):
    """Runs that advance as one padded batch. None is twice as long as another, and none descends from another."""

    parents: list[int]
    lasts: list[int]
    lengths: Tensor
    rows: Tensor
    """[runs, longest]: indices among the pass's nodes. Padding repeats the run's last index."""


class Segments:
    """The unbranched runs of one pass's nodes, batched in an order that puts each after its parent."""

    def __init__(self, tree: Tree, nodes: Ints, ends: Ints, device: torch.device) -> None:
        """A run also ends at each of the nodes `ends`, so that the state after that node is known."""
        before, after = nodes[:-1], nodes[1:]
        cuts = (after != before + 1) | (tree.ends[after] != tree.ends[before]) | np.isin(before, ends)
        depths: dict[int, int] = {}
        batches: dict[tuple[int, int], list[Ints]] = {}
        for run in np.split(np.arange(len(nodes)), np.flatnonzero(cuts) + 1):
            depth = depths[nodes[run[-1]]] = depths.get(tree.parents[nodes[run[0]]], 0) + 1
            batches.setdefault((depth, len(run).bit_length()), []).append(run)

        self._batches = []
        places = np.empty(len(nodes), np.int64)
        count = 0
        for _, runs in sorted(batches.items()):
            longest = max(map(len, runs))
            for run in runs:
                places[run] = count + np.arange(len(run))
                count += longest
            rows = np.stack([np.pad(run, (0, longest - len(run)), "edge") for run in runs])
            self._batches.append(
                _RunBatch(
                    tree.parents[nodes[rows[:, 0]]].tolist(),
                    nodes[rows[:, -1]].tolist(),
                    torch.tensor([len(run) for run in runs], device=device),
                    torch.from_numpy(rows).to(device),
                )
            )
        self._rows = torch.cat([runs.rows.flatten() for runs in self._batches])
        self._places = torch.from_numpy(places).to(device)

    def run(
        self, inputs: Tensor, recurrence: Recurrence, earlier: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the outputs [1, nodes, width] for `inputs` [1, nodes, features], and the state after each run.

        The states are keyed by each run's last node. `earlier` holds the states of parents outside the pass.
        """
        states = {ROOT: inputs.new_zeros(recurrence.state_size, dtype=torch.float32), **earlier}
        padded = inputs[0].index_select(0, self._rows).split_with_sizes([runs.rows.numel() for runs in self._batches])
        outs = []
        for runs, batch in zip(self._batches, padded, strict=True):
            before = torch.stack([states[parent] for parent in runs.parents])
            out, after = recurrence.advance(batch.unflatten(0, runs.rows.shape), runs.lengths, before)
            states.update(zip(runs.lasts, after, strict=True))
            outs.append(out.flatten(0, 1))
        return torch.cat(outs).index_select(0, self._places)[None], states

"""The two forward passes over one tree: the trunk, which is trained, and the probes that branch off it.

They are plain classes because FSDP copies dataclass arguments, which would lose the trunk's keys and values.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.tree.attention_cpu import BlockAttention, Blocks, merged_attention
from counterturn.learner.tree.attention_varlen import VarlenAttention
from counterturn.learner.tree.layout import Layout, Recurrence
from counterturn.learner.tree.prefix_tree import ROOT, TokenSequence, Tree
from counterturn.learner.tree.recurrent import Segments
from counterturn.learner.vision.image_tokens import Ints, by_key, savings

FILLER = TokenSequence.of([0], [0])
"""What a rank with no work computes, since every rank must join every forward pass."""


class Pass(Layout):
    """Some of a tree's nodes."""

    def __init__(
        self, tree: Tree, nodes: Ints, rows: Ints, texts: Sequence[TokenSequence], paths: Sequence[Ints]
    ) -> None:
        """`rows` gives each node's row among the trunk's and then the probes' own."""
        self._tree, self.nodes, self._rows = tree, nodes, rows
        self.tokens, self.positions = tree.tokens[nodes], tree.positions[nodes]
        distinct = {id(text.pictures): text.pictures for text in texts}.values()
        self.pictures = by_key(picture for own in distinct for picture in own.values())
        self.rotary = self.positions - self._saved_before(paths)[nodes] if self.pictures else self.positions
        """The positions that the model is told."""
        self.lengths = [len(text.scored) for text in texts]
        wanted = [
            rows[path[text.scored - 1]] << 32 | text.ids[text.scored] for text, path in zip(texts, paths, strict=True)
        ]
        unique, self.inverse = np.unique(np.concatenate(wanted), return_inverse=True)
        self.rows, self.targets = unique >> 32, unique & 0xFFFFFFFF
        """Each distinct question for the LM head. `inverse` hands the answers back to the texts' scored tokens."""
        self.read = np.unique(self.rows)
        """Its own tokens whose final hidden states some pass scores from."""
        self.remembered = np.empty(0, np.int64)
        """The nodes whose recurrent states something goes on from after the pass."""
        self._branches: dict[int | None, VarlenAttention] = {}
        self._segments: Segments | None = None

    def with_earlier(self, hidden: Tensor) -> Tensor:
        """The final hidden states that this pass can score from, given its own."""
        raise NotImplementedError

    def _saved_before(self, paths: Sequence[Ints]) -> Ints:
        saved = savings(self._tree.tokens, self.pictures)
        before = np.zeros_like(saved)
        for path in paths:
            before[path] = saved[path].cumsum() - saved[path]
        return before

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._tree.blocks(self.nodes, self.nodes))

    def _branches_for(self, device: torch.device, window: int | None) -> VarlenAttention | None:
        """None where blocks serve."""
        window = window if window and window <= self.positions.max() else None
        if by_blocks(device) and not window:
            return None
        if window not in self._branches:
            self._branches[window] = VarlenAttention(self._tree, self.nodes, self._rows, window, device)
        return self._branches[window]

    def _recur(
        self, inputs: Tensor, recurrence: Recurrence, earlier: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        self._segments = self._segments or Segments(self._tree, self.nodes, self.remembered, inputs.device)
        return self._segments.run(inputs, recurrence, earlier)


def by_blocks(device: torch.device) -> bool:
    return device.type == "cpu"


class TrainPass(Pass):
    """The tree of `texts`. With `keep`, or with probes to follow, it holds on to what later tokens need of it."""

    def __init__(
        self, texts: Sequence[TokenSequence], probes: Sequence[TokenSequence] = (), keep: bool = False
    ) -> None:
        sequences = [text.ids[:-1] for text in (*texts, *probes)]
        tree = Tree(sequences)
        if probes and tree.reached_by(len(texts)).all():  # Every probe lies on the trunk. A model needs a token.
            tree = Tree([*sequences, np.append(max(sequences, key=len), 0)])
        self.paths, probe_paths = tree.paths[: len(texts)], tree.paths[len(texts) : len(sequences)]
        in_trunk = tree.reached_by(len(texts))
        nodes, others = np.flatnonzero(in_trunk), np.flatnonzero(~in_trunk)
        rows = np.argsort(np.concatenate([nodes, others]))
        super().__init__(tree, nodes, rows, texts, self.paths)
        self.probes = ProbePass(self, tree, others, rows, probes, probe_paths) if probes else None
        if self.probes:
            self.read = np.union1d(self.read, self.probes.rows[self.probes.rows < len(nodes)])
            self.remembered = np.intersect1d(tree.parents[others], nodes)
        if keep:
            self.remembered = np.unique([path[-1] if len(path) else ROOT for path in self.paths])
        self._keep = keep or bool(probes)
        self.memory: dict[int, tuple[Tensor, Tensor]] = {}
        """Each attention layer's keys and values, detached."""
        self.states: dict[int, dict[int, Tensor]] = {}
        """Each recurrent layer's state after each remembered node, detached."""
        self.hidden = torch.empty(0)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if self._keep:
            self.memory[layer] = (k.detach(), v.detach())
        if branches := self._branches_for(q.device, window):
            return branches.attend(q, k, v, scale)
        out: Tensor = BlockAttention.apply(q, k, v, self._blocks, scale)  # type: ignore[no-untyped-call]
        return out

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        out, states = self._recur(inputs, recurrence, {})
        if self._keep:
            self.states[layer] = {node: states[node].detach() for node in self.remembered.tolist()}
        return out

    def with_earlier(self, hidden: Tensor) -> Tensor:
        if self._keep:  # No longer, so that a layer that is run again for the backward pass keeps nothing.
            self.hidden, self._keep = hidden.detach(), False
        return hidden

    def take_probes(self) -> "ProbePass | None":
        """The pass that follows this one. It is handed over, since it and the trunk would keep each other alive."""
        probes, self.probes = self.probes, None
        return probes


class ProbePass(Pass):
    """The nodes that only probes have. They go on from what the trunk's pass left behind, and use it up."""

    def __init__(
        self,
        trunk: TrainPass,
        tree: Tree,
        nodes: Ints,
        rows: Ints,
        texts: Sequence[TokenSequence],
        paths: Sequence[Ints],
    ) -> None:
        super().__init__(tree, nodes, rows, texts, paths)
        self._trunk = trunk
        self.read = self.read[self.read >= len(trunk.nodes)] - len(trunk.nodes)

    @cached_property
    def _to_trunk(self) -> Blocks:
        return Blocks(self._tree.blocks(self.nodes, self._trunk.nodes))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = self._trunk.memory.pop(layer)
        if branches := self._branches_for(q.device, window):
            return branches.attend(q, torch.cat([keys, k], 2), torch.cat([values, v], 2), scale)
        return merged_attention(q, [(k, v, self._blocks), (keys, values, self._to_trunk)], scale)[0]

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        return self._recur(inputs, recurrence, self._trunk.states.pop(layer))[0]

    def with_earlier(self, hidden: Tensor) -> Tensor:
        return torch.cat([self._trunk.hidden, hidden])

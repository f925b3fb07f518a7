"""The two forward passes over one tree: the trunk, which is trained, and the probes that branch off it.

They are plain classes because FSDP copies dataclass arguments, which would lose the trunk's keys and values.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from counterturn.learner.attention import Blocks, TreeAttention, merged_attention
from counterturn.learner.tree import Ints, Text, Tree

FILLER = Text.of([0], [0])
"""What a rank with no work computes, since every rank must join every forward pass."""


class Pass:
    def __init__(self, tree: Tree, nodes: Ints, rows: Ints, texts: Sequence[Text], paths: Sequence[Ints]) -> None:
        """`rows` gives each node's row among the hidden states that `with_earlier` returns."""
        self.tokens, self.positions = tree.tokens[nodes], tree.positions[nodes]
        self._blocks = Blocks(tree.blocks(nodes, nodes))
        self.lengths = [len(text.scored) for text in texts]
        wanted = [
            rows[path[text.scored - 1]] << 32 | text.ids[text.scored] for text, path in zip(texts, paths, strict=True)
        ]
        unique, self.inverse = np.unique(np.concatenate(wanted), return_inverse=True)
        self.rows, self.targets = unique >> 32, unique & 0xFFFFFFFF
        """Each distinct question for the LM head. `inverse` hands the answers back to the texts' scored tokens."""
        self.read = np.unique(self.rows)
        """Its own tokens whose final hidden states some pass scores from."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        raise NotImplementedError

    def with_earlier(self, hidden: Tensor) -> Tensor:
        """The final hidden states that this pass can score from, given its own."""
        raise NotImplementedError


class Trunk(Pass):
    """The tree of `texts`. With `keep`, or with probes to follow, it holds on to its keys and values."""

    def __init__(self, texts: Sequence[Text], probes: Sequence[Text] = (), keep: bool = False) -> None:
        tree = Tree([text.ids[:-1] for text in (*texts, *probes)])
        self.paths, probe_paths = tree.paths[: len(texts)], tree.paths[len(texts) :]
        in_trunk = np.zeros(len(tree.tokens), bool)
        in_trunk[np.concatenate(self.paths)] = True
        self.nodes, others = np.flatnonzero(in_trunk), np.flatnonzero(~in_trunk)
        rows = np.argsort(np.concatenate([self.nodes, others]))
        super().__init__(tree, self.nodes, rows, texts, self.paths)
        self.probes = Probes(self, tree, others, rows, probes, probe_paths) if probes else None
        if self.probes:
            self.read = np.union1d(self.read, self.probes.rows[self.probes.rows < len(self.nodes)])
        self._keep = keep or bool(probes)
        self.memory: list[tuple[Tensor, Tensor]] = []
        """Each layer's keys and values, detached."""
        self.hidden = torch.empty(0)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if self._keep:
            self.memory.append((k.detach(), v.detach()))
        out: Tensor = TreeAttention.apply(q, k, v, self._blocks, scale)  # type: ignore[no-untyped-call]
        return out

    def with_earlier(self, hidden: Tensor) -> Tensor:
        if self._keep:
            self.hidden, self._keep = hidden.detach(), False
        return hidden

    def take_probes(self) -> "Probes | None":
        """The pass that follows this one. It is handed over, so that nothing keeps the keys and values after it."""
        probes, self.probes = self.probes, None
        return probes


class Probes(Pass):
    """The nodes that only probes have. They attend to each other, and to what the trunk's pass left behind."""

    def __init__(
        self, trunk: Trunk, tree: Tree, nodes: Ints, rows: Ints, texts: Sequence[Text], paths: Sequence[Ints]
    ) -> None:
        super().__init__(tree, nodes, rows, texts, paths)
        self._trunk = trunk
        self.read = self.read[self.read >= len(trunk.nodes)] - len(trunk.nodes)
        self._to_trunk = Blocks(tree.blocks(nodes, trunk.nodes))
        if not len(nodes):  # Every probe lies on the trunk, and a model needs a token.
            self.tokens = self.positions = np.zeros(1, np.int64)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return merged_attention(q, [(k, v, self._blocks), (*self._trunk.memory[layer], self._to_trunk)], scale)[0]

    def with_earlier(self, hidden: Tensor) -> Tensor:
        return torch.cat([self._trunk.hidden, hidden])

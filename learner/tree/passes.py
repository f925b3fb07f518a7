"""Lays out the forward passes over a prefix tree: the training pass, and the probes that branch off it.

They are plain classes because FSDP copies dataclass arguments, which would lose the training pass's KV cache.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from counterturn.learner.tree.attention_cpu import BlockAttention, Blocks
from counterturn.learner.tree.attention_varlen import VarlenAttention
from counterturn.learner.tree.cache import KeysValues
from counterturn.learner.tree.layout import AttentionSettings, Layout, Recurrence, UnsupportedAttention
from counterturn.learner.tree.prefix_tree import ROOT, TokenSequence, Tree
from counterturn.learner.tree.recurrent import Segments
from counterturn.learner.tree.token_masks import FREE, numbered
from counterturn.learner.vision.image_tokens import Ints, by_key, position_savings

FILLER = TokenSequence.of([0], [0])
"""The sequence that a rank with no work computes, since every rank must join every forward pass."""


class Pass(Layout):
    """The nodes of a tree that one forward pass computes, packed into one row, and the tokens that it scores."""

    def __init__(
        self, tree: Tree, nodes: Ints, rows: Ints, sequences: Sequence[TokenSequence], paths: Sequence[Ints]
    ) -> None:
        """`rows` numbers all the tree's nodes: first those of the passes that this one continues, and then its own."""
        self._tree = tree
        self.nodes = nodes
        self._rows = rows
        self.sequences = sequences
        self.paths = paths
        """The node of each token of each sequence, but its last."""
        self.tokens = tree.tokens[nodes]
        self.positions = tree.positions[nodes]
        self.alive = len(nodes)
        """The most tokens whose activations are held at once, by this pass and by the others of its walk."""
        self.too_deep = False
        """As in `Visit`."""
        distinct = {id(sequence.image_inputs): sequence.image_inputs for sequence in sequences}.values()
        self.image_inputs = by_key(image for images in distinct for image in images.values())
        self.rotary = self.positions - self._saved_before(paths)[nodes] if self.image_inputs else self.positions
        """The position ids that the model gets. After an image they may be lower than `positions`."""
        self.lengths = [len(sequence.scored) for sequence in sequences]
        """The number of scored tokens in each sequence."""
        wanted = [
            rows[path[sequence.scored - 1]] << 32 | sequence.ids[sequence.scored]
            for sequence, path in zip(sequences, paths, strict=True)
        ]
        unique, self.inverse = np.unique(np.concatenate(wanted), return_inverse=True)
        self.masks: list[bytes] = []
        """The compressed bitmask of each pair of `rows` and `targets`, if any sequence has masks."""
        if any(sequence.masks for sequence in sequences):  # A pair is scored once under each of its masks.
            distinct_masks, entries = numbered(
                [mask for sequence in sequences for mask in sequence.masks or [FREE] * len(sequence.scored)]
            )
            triples, self.inverse = np.unique(self.inverse << 32 | np.array(entries), return_inverse=True)
            unique = unique[triples >> 32]
            self.masks = [distinct_masks[entry] for entry in triples & 0xFFFFFFFF]
        self.rows, self.targets = unique >> 32, unique & 0xFFFFFFFF
        """Each distinct pair of a hidden state's row and a target token. `inverse` maps scored tokens to pairs."""
        self.read = np.unique(self.rows)
        """The indices of this pass's tokens whose final hidden states are scored from, by either pass."""
        self.remembered = np.empty(0, np.int64)
        """The nodes whose recurrent states are needed after the pass."""
        self.routes: NDArray[np.int16] | None = None
        """[nodes, layers, experts per token]: the experts to force on each token, or -1 where its router chooses."""
        self._earlier_nodes: list[Ints] = []
        """The nodes of each pass that this one continues."""
        self._varlen: dict[int | None, VarlenAttention] = {}
        self._segments: Segments | None = None

    def with_earlier(self, hidden: Tensor) -> Tensor:
        """Takes this pass's final hidden states [nodes, width], and returns all those that `rows` may index."""
        raise NotImplementedError

    def _saved_before(self, paths: Sequence[Ints]) -> Ints:
        """Returns, for each node of the tree, by how much earlier images lower its position."""
        saved = position_savings(self._tree.tokens, self.image_inputs)
        before = np.zeros_like(saved)
        for path in paths:
            before[path] = saved[path].cumsum() - saved[path]
        return before

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._tree.blocks(self.nodes, self.nodes))

    @cached_property
    def _blocks_to_earlier(self) -> list[Blocks]:
        return [Blocks(self._tree.blocks(self.nodes, nodes)) for nodes in self._earlier_nodes]

    def _varlen_for(self, device: torch.device, settings: AttentionSettings) -> VarlenAttention | None:
        """Returns the variable-length attention for these settings, or None if attention by blocks is to be used."""
        window = settings.window if settings.window and settings.window <= self.positions.max() else None
        if uses_blocks(device) and not window and not settings.softcap:
            return None
        if window not in self._varlen:
            self._varlen[window] = VarlenAttention(self._tree, self.nodes, self._rows, window, device)
        return self._varlen[window]

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        settings: AttentionSettings,
        earlier: Sequence[KeysValues] = (),
        kept: KeysValues | None = None,
    ) -> Tensor:
        """Attends to the pass's own keys and to those of the earlier passes. All are as `for_kernels` gives them."""
        if varlen := self._varlen_for(q.device, settings):
            return varlen.attend(q, k, v, settings, earlier=earlier, kept=kept)
        sources = list(zip(earlier, self._blocks_to_earlier, strict=True))
        out: Tensor = BlockAttention.apply(q, k, v, settings.sinks, self._blocks, settings.scale, sources, kept)  # type: ignore[no-untyped-call]
        return out

    def _recur(
        self, inputs: Tensor, recurrence: Recurrence, earlier: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        self._segments = self._segments or Segments(self._tree, self.nodes, self.remembered, inputs.device)
        return self._segments.run(inputs, recurrence, earlier)


def uses_blocks(device: torch.device) -> bool:
    """Says whether the device attends by blocks, in layers that have no soft cap and no sliding window in effect."""
    return device.type == "cpu"


def for_kernels(*tensors: Tensor) -> list[Tensor]:
    """Returns the tensors as every kernel needs them: padded with zeros to one head size, which has the stride 1."""
    size = max(tensor.shape[3] for tensor in tensors)
    padded = (tensor if tensor.shape[3] == size else pad(tensor, (0, size - tensor.shape[3])) for tensor in tensors)
    return [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in padded]


def unpadded(out: Tensor, size: int) -> Tensor:
    """Cuts the heads of an attention's output back to the values' own size."""
    return out if out.shape[3] == size else out[..., :size]


class TrainPass(Pass):
    """The pass over the prefix tree of `sequences`, which is the one that gradients flow through.

    If `probes` follow, or with `keep`, it keeps a KV cache, recurrent states and final hidden states for later tokens.
    """

    def __init__(
        self, sequences: Sequence[TokenSequence], probes: Sequence[TokenSequence] = (), keep: bool = False
    ) -> None:
        inputs = [sequence.ids[:-1] for sequence in (*sequences, *probes)]
        tree = Tree(inputs)
        if probes and tree.reached_by(len(sequences)).all():  # The probes add no node, and a pass needs one.
            tree = Tree([*inputs, np.append(max(inputs, key=len), 0)])
        paths, probe_paths = tree.paths[: len(sequences)], tree.paths[len(sequences) : len(inputs)]
        trained = tree.reached_by(len(sequences))
        nodes, others = np.flatnonzero(trained), np.flatnonzero(~trained)
        rows = np.argsort(np.concatenate([nodes, others]))
        super().__init__(tree, nodes, rows, sequences, paths)
        self.probes = ProbePass(self, tree, others, rows, probes, probe_paths) if probes else None
        if self.probes:
            self.alive = max(len(nodes), len(others))  # The memory estimate allows for as many tokens of probes.
            self.read = np.union1d(self.read, self.probes.rows[self.probes.rows < len(nodes)])
            self.remembered = np.intersect1d(tree.parents[others], nodes)
        if keep:
            self.remembered = np.unique([path[-1] if len(path) else ROOT for path in self.paths])
        self._keep = keep or bool(probes)
        self.memory: dict[int, tuple[Tensor, Tensor]] = {}
        """The KV cache: each attention layer's keys and values, [1, heads, nodes, head size], detached."""
        self.states: dict[int, dict[int, Tensor]] = {}
        """Each recurrent layer's state after each remembered node, detached."""
        self.hidden = torch.empty(0)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        if self._keep:
            if layer in self.memory:
                raise UnsupportedAttention(f"The prefix tree cannot cache layer {layer}, which attends more than once.")
            self.memory[layer] = (k.detach(), v.detach())
        size = v.shape[3]
        q, k, v = for_kernels(q, k, v)
        return unpadded(self._attend(q, k, v, settings), size)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        out, states = self._recur(inputs, recurrence, {})
        if self._keep:
            self.states[layer] = {node: states[node].detach() for node in self.remembered.tolist()}
        return out

    def with_earlier(self, hidden: Tensor) -> Tensor:
        if self._keep:  # Keeping stops here, so that a layer that is run again for the backward pass stores nothing.
            self.hidden, self._keep = hidden.detach(), False
        return hidden

    def take_probes(self) -> "ProbePass | None":
        """Returns the probe pass, if there is one, and forgets it, since the two would keep each other alive."""
        probes, self.probes = self.probes, None
        return probes


class ProbePass(Pass):
    """The pass over the nodes that only probes have. It continues from the training pass's KV cache, and uses it up."""

    def __init__(
        self,
        train_pass: TrainPass,
        tree: Tree,
        nodes: Ints,
        rows: Ints,
        sequences: Sequence[TokenSequence],
        paths: Sequence[Ints],
    ) -> None:
        super().__init__(tree, nodes, rows, sequences, paths)
        self._train_pass = train_pass
        self.read = self.read[self.read >= len(train_pass.nodes)] - len(train_pass.nodes)
        self._earlier_nodes = [train_pass.nodes]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        size = v.shape[3]
        q, k, v, keys, values = for_kernels(q, k, v, *self._train_pass.memory.pop(layer))
        return unpadded(self._attend(q, k, v, settings, [KeysValues(keys, values)]), size)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        return self._recur(inputs, recurrence, self._train_pass.states.pop(layer))[0]

    def with_earlier(self, hidden: Tensor) -> Tensor:
        return torch.cat([self._train_pass.hidden, hidden])

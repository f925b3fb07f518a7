"""Runs the language model for the learner: from a pass over a prefix tree to the scores of its tokens."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from counterturn.credit.core.records import Head
from counterturn.envs.core.errors import RunError
from counterturn.learner.model.aux_heads import Heads
from counterturn.learner.model.backbone import decoder_layers, tree_scores
from counterturn.learner.model.blocks.checkpointing import Checkpointing, MemoryUse, fixed_schedule
from counterturn.learner.model.blocks.fusion import Fusion, keep_plain
from counterturn.learner.model.delta_net import delta_nets
from counterturn.learner.model.families import context_length
from counterturn.learner.model.flat import Call, calls_for, flat_scores, in_step
from counterturn.learner.model.fusion_check import TOKENS, switch_on
from counterturn.learner.model.last_layer import skip_unread_tokens
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.lora import Lora, disable_adapter
from counterturn.learner.model.routing import Routing
from counterturn.learner.model.sharding import gathered_weights, model_to_train, place
from counterturn.learner.options.learner import PolicyOptions
from counterturn.learner.tree.context_parallel import ContextGroup, PassSlice
from counterturn.learner.tree.passes import Pass


class Policy(nn.Module):
    """The model under training, with any adapter and auxiliary heads, sharded by FSDP2 if the options say so.

    The decoder and the LM head share one `forward`, because FSDP must shard tied embeddings as one parameter. Trained
    weights stay in float32, where a small update is not rounded away, and are cast to `dtype` to compute.
    """

    def __init__(
        self,
        model: Any,
        device: str,
        dtype: torch.dtype,
        options: PolicyOptions | None = None,
        heads: Mapping[str, Head] | None = None,
    ) -> None:
        super().__init__()
        options = options or PolicyOptions()
        self.model = model
        self.device = torch.device(device)
        self.dtype = dtype
        self.lora = Lora.of(options)
        self.flat: bool = not model.forward_path.tree
        """Whether each of a pass's sequences is computed by itself, with no prefix shared."""
        self.recurrent = not self.flat and bool(delta_nets(model))
        self._ranks = options.ranks
        self._casts_weights = dtype != torch.float32 and not (options.sharded or options.lora)
        """Whether each pass keeps its own copy in `dtype` of the weights of every layer that is not checkpointed."""
        self.context_group = ContextGroup(options.context_parallel) if options.context_parallel > 1 else None
        self.heads = Heads(heads or {}, model.get_output_embeddings().weight.shape[1])
        self.fusion = Fusion()
        layers = decoder_layers(model)
        self._wrap(layers, options.compiles(self.device.type, not self.flat))
        self.checkpointing = Checkpointing(layers, fixed_schedule(bool(options.activation_checkpointing)))
        self.packing_limit = sys.maxsize
        """Several groups share a micro-batch only up to this many tokens, whatever the budget."""
        place(self, options)

    def _wrap(self, layers: list[Any], compiles: bool) -> None:
        """Wraps the layers from the inside out, so that nothing that reads a layout is within a compiled graph."""
        last = layers[-1]
        narrows = self.model.forward_path.skips_unread and isinstance(getattr(last, "mlp", None), nn.Module)
        for layer in layers if compiles else ():
            self.fusion.add_layer(layer)
        if narrows and compiles:
            self.fusion.add(last.mlp)
        self.routing = Routing(layers)
        if narrows:
            skip_unread_tokens(last)
        if narrows and compiles:
            keep_plain(last.mlp)

    @classmethod
    def load(
        cls,
        path: str,
        device: str,
        dtype: torch.dtype,
        options: PolicyOptions,
        seed: int = 0,
        heads: Mapping[str, Head] | None = None,
    ) -> Self:
        """Loads a model for training. Weights that an adapter freezes stay in `dtype`, with no float32 copy.

        Layers that are to be fused are compiled and checked here. If that fails on any rank, all run plain, or raise
        `RunError` if the options insist.
        """
        policy = cls(model_to_train(path, dtype, options, seed), device, dtype, options, heads)
        if options.compiles(policy.device.type, not policy.flat):
            policy._fuse()
        if options.compile and not policy.fusion.on:
            raise RunError(f"The fused path cannot be used: {policy.fusion.obstacle}. Set learner.compile=false.")
        return policy

    def _fuse(self) -> None:
        config = self.model.config.get_text_config(decoder=True)
        tokens = min(TOKENS[self.device.type], (context_length(config) or sys.maxsize) - 1)
        group, self.context_group = self.context_group, None  # Its layers would have collectives in them.
        switch_on(self.fusion, lambda layout: self(layout).logprobs, tokens, self.device, self.dtype)
        self.context_group = group
        self.release()
        torch.cuda.empty_cache()  # A colocated vLLM starts next, and refuses to unless its whole share is free.

    def use_memory(self, use: MemoryUse) -> None:
        """Makes later passes follow settings that were fitted to the device's memory."""
        self.checkpointing.schedule, self.packing_limit = use.schedule, use.packing_limit

    def forward(self, layout: Pass, temperature: float = 1.0, others: Tensor | None = None) -> Scores:
        """Returns the scores [scored tokens] of the pass's sequences, in order.

        `others` [scored tokens, M] names more tokens to score at the same positions.
        """
        heads = self.heads if self.heads.declared else None
        if self.context_group:
            return self._in_parallel(self.context_group, layout, temperature, others, heads)
        if not self.flat:
            self.checkpointing.begin(layout.alive, every_layer=layout.too_deep and self._casts_weights)
            return tree_scores(self.model, layout, self.dtype, temperature, others, heads, self.fusion.on)
        calls = calls_for(self.model, layout.sequences)
        self.checkpointing.begin(sum(len(call.ids) - 1 for call in calls))
        calls = in_step(calls, self.device) if self._ranks > 1 else calls
        return flat_scores(self.model, calls, self.dtype, temperature, others, heads, partial(self._replaying, layout))

    def _in_parallel(
        self, group: ContextGroup, layout: Pass, temperature: float, others: Tensor | None, heads: Heads | None
    ) -> Scores:
        """Computes the leader's pass on all the group's ranks. The others get one meaningless score, for `FILLER`."""
        whole, others = group.leaders_pass(layout, others)
        self.checkpointing.begin(whole.alive)
        part = PassSlice(whole, group, each_token=others is not None)
        if others is not None:
            others = torch.from_numpy(group.part(others.cpu().numpy())).to(self.device)
        scores = tree_scores(self.model, part, self.dtype, temperature, others, heads, self.fusion.on)

        # As one tensor, so that every rank's backward pass makes the same collectives, whichever scores its loss uses.
        columns = [values[:, None] if values.dim() == 1 else values for values in scores]
        order = torch.from_numpy(np.zeros(1, np.int64) if group.rank else part.order).to(self.device)
        gathered = group.gather(torch.cat(columns, 1)).index_select(0, order)
        logprobs, entropy, untempered, *wide = gathered.split_with_sizes([column.shape[1] for column in columns], 1)
        scores = Scores(logprobs[:, 0], entropy[:, 0], untempered[:, 0].detach(), *wide)
        return Scores(*(values.clone() for values in scores))  # FSDP warns of outputs that are views.

    def _replaying(self, layout: Pass, call: Call) -> AbstractContextManager[None]:
        """Makes one call of the flat path follow the pass's routes, if it has any. An idle call is not counted."""
        if call.sequence is None:
            return self.routing.counting(False)
        if layout.routes is None:
            return self.routing.replaying(None)
        nodes = layout.paths[call.sequence][: len(call.ids) - 1]
        return self.routing.replaying(layout.routes[np.searchsorted(layout.nodes, nodes)])

    def without_adapter(self, layout: Pass, temperature: float = 1.0) -> Scores:
        """Returns the scores of the base model, which is the reference model under LoRA."""
        with disable_adapter(self.model):
            scores: Scores = self(layout, temperature)
        return scores

    def full_weights(self, frozen: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields each trained weight, unsharded, under its name in the model. With `frozen`, it yields all weights.

        Tied weights come once. Gathering is a collective, so every rank must iterate to the end.
        """
        self.release()
        yield from gathered_weights(self.model, frozen)

    def release(self) -> None:
        """Shards the embeddings again, which FSDP leaves gathered after a forward pass with no backward pass."""
        if hasattr(self, "reshard"):
            self.reshard()  # type: ignore[operator]

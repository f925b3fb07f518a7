"""Estimates the memory that a plan takes, from the model's configuration alone.

A rank's peak is what it keeps throughout, and the most of what it holds at each of four moments of a micro-batch. The
tests hold that to the traced peak of the real step, for every GPU recipe at its real size.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch

from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.planning.model_sizes import LayerSizes, ModelSizes
from counterturn.credit.core.protocol import Method
from counterturn.learner.model.flat import ROWS_PER_SOFTMAX
from counterturn.learner.model.lm_head import TILES
from counterturn.learner.model.loading import forward_path
from counterturn.learner.options.learner import LearnerOptions
from counterturn.learner.tree.attention_varlen import COPIES_PER_NODE

GIB = 2**30
FLOAT = 4
"""The bytes of a float32, which is the type of a trained weight, its gradient and each of Adam's two moments."""
MARGIN = 1.1
"""The factor on a micro-batch's memory for the small tensors that no term counts."""
RECURRENT_COPIES = 20
"""About how many float32 tensors as wide as its output a chunked recurrence keeps for the backward pass."""


@dataclass(frozen=True, kw_only=True)
class RankWork:
    """Everything but the model that decides the memory of a learner rank."""

    options: LearnerOptions
    device: str
    dtype: torch.dtype
    longest: int
    """The tokens of the longest episode, which runs alone if it exceeds the token budget."""
    probes: bool = False
    reference: bool = False
    may_shard: bool = True
    """Whether FSDP is to be had, as it is not in `sft`."""
    attention: str = "tree"
    """`tree`, or on the flat path the model's own implementation, such as `sdpa` or `eager`."""

    @property
    def tokens(self) -> int:
        """The tokens of the largest pass."""
        return max(self.options.token_budget, self.longest)

    @classmethod
    def of(cls, recipe: Recipe, device: str, max_context: int) -> Self:
        """Returns the most work that an RL run of the recipe can give a rank."""
        methods = recipe.credit_pipeline.methods.values()
        path = forward_path(recipe.model.path)
        return cls(
            options=recipe.learner,
            device=device,
            dtype=recipe.model.compute_dtype(device),
            longest=max_context,
            probes=any(type(method).probes is not Method.probes for method in methods),
            reference=bool(recipe.loss.kl),
            attention="tree" if path.tree else path.attention,
        )


@dataclass(frozen=True, kw_only=True)
class RankMemory:
    """The bytes that one learner rank needs."""

    state: float
    """On its device: its shard of the weights, the gradients and the optimiser's state, and any reference model's."""
    gradients: float
    """The part of `state` that is free between steps."""
    working: float
    """On its device: the most that a micro-batch adds, in activations, gathered weights and their gradients."""
    trained: int
    """The number of trained weights, over all ranks."""
    offloaded: float
    """The state that is in the host's memory."""

    @property
    def peak(self) -> float:
        """The most that it holds on its device."""
        return self.state + self.working


def rank_memory(model: ModelSizes, work: RankWork) -> RankMemory:
    """Returns the memory that a rank needs to train this model."""
    options, size = work.options, work.dtype.itemsize
    trained = sum(_trained(layer, options) for layer in model.layers) + (0 if options.lora else model.embeddings)
    loaded = size if options.lora else FLOAT
    frozen = loaded * model.weights if options.lora or work.reference else 0
    shard = (4 * FLOAT * trained + frozen) / options.ranks
    encoders = loaded * model.encoder * (2 if work.reference and not options.lora else 1)
    offloads = options.cpu_offload and work.device == "cuda"
    return RankMemory(
        state=encoders + (0 if offloads else shard),
        gradients=0 if offloads else FLOAT * trained / options.ranks,
        working=MARGIN * _MicroBatch(model, work).peak(),
        trained=trained,
        offloaded=shard if offloads else 0,
    )


def _trained(layer: LayerSizes, options: LearnerOptions) -> int:
    return options.lora_rank * layer.adapter if options.lora else layer.weights


class _MicroBatch:
    """The bytes that the fullest micro-batch adds to a rank's state. Every one of its tokens counts as scored."""

    def __init__(self, model: ModelSizes, work: RankWork) -> None:
        self.model = model
        self.work = work
        self.options = work.options
        self.size = work.dtype.itemsize
        self.sharing = work.options.context_parallel
        self.tokens = work.tokens / self.sharing
        """The tokens that this rank holds. In attention it holds all of them, for as small a share of the heads."""
        self.flat = work.attention != "tree"
        self.at_once = work.longest if self.flat else self.tokens
        """The tokens that a layer runs on in one call. The flat path calls it for each sequence."""
        self.autocasts = self.size < FLOAT and not (self.options.sharded or self.options.lora)
        """Whether float32 weights are cast as they are used, which leaves the hidden states in float32."""
        self.hidden = FLOAT if self.autocasts else self.size
        """The bytes of one value of a hidden state."""
        self.largest_layer = max(layer.weights for layer in model.layers)
        self.head = model.vocabulary * model.width
        self.head_gradient = 0 if self.options.lora else self.hidden * self.head

    def peak(self) -> float:
        """Returns the most of the four moments."""
        moments = (self._probe_pass(), self._head_backward(), self._layer_backward(), self._embedding_backward())
        return self._gathered_embeddings() + max(moments)

    # The four moments.

    def _probe_pass(self) -> float:
        """The probes, of as many tokens as the training pass, run while its activations and its KV cache are kept."""
        if not self.work.probes:
            return 0
        cached = not self.flat and self.options.activation_checkpointing  # Otherwise it is among the activations.
        cache = cached * self.size * sum(2 * self._keys(layer) for layer in self.model.layers)
        layer = max(self._transient(layer) + self.size * layer.widest for layer in self.model.layers)
        states = 4 * self.hidden * self.model.width
        running = max(self.at_once * layer + self._gathered_layers(2), self._logits(), 3 * self._gathered_states())
        earlier = self._kept() + self._gathered_states() + self._cast_weights()
        return earlier + self.tokens * (cache + states) + running

    def _head_backward(self) -> float:
        """The LM head works through its logits, and sums its gradients in float32."""
        gradients = (FLOAT + self.size) * (self.tokens * self.model.width + (0 if self.options.lora else self.head))
        running = max(self._logits(), 3 * self._gathered_states())
        return self._kept() + self._cast_weights() + running + gradients + self._gathered_layers(1)

    def _layer_backward(self) -> float:
        """A late layer runs backward, after it has been computed again if it was checkpointed."""
        again = self.options.activation_checkpointing
        layer = max(
            self.at_once * (again * self._saved(layer) + self._transient(layer))
            + (self.size + FLOAT * self.options.sharded) * _trained(layer, self.options)
            for layer in self.model.layers
        )
        return self._kept() + layer + self.head_gradient + self._gathered_layers(2)

    def _embedding_backward(self) -> float:
        """No activation is left, and the embeddings' gradient is made and then reduced in float32."""
        whole = self.options.sharded * self.size * self.model.embeddings
        if self.options.lora:
            return whole  # There is no gradient, but FSDP has gathered them into a buffer and copied from there.
        reduced = self.options.sharded * FLOAT * (self.model.embeddings + self.largest_layer)
        # FSDP frees the gathered embeddings before it reduces.
        return self.hidden * max(self.model.embeddings, 2 * self.head) + reduced - whole

    # What they are made of.

    def _kept(self) -> float:
        """Returns the activations that the whole forward pass keeps for the backward pass."""
        model = self.model
        inputs = len(model.layers) * self.hidden * model.width
        layers = inputs if self.options.activation_checkpointing else sum(map(self._saved, model.layers))
        last = (FLOAT + 2 * self.hidden) * model.width + self.flat * self.size * model.vocabulary
        casts = 0 if self.options.activation_checkpointing else self.autocasts * self.size * model.weights
        return self.tokens * (layers + last) + casts

    def _logits(self) -> float:
        """Returns the bytes that the LM head works in: a tile, or on the flat path one sequence's logits."""
        vocabulary = self.model.vocabulary
        if self.flat:
            return vocabulary * (self.size * self.work.longest + 6 * FLOAT * ROWS_PER_SOFTMAX)
        rows, columns = TILES[self.work.device]
        return (3 * FLOAT + self.size) * min(rows, self.tokens) * min(columns, vocabulary)

    def _saved(self, layer: LayerSizes) -> float:
        """Returns the bytes that a layer keeps of each token."""
        # A norm keeps its input in float32, and its output before the scale if that is trained.
        norms = layer.norms * (FLOAT + (0 if self.options.lora else self.hidden))
        # Attention and the MLP keep their inputs, autocast a copy for each matrix, and experts one for each expert.
        inputs = self.model.width * ((5 if self.autocasts else 2) + layer.routed)
        # Every inner width is kept, and the widest once more for the activation function.
        products = self.size * (inputs + layer.inner + layer.widest)
        # Under context parallelism, every rank runs the whole of a recurrence.
        recurrence = FLOAT * RECURRENT_COPIES * layer.recurrent * self.sharing
        return norms + products + recurrence + (FLOAT + self.size) * self._scores(layer)

    def _transient(self, layer: LayerSizes) -> float:
        """Returns the bytes for each token that a layer needs only while it runs."""
        # An adapter's output stands beside its layer's. Experts' rows are copied to sort them, and to put them back.
        mlp = self.size * ((3 if self.options.lora else 2) * layer.widest + 2 * layer.routed * self.model.width)
        # FlashAttention's backward pass gives each query head a gradient of every copied key and value.
        attention = FLOAT * layer.queries + 2 * self.size * COPIES_PER_NODE * (layer.queries + 2 * self._keys(layer))
        freed = 4 * self.size * layer.widest  # The MLP has run backward by then.
        return max(mlp, attention - freed, 2 * FLOAT * self._scores(layer))

    def _keys(self, layer: LayerSizes) -> int:
        """Returns the width of a layer's keys, with the copies for context-parallel ranks that share a key head."""
        key_heads = self.model.heads * layer.keys // max(1, layer.queries)
        return layer.keys * self.sharing // math.gcd(self.sharing, key_heads)

    def _scores(self, layer: LayerSizes) -> float:
        """Returns the number of each token's attention weights, which only `eager` attention ever holds."""
        eager = self.work.attention == "eager" and layer.queries
        return self.model.heads * self.work.longest if eager else 0

    def _cast_weights(self) -> float:
        """Returns the bytes of the weights that autocast caches until a pass ends, unless they are kept anyway."""
        return self.autocasts * self.options.activation_checkpointing * self.size * self.model.weights

    def _gathered_embeddings(self) -> float:
        """Returns the bytes of the embeddings and the LM head, which FSDP keeps whole through a step."""
        models = 2 if self.work.reference and not self.options.lora else 1
        return self.options.sharded * models * self.size * self.model.embeddings

    def _gathered_states(self) -> float:
        """Returns the bytes of the final hidden states of a whole pass, which context-parallel ranks exchange."""
        return (self.sharing > 1) * self.hidden * self.work.tokens * self.model.width

    def _gathered_layers(self, count: int) -> float:
        """Returns the bytes of whole layers. FSDP fetches the next while one runs."""
        return self.options.sharded * count * self.size * self.largest_layer


def replica_memory(model: ModelSizes, dtype: torch.dtype, tensor_parallel: int, context: int) -> tuple[float, float]:
    """Returns the bytes on each of a replica's GPUs: of the weights, and of the KV cache of one whole context."""
    cache = context * sum(layer.cached for layer in model.layers) / min(tensor_parallel, model.kv_heads)
    return dtype.itemsize * (model.weights + model.encoder) / tensor_parallel, dtype.itemsize * cache

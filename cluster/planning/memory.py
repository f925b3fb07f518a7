"""Estimates the memory that a plan takes, from the model's configuration alone.

A rank's peak is what it keeps throughout, and the most of what it holds at each of four moments of a micro-batch. The
tests hold that to the traced peak of the real step, for every GPU recipe at its real size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from counterturn.cluster.planning.model_sizes import LayerSizes, ModelSizes
from counterturn.cluster.planning.rank_work import RankWork
from counterturn.learner.model.blocks.checkpointing import Recomputed
from counterturn.learner.model.flat import ROWS_PER_SOFTMAX
from counterturn.learner.model.lm_head import TILES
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
    working = _MicroBatch(model, work).peak()
    if teacher := work.teacher:
        shard += size * teacher.weights / options.ranks
        encoders += size * teacher.encoder
        scoring = _MicroBatch(teacher, work)
        working = scoring.gathered_embeddings() + max(working, scoring.without_gradient())
    offloads = options.cpu_offload and work.device == "cuda"
    return RankMemory(
        state=encoders + (0 if offloads else shard),
        gradients=0 if offloads else FLOAT * trained / options.ranks,
        working=MARGIN * working,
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
        self.longest = min(work.longest, work.tokens)
        self.of_pass = self.tokens if self.flat else min(work.budget, work.tokens) / self.sharing
        """Those of them that are in one pass."""
        self.at_once = self.longest if self.flat else self.of_pass
        """The tokens that a layer runs on in one call. The flat path calls it for each sequence."""
        everything = len(model.layers) * (self.options.activation_checkpointing is not False)
        recomputed = work.recomputed or Recomputed(everything, everything)
        self.checkpointed, self.whole = model.layers[: recomputed.layers], model.layers[recomputed.layers :]
        """The layers that are computed again, and those that keep all their activations."""
        self.attended = self.checkpointed[recomputed.attentions :]
        """The checkpointed layers that keep their attention's output."""
        self.autocasts = self.size < FLOAT and not (self.options.sharded or self.options.lora)
        """Whether float32 weights are cast as they are used, which leaves the hidden states in float32."""
        self.hidden = FLOAT if self.autocasts else self.size
        """The bytes of one value of a hidden state."""
        self.largest_layer = max(layer.weights for layer in model.layers)
        self.head = model.vocabulary * model.width
        self.head_gradient = 0 if self.options.lora else self.hidden * self.head

    def peak(self) -> float:
        """Returns the most of the four moments."""
        backward = self._open_path() + max(self._head_backward(), self._layer_backward())
        return self.gathered_embeddings() + max(self._probe_pass(), backward, self._embedding_backward())

    def without_gradient(self) -> float:
        """Returns the most that scoring adds: the KV cache of a walk's open path, and a running pass."""
        cache = self.size * sum(2 * self._keys(layer) for layer in self.model.layers) * self.longest / self.sharing
        return cache + self._scoring()

    # The four moments.

    def _probe_pass(self) -> float:
        """The probes, of as many tokens as the training pass, run while its activations and its KV cache are kept."""
        if not self.work.probes:
            return 0
        cache = 0 if self.flat else self.size * sum(2 * self._keys(layer) for layer in self.checkpointed)
        earlier = self._kept(self.of_pass) + self._gathered_states() + self._cast_weights(self.checkpointed)
        return earlier + self.of_pass * cache + self._scoring()

    def _head_backward(self) -> float:
        """The LM head works through its logits, and on the tree sums its gradients in float32."""
        each = self.size + (0 if self.flat else FLOAT)
        gradients = each * (self.of_pass * self.model.width + (0 if self.options.lora else self.head))
        running = max(self._logits(), 3 * self._gathered_states())
        kept = self._kept(self.tokens) + self._cast_weights(self.checkpointed)
        return kept + running + gradients + self._gathered_layers(1)

    def _layer_backward(self) -> float:
        """A late layer runs backward, after it has been computed again if it was checkpointed."""
        again = not self.whole  # Otherwise a layer's activations have been freed before any is computed again.
        layer = max(
            self.at_once * (again * self._saved(layer) + self._transient(layer))
            - self.at_once * self.size * self._scores(layer)  # The attention weights' narrow copy is freed first.
            + (self.size + FLOAT * self.options.sharded) * _trained(layer, self.options)
            for layer in self.model.layers
        )
        return self._kept(self.tokens) + layer + self.head_gradient + self._gathered_layers(2)

    def _embedding_backward(self) -> float:
        """No activation is left, and the embeddings' gradient is made and then reduced in float32."""
        whole = self.options.sharded * self.size * self.model.embeddings
        if self.options.lora:
            return whole  # There is no gradient, but FSDP has gathered them into a buffer and copied from there.
        reduced = self.options.sharded * FLOAT * (self.model.embeddings + self.largest_layer)
        # FSDP frees the gathered embeddings before it reduces.
        return self.hidden * max(self.model.embeddings, 2 * self.head) + reduced - whole

    # What they are made of.

    def _scoring(self) -> float:
        """Returns what a pass without gradient needs while it runs."""
        layer = max(self._transient(layer) + self.size * layer.widest for layer in self.model.layers)
        running = max(self.at_once * layer + self._gathered_layers(2), self._logits(), 3 * self._gathered_states())
        return self.of_pass * 4 * self.hidden * self.model.width + running

    def _kept(self, tokens: float) -> float:
        """Returns the activations that the forward passes of so many tokens keep for the backward pass."""
        model = self.model
        inputs = len(self.checkpointed) * self.hidden * model.width
        attended = sum(self.size * layer.queries + FLOAT * model.heads for layer in self.attended if not self.flat)
        layers = inputs + attended + sum(map(self._saved, self.whole))
        last = (FLOAT + 2 * self.hidden) * model.width + self.flat * self.size * model.vocabulary
        return tokens * (layers + last) + self._cast_weights(self.whole)

    def _open_path(self) -> float:
        """Returns what a walk holds besides activations: the path's keys and values, and their float32 gradients.

        Each open pass also has its own casts of the weights. Those that are `Visit.too_deep` are checkpointed and have
        none, which leaves at most two more than the path fills.
        """
        if self.flat:
            return 0
        keys = FLOAT * sum(map(self._keys, self.model.layers)) + self.size * sum(map(self._keys, self.checkpointed))
        casts = (self.longest // self.work.budget + 1) * self._cast_weights(self.whole)
        return 2 * keys * self.longest / self.sharing + casts

    def _logits(self) -> float:
        """Returns the bytes that the LM head works in: a tile, or on the flat path one sequence's logits."""
        vocabulary = self.model.vocabulary
        if self.flat:
            return vocabulary * (self.size * self.longest + 6 * FLOAT * ROWS_PER_SOFTMAX)
        rows, columns = TILES[self.work.device]
        return (3 * FLOAT + self.size) * min(rows, self.of_pass) * min(columns, vocabulary)

    def _saved(self, layer: LayerSizes) -> float:
        """Returns the bytes that a layer keeps of each token."""
        # A norm keeps its input in float32, and its output before the scale if that is trained.
        norms = layer.norms * (FLOAT + (0 if self.options.lora else self.hidden))
        activated = layer.widest
        if self.work.fused and not (layer.routed or layer.recurrent):  # The compiler computes those again.
            norms, activated = layer.norms * self.hidden, 0
        # Attention and the MLP keep their inputs, autocast a copy for each matrix, and experts one for each expert.
        inputs = self.model.width * ((5 if self.autocasts else 2) + layer.routed)
        # Every inner width is kept, and the widest once more for the activation function.
        products = self.size * (inputs + layer.inner + activated)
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
        return self.model.heads * self.longest if eager else 0

    def _cast_weights(self, layers: Sequence[LayerSizes]) -> float:
        """Returns the bytes of autocast's copies of these layers' weights, which last at least until a pass ends."""
        return self.autocasts * self.size * sum(layer.weights for layer in layers)

    def gathered_embeddings(self) -> float:
        """Returns the bytes of the embeddings and the LM head, which FSDP keeps whole through a step."""
        models = 2 if self.work.reference and not self.options.lora else 1
        return self.options.sharded * models * self.size * self.model.embeddings

    def _gathered_states(self) -> float:
        """Returns the bytes of the final hidden states of a whole pass, which context-parallel ranks exchange."""
        return (self.sharing > 1) * self.hidden * self.sharing * self.of_pass * self.model.width

    def _gathered_layers(self, count: int) -> float:
        """Returns the bytes of whole layers. FSDP fetches the next while one runs."""
        return self.options.sharded * count * self.size * self.largest_layer


def replica_memory(model: ModelSizes, dtype: torch.dtype, tensor_parallel: int, context: int) -> tuple[float, float]:
    """Returns the bytes on each of a replica's GPUs: of the weights, and of the KV cache of one whole context."""
    cache = context * sum(layer.cached for layer in model.layers) / min(tensor_parallel, model.kv_heads)
    return dtype.itemsize * (model.weights + model.encoder) / tensor_parallel, dtype.itemsize * cache

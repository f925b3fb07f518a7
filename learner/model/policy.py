"""Runs the language model for the learner: from a pass over a prefix tree to the scores of its tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from counterturn.credit.core.protocol import Head
from counterturn.envs.core.errors import require
from counterturn.learner.model.aux_heads import Heads
from counterturn.learner.model.backbone import language_model, last_hidden, vision_modules
from counterturn.learner.model.last_layer import skip_unread_tokens
from counterturn.learner.model.lm_head import Scores, score_tokens
from counterturn.learner.model.loading import load_model
from counterturn.learner.model.lora import Lora, disable_adapter
from counterturn.learner.tree.passes import Pass


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    """The settings for how the learner holds and runs the model."""

    ranks: int = 1
    """This many processes train. Above 1, the model is sharded with FSDP2."""
    lora_rank: int = 0
    """Above 0, only a LoRA adapter of this rank is trained. It is at most 512."""
    lora_alpha: int = 32
    """The adapter is scaled by alpha / rank."""
    activation_checkpointing: bool = False
    """If true, each layer is computed again in the backward pass, to save memory."""
    cpu_offload: bool = False
    """If true, the weights, the gradients and the optimiser's state are kept in the host's memory."""
    compile: bool = False
    """If true, the layers run through `torch.compile`, except for their attention."""

    def __post_init__(self) -> None:
        require(self.ranks >= 1, "learner.ranks must be at least 1.")
        require(0 <= self.lora_rank <= 512, "learner.lora_rank must be between 0 and 512.")
        require(self.lora_alpha >= 1, "learner.lora_alpha must be at least 1.")

    @property
    def lora(self) -> Lora | None:
        """The adapter to train, or None if all weights are trained."""
        return Lora(self.lora_rank, self.lora_alpha) if self.lora_rank else None

    @property
    def sharded(self) -> bool:
        """Whether FSDP holds the weights, which needs a process group even of one."""
        return self.ranks > 1 or self.cpu_offload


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
        self.lora = options.lora
        self.recurrent = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
        self.heads = Heads(heads or {}, model.lm_head.in_features)
        *earlier, last = layers = language_model(model).layers
        skip_unread_tokens(last)
        for layer in earlier if options.compile else ():
            layer.forward = torch.compile(layer.forward, dynamic=True)
        for layer in layers if options.activation_checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        if options.sharded:
            self._shard(options)
        else:
            self.to(self.device)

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
        """Loads a model for training. Weights that an adapter freezes stay in `dtype`, with no float32 copy."""
        model = load_model(path, dtype if options.lora else torch.float32)
        if options.lora:
            options.lora.attach(model, seed)
            for parameter in model.parameters():
                parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
        return cls(model, device, dtype, options, heads)

    def _shard(self, options: PolicyOptions) -> None:
        mesh = init_device_mesh(self.device.type, (options.ranks,))
        precision = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if options.cpu_offload else OffloadPolicy()
        # Each rank has the whole image encoder, so that it can run for one rank's images and not for another's.
        whole = {weight for encoder in vision_modules(self.model) for weight in encoder.to(self.device).parameters()}
        for module in (*language_model(self.model).layers, self):  # FSDP moves each to the device, with its buffers.
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=whole)

    def forward(self, layout: Pass, temperature: float = 1.0, others: Tensor | None = None) -> Scores:
        """Returns the scores [scored tokens] of the pass's sequences, in order.

        `others` [scored tokens, M] names more tokens to score at the same positions.
        """
        rows, targets, inverse = (
            torch.from_numpy(array).to(self.device) for array in (layout.rows, layout.targets, layout.inverse)
        )
        if others is not None:  # Two sequences may ask about different tokens at the same node.
            rows, targets, inverse = rows[inverse], targets[inverse], torch.arange(len(inverse), device=self.device)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = last_hidden(self.model, layout.tokens[None], layout.rotary[None], layout.image_inputs, layout)
        hidden = layout.with_earlier(states[0]).index_select(0, rows)
        weight = self.model.lm_head.weight.to(self.dtype)
        scores = score_tokens(hidden.to(self.dtype), weight, targets, temperature, others)
        scores = scores._replace(heads=self.heads(hidden)) if self.heads.declared else scores
        return Scores(*(values.index_select(0, inverse) for values in scores))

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
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or frozen:
                weight = parameter.detach()
                yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight

    def release(self) -> None:
        """Shards the embeddings again, which FSDP leaves gathered after a forward pass with no backward pass."""
        if hasattr(self, "reshard"):
            self.reshard()  # type: ignore[operator]

"""A language model as the learner runs it: from a pass over a tree to scores."""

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
    ranks: int = 1
    """Processes that train. Above 1, the model is sharded with FSDP2."""
    lora_rank: int = 0
    """Above 0, only an adapter of this rank is trained. At most 512."""
    lora_alpha: int = 32
    """The adapter is scaled by alpha / rank."""
    activation_checkpointing: bool = False
    """Computes each layer again in the backward pass, to save memory."""
    cpu_offload: bool = False
    """Keeps weights, gradients and the optimiser in the host's memory."""
    compile: bool = False
    """Runs the layers, less their attention, through `torch.compile`."""

    def __post_init__(self) -> None:
        require(self.ranks >= 1, "learner.ranks must be at least 1.")
        require(0 <= self.lora_rank <= 512, "learner.lora_rank must be between 0 and 512.")
        require(self.lora_alpha >= 1, "learner.lora_alpha must be at least 1.")

    @property
    def lora(self) -> Lora | None:
        return Lora(self.lora_rank, self.lora_alpha) if self.lora_rank else None

    @property
    def sharded(self) -> bool:
        """Whether FSDP holds the weights, which needs a process group even of one."""
        return self.ranks > 1 or self.cpu_offload


class Policy(nn.Module):
    """Body and head in one `forward`, because FSDP must shard tied embeddings as one parameter.

    Trained weights stay in float32, where a small update is not rounded away, and are cast to `dtype` to compute.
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
        self.model, self.device, self.dtype, self.lora = model, torch.device(device), dtype, options.lora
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
        """For training. Weights that an adapter freezes need no float32 copy."""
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
        whole = {own for tower in vision_modules(self.model) for own in tower.to(self.device).parameters()}
        for module in (*language_model(self.model).layers, self):  # FSDP moves each to the device, with its buffers.
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=whole)

    def forward(self, layout: Pass, temperature: float = 1.0, others: Tensor | None = None) -> Scores:
        """The scored tokens of the pass's texts in order, and `others` [scored tokens, M] beside them."""
        rows, targets, inverse = (
            torch.from_numpy(array).to(self.device) for array in (layout.rows, layout.targets, layout.inverse)
        )
        if others is not None:  # Two texts may ask about different ones at the same place.
            rows, targets, inverse = rows[inverse], targets[inverse], torch.arange(len(inverse), device=self.device)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = last_hidden(self.model, layout.tokens[None], layout.rotary[None], layout.pictures, layout)
        hidden, weight = layout.with_earlier(states[0]).index_select(0, rows), self.model.lm_head.weight.to(self.dtype)
        scores = score_tokens(hidden.to(self.dtype), weight, targets, temperature, others)
        scores = scores._replace(heads=self.heads(hidden)) if self.heads.declared else scores
        return Scores(*(values.index_select(0, inverse) for values in scores))

    def without_adapter(self, layout: Pass, temperature: float = 1.0) -> Scores:
        with disable_adapter(self.model):
            scores: Scores = self(layout, temperature)
        return scores

    def whole_weights(self, frozen: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Each trained parameter, gathered, under its name in the model. Tied ones come once. All ranks iterate."""
        self.release()
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or frozen:
                weight = parameter.detach()
                yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight

    def release(self) -> None:
        """FSDP leaves the embeddings gathered after a forward pass that no backward pass follows."""
        if hasattr(self, "reshard"):
            self.reshard()  # type: ignore[operator]

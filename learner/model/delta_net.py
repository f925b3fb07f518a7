"""Runs Qwen's gated DeltaNet layer as a `Recurrence`, since its own forward pass would leak state across a tree."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from counterturn.learner.model.backbone import decoder_layers
from counterturn.learner.model.families import family_of
from counterturn.learner.tree.layout import Layout


class DeltaNet:
    """The `Recurrence` of one gated DeltaNet module, whose weights it uses.

    Its state is the last inputs of the short convolution, followed by the delta rule's matrix for each head.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self._tail = (module.conv_kernel_size - 1, module.conv_dim)
        self._matrix = (module.num_v_heads, module.head_k_dim, module.head_v_dim)
        self._sizes = [torch.Size(shape).numel() for shape in (self._tail, self._matrix)]
        self.state_size = sum(self._sizes)

    def forward(self, hidden_states: Tensor, layout: Layout, **_: Any) -> Tensor:
        """Takes the place of the module's forward pass. The input and the output are [batch, tokens, width]."""
        module = self._module
        inputs, gate = self._project(hidden_states)
        mixed = self._recur(inputs, layout)
        normed = module.norm(mixed.reshape(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
        out: Tensor = module.out_proj(normed.view_as(gate))
        return out

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _recur(self, inputs: Tensor, layout: Layout) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return layout.recur(self._module.layer_idx, inputs, self)

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the queries, keys, values, write strengths and decays side by side, and the output's gate."""
        module = self._module
        if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next has them in two projections, ordered by head.
            parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(hidden), module.in_proj_ba(hidden))
            q, k, v, gate, write, decay = (part.flatten(2) for part in parts)
            return torch.cat([q, k, v, write, decay], 2), gate
        inputs = [project(hidden) for project in (module.in_proj_qkv, module.in_proj_b, module.in_proj_a)]
        return torch.cat(inputs, 2), module.in_proj_z(hidden)

    def advance(self, inputs: Tensor, lengths: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        from transformers.models.qwen3_5 import modeling_qwen3_5 as rules

        module = self._module
        rows, tokens, _ = inputs.shape
        tail, matrix = states.split_with_sizes(self._sizes, 1)
        qkv, write, decay = inputs.split_with_sizes([module.conv_dim, module.num_v_heads, module.num_v_heads], 2)

        qkv = torch.cat([tail.unflatten(1, self._tail).to(qkv.dtype), qkv], 1)
        last = lengths[:, None] + torch.arange(self._tail[0], device=lengths.device)
        tail = qkv[torch.arange(rows, device=lengths.device)[:, None], last]
        convolved = functional.conv1d(qkv.mT, module.conv1d.weight.to(qkv.dtype), groups=module.conv_dim).mT
        q, k, v = ACT2FN[module.activation](convolved).split([module.key_dim, module.key_dim, module.value_dim], 2)
        q, k = (
            tensor.unflatten(2, (module.num_k_heads, -1)).repeat_interleave(module.num_v_heads // module.num_k_heads, 2)
            for tensor in (q, k)
        )

        # Padding neither writes to the matrix nor decays it.
        real = (torch.arange(tokens, device=lengths.device) < lengths[:, None])[..., None]
        decoding = tokens == 1 and torch.is_inference_mode_enabled()
        rule = rules.torch_recurrent_gated_delta_rule if decoding else rules.torch_chunk_gated_delta_rule
        # The wrapper takes flash-linear-attention's kernel where that is installed, and a CPU cannot run it.
        out, matrix = (rule if inputs.is_cuda else inspect.unwrap(rule))(
            q,
            k,
            v.unflatten(2, (module.num_v_heads, -1)),
            g=-module.A_log.float().exp() * functional.softplus(decay.float() + module.dt_bias) * real,
            beta=write.sigmoid() * real,
            initial_state=matrix.unflatten(1, self._matrix).contiguous(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return out.flatten(2), torch.cat([tail.flatten(1).float(), matrix.flatten(1)], 1)


def delta_nets(model: Any) -> list[Any]:
    """Returns the model's gated DeltaNet modules. Most families have none."""
    if not family_of(model.config.get_text_config(decoder=True)).delta_net:
        return []
    return [layer.linear_attn for layer in decoder_layers(model) if hasattr(layer, "linear_attn")]


def follow_layouts(model: Any) -> None:
    """Makes the model's recurrent layers, if it has any, take the order of their tokens from the `layout`."""
    for module in delta_nets(model):
        module.forward = DeltaNet(module).forward

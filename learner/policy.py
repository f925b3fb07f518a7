"""A language model as the learner runs it: from a pass over a tree to scores."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from counterturn.learner.head import Scores, score_tokens
from counterturn.learner.last_layer import skip_unread_tokens
from counterturn.learner.passes import Pass


class Policy(nn.Module):
    """Body and head in one `forward`, because FSDP must shard tied embeddings as one parameter.

    The weights stay in float32, where a small update is not rounded away, and are cast to `dtype` to compute.
    """

    def __init__(self, model: Any, device: str, dtype: torch.dtype, ranks: int = 1) -> None:
        super().__init__()
        self.model, self.device, self.dtype = model, torch.device(device), dtype
        skip_unread_tokens(model.model.layers[-1])
        if ranks > 1:
            mesh = init_device_mesh(device, (ranks,))
            precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            for module in (*model.model.layers, self):
                fully_shard(module, mesh=mesh, mp_policy=precision)
        self.to(self.device)

    def forward(self, layout: Pass, temperature: float = 1.0) -> Scores:
        """The scored tokens of the pass's texts, one text after another."""
        tokens, positions, rows, targets, inverse = (
            torch.from_numpy(array).to(self.device)
            for array in (layout.tokens, layout.positions, layout.rows, layout.targets, layout.inverse)
        )
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            body = self.model.model(tokens[None], position_ids=positions[None], use_cache=False, layout=layout)
        hidden = layout.with_earlier(body.last_hidden_state[0]).index_select(0, rows)
        scores = score_tokens(hidden.to(self.dtype), self.model.lm_head.weight.to(self.dtype), targets, temperature)
        return Scores(*(values.index_select(0, inverse) for values in scores))

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter, gathered, under its Hugging Face name. Tied ones come once. Every rank must iterate."""
        self.release()
        for name, parameter in self.model.named_parameters():
            weight = parameter.detach()
            yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight

    def release(self) -> None:
        """FSDP leaves the embeddings gathered after a forward pass that no backward pass follows."""
        if hasattr(self, "reshard"):
            self.reshard()  # type: ignore[operator]

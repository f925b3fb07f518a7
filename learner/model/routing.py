"""Replays the sampler's choice of experts in a model's routers, and counts the tokens that each expert gets.

Routers differ in how they score and normalise, but nearly all choose by one `topk` over the experts. Only that call's
answer is replaced. The gate weights therefore come from the router's own formula, and carry their gradient.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from counterturn.envs.core.errors import RunError
from counterturn.learner.model.experts import experts_in

Routes = NDArray[np.int16]
"""[tokens, layers, experts per token]: the experts of each token, or -1 where there is no record."""

ROUTER_NAMES = ("gate", "router")
"""The names that a router has beside its experts."""


class _Call:
    """The routes of one call of a layer. It is a plain class because FSDP copies dataclass arguments."""

    def __init__(self, routes: Routes | None, read: NDArray[np.int64] | None) -> None:
        self.routes = routes
        self.read = read


class Routing:
    """The routers of a decoder's layers. For a dense model it does nothing.

    A layer follows the `routes` of its `layout`. Build it before anything else wraps the layers' `forward`: the routes
    travel as an argument, which activation checkpointing passes again when it recomputes a layer.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        layers = list(layers)
        self._depth = len(layers)
        self._given: Routes | None = None
        self._call = _Call(None, None)
        self._counting = False
        self._loads: dict[int, Tensor] = {}
        self._totals: dict[str, Tensor | int] = {}
        for index, layer in enumerate(layers):
            stacks = list(experts_in(layer))
            if len(stacks) != 1:
                continue
            ((name, experts),) = stacks
            size = len(experts.down_proj)
            router = _router(layer.get_submodule(name.rpartition(".")[0]))
            router.forward = partial(self._route, router.forward, index, size)
            experts.register_forward_pre_hook(partial(self._count_load, index, size), with_kwargs=True)
            layer.forward = partial(self._run_layer, layer.forward)
            layer.register_forward_pre_hook(self._add_routes, with_kwargs=True)

    @contextmanager
    def replaying(self, routes: Routes | None) -> Iterator[None]:
        """Makes the layers follow these routes, for calls that have no layout or run other tokens than its own."""
        self._given = routes
        try:
            yield
        finally:
            self._given = None

    @contextmanager
    def counting(self, enabled: bool = True) -> Iterator[None]:
        """Counts the routing of the forward passes inside it. A later backward pass recomputes without counting."""
        before, self._counting = self._counting, enabled
        try:
            yield
        finally:
            self._counting = before

    def take_counts(self) -> dict[str, int]:
        """Returns and clears the counts. Added up over the ranks, they are the input of `routing_metrics`."""
        counts = {f"experts/{name}": int(count) for name, count in self._totals.items()}
        for layer, load in self._loads.items():
            counts |= {f"experts/load/{layer}/{expert}": count for expert, count in enumerate(load.tolist())}
        self._loads, self._totals = {}, {}
        return counts

    def _add_routes(self, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        layout = keywords.get("layout")
        call = _Call(getattr(layout, "routes", None), getattr(layout, "read", None))
        if self._given is not None:
            call = _Call(self._given, None)
        return arguments, keywords | {"routing": call}

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, routing: _Call, **keywords: Any) -> Any:
        self._begin(routing)
        return forward(*arguments, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, call: _Call) -> None:
        self._call = call

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(self, forward: Callable[..., Any], layer: int, size: int, *arguments: Any, **keywords: Any) -> Any:
        routes = self._call.routes
        if routes is None:
            return forward(*arguments, **keywords)
        if routes.shape[1] != self._depth or routes[:, layer].max(initial=0) >= size:
            raise RunError(
                f"The sampler's routes have {routes.shape[1]} layers and experts up to {routes.max(initial=0)}, and "
                f"the model has {self._depth} layers of {size} experts. Set learner.replay_routing=false."
            )
        with _ForcedChoice(routes[:, layer], self._call.read, size) as choice:
            out = forward(*arguments, **keywords)
        for name, count in choice.counts.items() if self._counting else ():
            self._totals[name] = self._totals.get(name, 0) + count
        return out

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count_load(self, layer: int, size: int, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        if self._counting:
            chosen = (arguments[1] if len(arguments) > 1 else keywords["top_k_index"]).long()
            load = self._loads.setdefault(layer, chosen.new_zeros(size))
            load.scatter_add_(0, chosen.flatten(), chosen.new_ones(chosen.numel()))
            self._totals["routed"] = self._totals.get("routed", 0) + len(chosen)


def _router(block: nn.Module) -> Any:
    """Returns the module that chooses a block's experts. It is the block itself if the router only gives logits."""
    children = (child for name, child in block.named_children() if name in ROUTER_NAMES)
    return next((child for child in children if type(child) is not nn.Linear), block)


class _ForcedChoice(TorchFunctionMode):
    """Answers a router's `topk` over the experts with `routes` [tokens, experts per token], where they hold a record.

    A router that gets fewer tokens is that of the last layer, which runs only on the tokens `read`.
    """

    def __init__(self, routes: Routes, read: NDArray[np.int64] | None, size: int) -> None:
        super().__init__()
        self._routes = routes
        self._read = read
        self._size = size
        self._unmasked: tuple[Tensor, Tensor] | None = None
        self.counts: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func is Tensor.masked_fill:  # A recorded expert may be in a group that this router would leave out.
            self._unmasked = out, args[0]
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._size,):
            return out
        scores = self._unmasked[1] if self._unmasked and self._unmasked[0] is args[0] else args[0]
        routes = self._routes if len(scores) == len(self._routes) or self._read is None else self._routes[self._read]
        if routes.shape != out.indices.shape:
            raise RunError(
                f"The sampler's routes have the shape {routes.shape} in a layer whose router chooses "
                f"{tuple(out.indices.shape)}. Set learner.replay_routing=false."
            )
        forced = torch.from_numpy(routes.astype(np.int64)).to(scores.device, non_blocking=True)
        recorded = forced[:, 0] >= 0
        if forced.shape[1] > 1:  # vLLM leaves zeros for a layer whose routing it cannot capture.
            recorded &= forced[:, 0] != forced[:, 1]
        else:
            recorded &= (forced > 0).any()
        differs = (forced.sort().values != out.indices.sort().values).any(1)
        self.counts = {"replayed": recorded.sum(), "overridden": (recorded & differs).sum()}
        chosen = torch.where(recorded[:, None], forced, out.indices)
        values = torch.where(recorded[:, None], scores.gather(1, chosen), out.values)
        return torch.return_types.topk((values, chosen))


def routing_metrics(sums: Counter[str]) -> Mapping[str, float | None]:
    """Returns a step's metrics of routing from the ranks' summed `Routing.take_counts`. A dense model has none."""
    by_layer: dict[str, list[int]] = {}
    for name, count in sums.items():
        if name.startswith("experts/load/"):
            by_layer.setdefault(name.rpartition("/")[0], []).append(count)
    loads = [np.array(load) for load in by_layer.values() if any(load)]
    if not loads:
        return {}
    replayed = sums["experts/replayed"]
    return {
        "expert_imbalance": float(np.mean([load.max() / load.mean() for load in loads])),
        "idle_expert_share": float(np.mean([np.mean(load == 0) for load in loads])),
        "routing_replayed_share": replayed / sums["experts/routed"],
        "routing_mismatch": sums["experts/overridden"] / replayed if replayed else None,
    }

"""Puts LoRA adapters on the linear layers and the experts of a language model's decoder.

peft adapts the linear layers. Each expert has its own pair of factors, which `run_experts` applies and `save` writes in
peft's form. Routers are left as they are: a router's matrix has about as few rows as an adapter has rank.
"""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from counterturn.envs.core.errors import InputError
from counterturn.learner.model.backbone import language_model
from counterturn.learner.model.experts import experts_in, matrices, projections, use_grouped_products
from counterturn.learner.model.files import split_revision
from counterturn.learner.model.routing import ROUTER_NAMES
from counterturn.learner.model.tensor_files import write_tensors
from counterturn.learner.options.learner import PolicyOptions

NAME = "default"
LAYER_NUMBER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Adapted:
    """One adapted weight, with the names that it and its two factors have in the model."""

    weight: str
    down: str
    """A, which is [rank, inputs], after a dimension of experts if the weight has one."""
    up: str
    """B, which is [outputs, rank], likewise."""
    transposed: bool
    """True if the weight is stored as [inputs, outputs]."""


@dataclass(frozen=True)
class Lora:
    """The rank and the alpha of a LoRA adapter, with the means to attach, save and merge it."""

    rank: int
    alpha: int

    @staticmethod
    def of(options: PolicyOptions) -> "Lora | None":
        """Returns the adapter that the options ask for, or None if all weights are trained."""
        return Lora(options.lora_rank, options.lora_alpha) if options.lora else None

    def attach(self, model: Any, seed: int = 0) -> None:
        """Freezes the model, and adds an adapter that changes nothing yet.

        On the meta device the adapter has no values either, and `initial_weights` gives them.
        """
        from peft import inject_adapter_in_model

        config = self._config(_linear_layers(model))
        config.fan_in_fan_out = _has_conv1d(model)
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(config, model, NAME)
        for layer in _peft_layers(model).values():
            layer.cast_input_dtype_enabled = False  # It would copy each input to float32, for autocast to undo.

        use_grouped_products(model)
        for _, experts in experts_in(language_model(model)):
            experts.lora_A, experts.lora_B = nn.ParameterDict(), nn.ParameterDict()
            experts.lora_scale = self.alpha / self.rank
            for name in projections(experts):
                count, inputs, outputs = (stack := matrices(experts, name)).shape
                experts.lora_A[name] = nn.Parameter(stack.new_empty(count, self.rank, inputs))
                experts.lora_B[name] = nn.Parameter(stack.new_empty(count, outputs, self.rank))

        if not all(weight.is_meta for weight in model.parameters()):
            for name, values in self.initial_weights(model, seed):
                model.get_parameter(name).detach().copy_(values)

    def initial_weights(self, model: Any, seed: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the starting values of each of an attached adapter's parameters, whole and on the CPU.

        It reads only shapes and types, so the model may be sharded or on the meta device.
        """
        generator = torch.Generator().manual_seed(seed % 2**63)
        for adapted in adapted_weights(model):
            dtype = model.get_parameter(adapted.weight).dtype
            down, up = (
                torch.empty(model.get_parameter(name).shape, device="cpu") for name in (adapted.down, adapted.up)
            )
            bound = 1 / math.sqrt(down.shape[-1])
            # peft fills both factors and then A again. The same draws give the adapter that peft gives for this seed.
            for factor in (down, up, down) if down.ndim == 2 else (down,):
                factor.uniform_(-bound, bound, generator=generator)
            yield adapted.down, down.to(dtype)
            yield adapted.up, up.zero_().to(dtype)

    @staticmethod
    def plain_name(name: str) -> str | None:
        """Returns the name that a parameter has in the model without an adapter, or None if it is the adapter's."""
        return None if ".lora_" in name else name.replace(".base_layer", "")

    def save(self, weights: Mapping[str, Tensor], base: str, folder: Path, model: Any = None) -> None:
        """Writes the adapter's weights, named as in the model, in the form that peft and vLLM load.

        Without the `model`, the folder does not say if its layers are stored transposed, which peft then warns of.
        """
        layers = [name.partition(".lora_")[0] for name, weight in weights.items() if weight.ndim == 2]
        stacks = [name.replace(".lora_A.", ".") for name in weights if ".lora_A." in name and weights[name].ndim == 3]
        # Names without the layer's number make peft notice a base model that has more layers.
        config = self._config(map(_within_layer, layers))
        config.target_parameters = sorted(set(map(_within_layer, stacks))) or None
        decoder = "|".join(sorted({re.escape(LAYER_NUMBER.split(name)[0]) for name in layers}))
        config.exclude_modules = f"(?!{decoder}).*"  # An image encoder has layers of the same names.
        config.base_model_name_or_path, config.revision = split_revision(base)
        config.fan_in_fan_out = model is not None and _has_conv1d(model)
        config.inference_mode = True
        config.save_pretrained(str(folder))
        named = dict(_as_peft(name, weight) for name, weight in weights.items())
        write_tensors(named, folder / "adapter_model.safetensors")

    def merge(self, adapted: Adapted, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """Returns, in float32, the plain weight that computes what an adapted one and its two factors do.

        The three may be any matching slices, such as some of the experts.
        """
        total = weight.to(torch.float32, copy=True)
        left, right = (down.mT, up.mT) if adapted.transposed else (up, down)
        add_product = total.addmm_ if total.ndim == 2 else total.baddbmm_
        return add_product(left.float(), right.float(), alpha=self.alpha / self.rank)

    def _config(self, modules: Iterable[str]) -> Any:
        from peft import LoraConfig

        return LoraConfig(
            r=self.rank, lora_alpha=self.alpha, target_modules=sorted(set(modules)), task_type="CAUSAL_LM"
        )


def _within_layer(name: str) -> str:
    """Returns a name such as `mlp.up_proj`. peft would take a bare `up_proj` to mean that of the experts too."""
    return LAYER_NUMBER.split(name, maxsplit=1)[-1]


def _as_peft(name: str, factor: Tensor) -> tuple[str, Tensor]:
    """Returns a factor's name and a copy of its values, as a peft folder has them.

    For experts, peft wraps the module once for each stack, the first innermost. It keeps A as [experts * rank, inputs]
    and B as [outputs, rank * experts].
    """
    if factor.ndim == 3:
        module, side, stack = name.rsplit(".", 2)
        name = f"{module}{'' if stack == 'down_proj' else '.base_layer'}.{side}.weight"
        factor = factor.flatten(0, 1) if side == "lora_A" else factor.permute(1, 2, 0).flatten(1)
    return f"base_model.model.{name.replace(f'.{NAME}.', '.')}", factor.clone(memory_format=torch.contiguous_format)


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    """Returns the decoder's linear layers by name, without those that only select, or are not one plain product."""
    body = set(language_model(model).modules()) - {model.get_output_embeddings()}
    for block in list(body):
        children = dict(block.named_children())
        if "experts" in children:
            routers = (children[name] for name in (*ROUTER_NAMES, "shared_expert_gate") if name in children)
            body -= {module for router in routers for module in router.modules()}
        if "Mamba" in type(block).__name__ or "Mixer" in type(block).__name__:  # Their kernels read these weights.
            body -= {children.get("out_proj"), children.get("dt_proj")}
        if "Indexer" in type(block).__name__ or "GroupedLinear" in type(block).__name__:  # As in DeepSeek's attention.
            body -= set(block.modules())
    return {
        name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and layer in body
    }


def _has_conv1d(model: Any) -> bool:
    """Says whether the linear layers are GPT-2's kind, whose weights are [inputs, outputs]."""
    return any(isinstance(layer, Conv1D) for layer in model.modules())


def _peft_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}


def _adapted_experts(model: Any) -> dict[str, Any]:
    return {name: experts for name, experts in experts_in(model) if hasattr(experts, "lora_scale")}


def adapted_weights(model: Any) -> Iterator[Adapted]:
    """Yields each of the model's weights that an attached adapter changes."""
    for name, layer in _peft_layers(model).items():
        down, up = (f"{name}.lora_{side}.{NAME}.weight" for side in "AB")
        yield Adapted(f"{name}.base_layer.weight", down, up, isinstance(layer.base_layer, Conv1D))
    for name, experts in _adapted_experts(model).items():
        for stack in projections(experts):
            yield Adapted(f"{name}.{stack}", f"{name}.lora_A.{stack}", f"{name}.lora_B.{stack}", experts.is_transposed)


def merge_adapter(model: Any, adapter: str, revision: str | None, **_: object) -> Any:
    """Adds a stored peft adapter to a model's own weights, and returns the plain model, ready to be trained."""
    return read_adapter(model, adapter, revision).merge_and_unload().requires_grad_(True)


def read_adapter(model: Any, adapter: str, revision: str | None, **_: object) -> Any:
    """Returns peft's model of a stored adapter on `model`. It raises `InputError` if the two do not fit."""
    from peft import PeftModel

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return PeftModel.from_pretrained(model, adapter, revision=revision, torch_device="cpu")
    except (RuntimeError, UserWarning) as error:
        raise InputError(f"The adapter {adapter} does not fit its base model: {error!s:.300}") from None


@contextmanager
def disable_adapter(model: Any) -> Iterator[None]:
    """Makes the model compute as its base model, by scaling the adapter to 0.

    peft's own switch also freezes the adapter, which FSDP would remember.
    """
    layers = _peft_layers(model).values()
    scales = {experts: experts.lora_scale for experts in _adapted_experts(model).values()}
    for layer in layers:
        layer.set_scale(NAME, 0)
    for experts in scales:
        experts.lora_scale = 0
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(NAME, 1)
        for experts, scale in scales.items():
            experts.lora_scale = scale

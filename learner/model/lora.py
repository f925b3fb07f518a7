"""Puts LoRA adapters, by peft, on every linear layer of a language model's decoder."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from counterturn.envs.core.errors import InputError
from counterturn.learner.model.backbone import VISION_MODULES, language_model
from counterturn.learner.model.files import split_revision
from counterturn.learner.model.tensor_files import write_tensors

NAME = "default"


@dataclass(frozen=True)
class Lora:
    """The rank and the alpha of a LoRA adapter, with the means to attach, save and merge it."""

    rank: int
    alpha: int

    def attach(self, model: Any, seed: int = 0) -> None:
        """Freezes the model, and adds an adapter that changes nothing yet."""
        from peft import inject_adapter_in_model

        body = set(language_model(model).modules())
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module in body)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**63)
            inject_adapter_in_model(self._config(linear), model, NAME)
        for layer in _adapted(model):
            layer.cast_input_dtype_enabled = False  # It would copy each input to float32, for autocast to undo.

    def save(self, weights: Mapping[str, Tensor], base: str, folder: Path) -> None:
        """Writes the adapter's weights, named as in the model, in the form that peft and vLLM load."""
        config = self._config(name.partition(".lora_")[0] for name in weights)
        config.base_model_name_or_path, config.revision = split_revision(base)
        config.inference_mode = True
        config.save_pretrained(str(folder))
        named = {
            f"base_model.model.{name.replace(f'.{NAME}.', '.')}": weight.clone() for name, weight in weights.items()
        }
        write_tensors(named, folder / "adapter_model.safetensors")

    def merged(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights of a plain model that computes what the adapted one does."""
        for name, weight in weights.items():
            if name.endswith(".base_layer.weight"):
                down, up = (weights[name.replace("base_layer", f"lora_{side}.{NAME}")] for side in "AB")
                weight = torch.addmm(weight.float(), up, down, alpha=self.alpha / self.rank)
            if ".lora_" not in name:
                yield name.replace(".base_layer", ""), weight

    def _config(self, modules: Iterable[str]) -> Any:
        from peft import LoraConfig

        names = list(modules)
        return LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules=sorted({name.rpartition(".")[2] for name in names}),
            # An image encoder has layers of the same names.
            exclude_modules=None
            if names[0].startswith("model.layers.")
            else rf"model\.({'|'.join(VISION_MODULES)})\..*",
            task_type="CAUSAL_LM",
        )


def merge_adapter(model: Any, adapter: str, revision: str | None, **_: object) -> Any:
    """Adds a stored peft adapter to a model's own weights, and returns the plain model, ready to be trained."""
    from peft import PeftModel

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted = PeftModel.from_pretrained(model, adapter, revision=revision, torch_device="cpu")
    except (RuntimeError, UserWarning) as error:
        raise InputError(f"The adapter {adapter} does not fit its base model: {error!s:.300}") from None
    return adapted.merge_and_unload().requires_grad_(True)


def _adapted(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


@contextmanager
def disable_adapter(model: Any) -> Iterator[None]:
    """Makes the model compute as its base model, by scaling the adapter to 0.

    peft's own switch also freezes the adapter, which FSDP would remember.
    """
    for layer in _adapted(model):
        layer.set_scale(NAME, 0)
    try:
        yield
    finally:
        for layer in _adapted(model):
            layer.set_scale(NAME, 1)

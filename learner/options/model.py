"""Defines the sections of a recipe that say which model to start from."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from counterturn.envs.core.errors import require

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The recipe's `model` section: which model to load, and how conversations are rendered for it."""

    path: str = ""
    """This is a Hugging Face model's or a peft adapter's folder, its name or `NAME@REVISION`, or `builtin:NAME`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The sampler and the learner compute in this type. `auto` is float32 on a CPU and bfloat16 on a GPU."""
    history: Literal["append", "rerender"] = "append"
    """`append` adds each turn to the tokens so far, if the chat template allows it. `rerender` renders all anew."""
    chat_template: str | None = None
    """A Jinja file, or another model's folder or Hub name, supplies the chat template in place of the model's own."""
    template: dict[str, Any] = field(default_factory=dict)
    """These arguments, such as `enable_thinking`, go to the chat template. One that it never reads is refused."""
    images: dict[str, Any] = field(default_factory=dict)
    """These settings, such as `size`, go to a vision-language model's image processor."""

    def __post_init__(self) -> None:
        require(
            not (self.chat_template and "chat_template" in self.template),
            "Set either model.chat_template or model.template.chat_template.",
        )
        require(
            not any(mark in (self.chat_template or "") for mark in ("{%", "{{")),
            "model.chat_template names a file or a model. A template's text goes in model.template.chat_template.",
        )

    def compute_dtype(self, device: str) -> "torch.dtype":
        """Returns the type to compute in on this device."""
        import torch

        bfloat16 = self.dtype == "bfloat16" or (self.dtype == "auto" and device == "cuda")
        return torch.bfloat16 if bfloat16 else torch.float32


@dataclass(frozen=True, kw_only=True)
class ScratchOptions:
    """The recipe's `sft.scratch` section: the size of a Llama that starts from random weights."""

    layers: int = 4
    """The new Llama has this many layers."""
    width: int = 128
    """This is its hidden size."""
    heads: int = 4
    """It has this many attention heads."""
    vocabulary: int = 1024
    """Its byte-level BPE tokenizer, which is fitted to the data, has at most this many tokens."""
    context: int = 4096
    """This is its context length, in tokens."""

    def __post_init__(self) -> None:
        require(min(self.layers, self.width, self.heads, self.context) >= 1, "sft.scratch sizes must be at least 1.")
        require(self.width % (2 * self.heads) == 0, "sft.scratch.width must be a multiple of twice the heads.")

"""Reads and writes named tensors in one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from counterturn.envs.core.errors import InputError, RunError


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Writes the tensors with the permissions of any new file. safetensors alone would let only the owner read it."""
    try:
        path.touch()
        mode = path.stat().st_mode
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
        path.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {error}") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Returns copies of a file's tensors, which stay valid if the file changes or is deleted."""
    try:
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None

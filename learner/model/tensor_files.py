"""Named tensors in one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from counterturn.envs.core.errors import InputError, RunError


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """With the permissions of any other new file, where safetensors would let nobody but the owner read it."""
    try:
        path.touch()
        mode = path.stat().st_mode
        save_file({name: own.detach().contiguous() for name, own in tensors.items()}, path, {"format": "pt"})
        path.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {error}") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Copies, which outlast the file."""
    try:
        return {name: own.clone() for name, own in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None

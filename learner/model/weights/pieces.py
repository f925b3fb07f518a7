"""Reads and writes a safetensors file piece by piece.

This does not go through the safetensors library. That writes only tensors that are all in memory, and it reads by
mapping the file, whose pages then count as the process's memory.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from counterturn.envs.core.errors import InputError, RunError
from counterturn.learner.model.weights.lazy import LazyTensor

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
"""The format's name for each type."""
LENGTH_BYTES = 8
"""A file begins with the length of its header, in this many bytes. The tensors follow the header."""
SYNC_BYTES = 2**28
"""A file is forced to the disk after so many bytes. Its size then shows its progress, which the driver watches."""


def open_tensors(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Returns a file's tensors, unread, and its metadata. Raises `OSError` or `SafetensorError` if it is damaged."""
    with safe_open(path, "numpy"), path.open("rb") as file:  # The library checks the header against the file's size.
        header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
        data_start = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise SafetensorError(f"{name} has the unsupported type {entry['dtype']}")
        shape, dtype = torch.Size(entry["shape"]), DTYPES[entry["dtype"]]
        read = partial(_read_rows, path, data_start + entry["data_offsets"][0], shape[1:], dtype)
        tensors[name] = LazyTensor(shape, dtype, read)
    return tensors, metadata


def _read_rows(path: Path, position: int, row: torch.Size, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    rows = torch.empty(stop - start, *row, dtype=dtype)
    try:
        with path.open("rb") as file:
            file.seek(position + start * math.prod(row) * dtype.itemsize)
            if file.readinto(_bytes(rows)) != rows.nbytes:
                raise OSError("it ends too early")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    return rows


def file_pieces(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> Iterator[Tensor]:
    """Yields the content of a safetensors file in pieces, and reads each only when it is due."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # This keeps every tensor aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    position = 0
    for name, tensor in ordered:
        offsets = [position, position := position + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    yield torch.frombuffer(bytearray(len(text).to_bytes(LENGTH_BYTES, "little") + text), dtype=torch.uint8)
    for _, tensor in ordered:
        for span in tensor.spans(0, tensor.rows):
            yield tensor.read(*span)


def write_pieces(pieces: Iterable[Tensor], path: Path, written: Callable[[Any], object] | None = None) -> None:
    """Writes what `file_pieces` yields, and forces it to the disk. `written` is called with the bytes of each piece."""
    try:
        with path.open("wb") as file:
            synced = 0
            for piece in pieces:
                file.write(data := _bytes(piece.cpu().contiguous()))
                if written:
                    written(data)
                if file.tell() - synced >= SYNC_BYTES:
                    file.flush()
                    os.fsync(file.fileno())
                    synced = file.tell()
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from None


def _bytes(tensor: Tensor) -> Any:
    """Returns a view of a contiguous tensor on the CPU that files and hashes accept."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()

"""Defines the tensor whose rows are read on demand, which loading, saving and exporting pass around."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

PIECE_ELEMENTS = 2**21
"""A piece has at most this many elements, unless a single row has more."""


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that takes no memory until some of its rows are read. A scalar counts as one row."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]
    """Returns the rows from `start` up to `stop`, as [stop - start, ...]. The caller must not change them."""
    divisible: bool = True
    """False if any row costs as much as all of them, so that they are best read at once."""

    @staticmethod
    def of(tensor: Tensor) -> "LazyTensor":
        """Wraps a tensor without copying it."""
        rows = torch.atleast_1d(tensor.detach())
        return LazyTensor(tensor.shape, tensor.dtype, lambda start, stop: rows[start:stop])

    @staticmethod
    def computed(like: "Tensor | LazyTensor", compute: Callable[[], Tensor]) -> "LazyTensor":
        """Returns a tensor of the shape and type of `like` that is computed whole, anew at each read."""
        return LazyTensor(like.shape, like.dtype, lambda start, stop: torch.atleast_1d(compute())[start:stop], False)

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor in bytes."""
        return self.shape.numel() * self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        """Returns the same tensor in another type."""
        return replace(self, dtype=dtype, read=lambda start, stop: self.read(start, stop).to(dtype))

    def meta(self) -> Tensor:
        """Returns a tensor of the same shape and type on the meta device."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def whole(self) -> Tensor:
        """Reads all rows."""
        return self.read(0, self.rows).reshape(self.shape)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yields the start and the stop of each of the pieces in which these rows are best read."""
        rows = PIECE_ELEMENTS // max(1, math.prod(self.shape[1:])) if self.divisible else self.rows
        for first in range(start, stop, rows := max(1, rows)):
            yield first, min(first + rows, stop)

    def copy_into(self, target: Tensor) -> None:
        """Fills a tensor of the same shape. If that is sharded, only this rank's rows are read."""
        local, offset = local_rows(target)
        local = torch.atleast_1d(local)
        for start, stop in self.spans(offset, offset + len(local)):
            local[start - offset : stop - offset].copy_(self.read(start, stop))


def local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns the rows that this rank holds of a tensor that FSDP may have sharded, and the index of the first."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor, 0
    return tensor.to_local(), tensor.device_mesh.get_local_rank() * _rows_per_rank(tensor)


def gathered(tensor: Tensor, device: torch.device) -> LazyTensor:
    """Returns the whole of a tensor that FSDP may have sharded, to be read on `device`.

    A read of a sharded tensor is a collective, so all ranks must read the same rows in the same order.
    """
    local, offset = local_rows(tensor)
    if not isinstance(tensor, DTensor):
        plain = LazyTensor.of(local)
        return replace(plain, read=lambda start, stop: plain.read(start, stop).to(device))
    mesh, share = tensor.device_mesh, _rows_per_rank(tensor)

    def read(start: int, stop: int) -> Tensor:
        rows = torch.empty(stop - start, *tensor.shape[1:], dtype=tensor.dtype, device=device)
        for owner in range(start // share, (stop - 1) // share + 1):
            first, last = max(start, owner * share), min(stop, (owner + 1) * share)
            part = rows[first - start : last - start]
            if owner == mesh.get_local_rank():
                part.copy_(local[first - offset : last - offset])
            dist.broadcast(part, group=mesh.get_group(), group_src=owner)
        return rows

    return LazyTensor(tensor.shape, tensor.dtype, read)


def _rows_per_rank(tensor: DTensor) -> int:
    """Returns the rows of a full shard. FSDP splits as `torch.chunk` does, so the last ranks may have fewer or none."""
    return math.ceil(tensor.shape[0] / tensor.device_mesh.size())

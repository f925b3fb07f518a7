"""Holds the sets of tokens that a grammar allows at each position, with one bit for each entry of the vocabulary.

Token `t` is bit `t % 8` of byte `t // 8`, and tokens beyond a bitmask's end are forbidden. A sequence carries its
bitmasks compressed, since most allow nearly all tokens or nearly none.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

FREE = b""
"""The bitmask of a position at which any token may be sampled, whether compressed or not."""
FORBIDDEN = -1e9
"""The learner's logit for a forbidden token. Its probability is exactly 0, and products with it stay finite."""


def compressed(bitmask: bytes) -> bytes:
    """Returns a bitmask in the form that a token sequence carries."""
    return zlib.compress(bitmask, 1)


class TokenMasks(NamedTuple):
    """The bitmasks of some rows of logits. Rows that have the same one share it."""

    table: Tensor
    """[distinct bitmasks, vocabulary / 8], in bytes."""
    entries: Tensor
    """[rows]: each row's entry in `table`."""

    @staticmethod
    def of(bitmasks: Sequence[bytes], entries: ArrayLike, vocabulary: int, device: torch.device) -> "TokenMasks":
        """Builds the masks from plain bitmasks, and the index among them of each row's."""
        width = -(-vocabulary // 8)
        table = np.zeros((len(bitmasks), width), np.uint8)
        for row, bitmask in zip(table, bitmasks, strict=True):
            row[: len(bitmask) or width] = np.frombuffer(bitmask[:width], np.uint8) if bitmask else 0xFF
        return TokenMasks(torch.from_numpy(table).to(device), torch.as_tensor(np.asarray(entries), device=device))

    @staticmethod
    def unpacked(masks: Sequence[bytes], vocabulary: int, device: torch.device) -> "TokenMasks | None":
        """Builds the masks from each row's compressed bitmask. It returns None if every row is free."""
        if not any(masks):
            return None
        distinct, entries = numbered(masks)
        return TokenMasks.of([mask and zlib.decompress(mask) for mask in distinct], entries, vocabulary, device)

    def rows(self, rows: slice | Tensor) -> "TokenMasks":
        """Returns the masks of some of the rows."""
        return TokenMasks(self.table, self.entries[rows])

    def forbidden(self, start: int, stop: int) -> Tensor:
        """Returns [rows, stop - start]: whether each of the tokens from `start` to `stop` is forbidden."""
        packed = self.table[:, start // 8 : -(-stop // 8)].index_select(0, self.entries)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=packed.device)
        return ((packed[:, :, None] & bits) == 0).flatten(1)[:, start % 8 : start % 8 + stop - start]


def numbered(masks: Sequence[bytes]) -> tuple[list[bytes], list[int]]:
    """Returns the distinct masks, and the index among them of each of `masks`."""
    numbers: dict[bytes, int] = {}
    entries = [numbers.setdefault(mask, len(numbers)) for mask in masks]
    return list(numbers), entries

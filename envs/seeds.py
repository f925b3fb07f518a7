"""Randomness that depends on what is being done, and never on where or in which order."""

import hashlib
from collections.abc import Iterable


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def is_held_out(identity: int | str, share: float) -> bool:
    """Whether an item belongs to the held-out `share` of its data, whatever the run's seed and the other items."""
    return derive_seed("holdout", identity) < share * 2**63


def split_by_content(identities: Iterable[int | str], split: str, share: float) -> list[int]:
    """The numbers of a split's tasks. Those of one identity fall on one side."""
    return [task for task, identity in enumerate(identities) if is_held_out(identity, share) == (split == "test")]

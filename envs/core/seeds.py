"""Randomness that depends on what is being done, and never on where or in which order."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def is_held_out(identity: int | str, share: float) -> bool:
    """Whether an item belongs to the held-out `share` of its data, whatever the run's seed and the other items."""
    return derive_seed("holdout", identity) < share * 2**63

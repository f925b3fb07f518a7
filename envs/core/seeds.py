"""Derives seeds from what is being done, so that randomness never depends on the process or on the order of work."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that is the same for the same parts, in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def is_held_out(identity: int | str, share: float) -> bool:
    """Returns whether an item is in the held-out `share` of its data, whatever the run's seed and the other items."""
    return derive_seed("holdout", identity) < share * 2**63

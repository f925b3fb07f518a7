"""Remembers the results of a function of long texts, within a budget of bytes."""

import sys
import threading
from collections.abc import Callable
from hashlib import blake2b
from typing import TypeVar

from cachetools import LRUCache, cached

T = TypeVar("T")
BUDGET = 2**23
ENTRY = 256
"""Roughly the bytes of a key and its bookkeeping."""


def byte_cached(function: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a function in a thread-safe LRU cache that holds `BUDGET` bytes at most.

    The cache keeps a hash of each argument. Results must be strings or arrays, whose size `sys.getsizeof` knows.
    """
    cache: LRUCache[bytes, T] = LRUCache(BUDGET, getsizeof=lambda result: sys.getsizeof(result) + ENTRY)
    return cached(cache, key=_digest, lock=threading.Lock())(function)


def _digest(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()

"""Remembers the results of a function of long texts, within a budget of bytes."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from typing import TypeVar

T = TypeVar("T")
BUDGET = 2**23
ENTRY = 256
"""Roughly the bytes of a key and its bookkeeping."""


def byte_cached(function: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a function in a thread-safe LRU cache that holds `BUDGET` bytes at most.

    The cache keeps a hash of each argument. Results must be strings or arrays, whose size `sys.getsizeof` knows.
    """
    # cachetools has such a cache, but a bare GPU image lacks it.
    cache: OrderedDict[bytes, tuple[T, int]] = OrderedDict()
    lock = threading.Lock()
    held = 0

    def remembering(text: str) -> T:
        nonlocal held
        key = _digest(text)
        with lock:
            if key in cache:
                cache.move_to_end(key)
                return cache[key][0]
        result = function(text)
        size = sys.getsizeof(result) + ENTRY
        with lock:
            if key not in cache and size <= BUDGET:
                cache[key] = result, size
                held += size
            while held > BUDGET:
                _, (_, freed) = cache.popitem(last=False)
                held -= freed
        return result

    return remembering


def _digest(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()

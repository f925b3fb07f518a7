"""Keeps the keys and values of episodes from one turn to the next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from counterturn.actors.inference.engine import GenerationRequest
from counterturn.actors.inference.hf.kv_cache import Prefix
from counterturn.learner.tree.prefix_tree import shared_length


class PrefixCache:
    """Holds prefixes, oldest first, under the names of episodes and the keys of groups.

    `nbytes` is the memory that they take, in which a stem that several of them share counts once.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._prefixes: dict[str, Prefix] = {}
        self._holders: Counter[int] = Counter()
        """How many prefixes hold each stem, by the address of its memory."""
        self._waiting: dict[int, GenerationRequest] = {}
        """The requests that have arrived and have not yet taken their prefixes, by their `id`."""

    @contextmanager
    def expecting(self, requests: Sequence[GenerationRequest]) -> Iterator[None]:
        """Lets `trim` spare the prefixes of these requests until they are taken. Any thread may call it."""
        self._waiting.update({id(request): request for request in requests})
        try:
            yield
        finally:
            for request in requests:
                self._waiting.pop(id(request), None)

    def find(self, request: GenerationRequest) -> Prefix | None:
        """Returns the cached start of the prompt, from the episode's last turn, its parent's, or its group's prompt."""
        if prefix := self._prefixes.get(request.episode) or self._prefixes.get(request.parent):
            return prefix.cut(shared_length(prefix.ids, request.prompt[:-1]))
        # Only a whole prompt is taken from the group, since every row of a batch is padded to the longest remainder.
        prefix = self._prefixes.get(group_key(request)) if request.mergeable else None
        return prefix if prefix and prefix.ids == request.prompt[:-1] else None

    def take(self, request: GenerationRequest) -> Prefix | None:
        """Returns what `find` does, and drops the episode's last turn."""
        prefix = self.find(request)
        self._drop(request.episode)
        self._waiting.pop(id(request), None)
        return prefix

    def put(self, key: str, prefix: Prefix) -> None:
        """Stores a prefix as the newest, in place of any under the same key."""
        self._drop(key)
        self._prefixes[key] = prefix
        stem = prefix.stem.untyped_storage()
        self.nbytes += prefix.own_bytes + (0 if self._holders[stem.data_ptr()] else stem.nbytes())
        self._holders[stem.data_ptr()] += 1

    def trim(self, limit: int) -> None:
        """Drops prefixes until at most `limit` bytes are held: the oldest first, and last those that requests wait for.

        Episodes take turns, so the oldest of those that go on is the next to be needed. By age alone, each would be
        dropped just before its turn.
        """
        if self.nbytes <= limit:
            return
        wanted = {key for each in self._waiting.copy().values() for key in (each.episode, each.parent, group_key(each))}
        for key in sorted(self._prefixes, key=wanted.__contains__):
            if self.nbytes > limit:
                self._drop(key)

    def clear(self) -> None:
        """Drops every prefix."""
        self._prefixes.clear()
        self._holders.clear()
        self.nbytes = 0

    def _drop(self, key: str) -> None:
        if prefix := self._prefixes.pop(key, None):
            stem = prefix.stem.untyped_storage()
            self.nbytes -= prefix.own_bytes
            self._holders[stem.data_ptr()] -= 1
            if not self._holders[stem.data_ptr()]:
                del self._holders[stem.data_ptr()]
                self.nbytes -= stem.nbytes()


def group_key(request: GenerationRequest) -> str:
    """Returns the key for the prompt that was last prefilled for the request's group."""
    return f"{request.group}/"

"""Keeps the results of a checkpointed layer's attention, so that computing the layer again does not repeat it.

Of all that a layer computes, attention costs the most time for each byte of its result.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from torch import Tensor

Results = tuple[Tensor, Tensor]
"""The output of attention, and its log-sum-exp."""

_handler: ContextVar[Callable[[Callable[[], Results]], Results]] = ContextVar("handler", default=lambda run: run())


def unless_kept(compute: Callable[[], Results]) -> Results:
    """Returns what `compute` does, or what it gave in the first run of a layer that is now computed again.

    Call it in the forward pass of an autograd function, and do not change the results in place.
    """
    return _handler.get()(compute)


def keeping_attention() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Returns the contexts of a layer's first run and of its second, as the `context_fn` of torch's `checkpoint`."""
    kept: list[Results] = []

    def record(compute: Callable[[], Results]) -> Results:
        out, lse = compute()
        kept.append((out.detach(), lse))  # The output itself will hold the graph, which holds this list.
        return out, lse

    return _handling(record), _handling(lambda _: kept.pop(0))


@contextmanager
def _handling(handler: Callable[[Callable[[], Results]], Results]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)

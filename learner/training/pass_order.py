"""Finds one order of forward and backward passes that suits every rank, since under FSDP each pass is a collective.

A walk runs several forward passes before their backward passes, and each rank's walks differ. A rank that does not need
the next pass makes an idle one. FSDP does not mind which forward pass a backward pass belongs to.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Move(NamedTuple):
    """One pass of one rank. A backward pass belongs to the latest open forward pass of its kind, idle or not."""

    forward: bool
    idle: bool


def shared_order(ranks: Sequence[Sequence[int]]) -> list[list[Move]]:
    """Returns each rank's moves. `ranks` has, for each forward pass of each rank, how many passes stay open after it.

    All ranks get the same order of forward and backward passes. It ends with a backward pass, and may leave some idle
    forward passes without one.
    """
    wanted = [_own_order(still_open) for still_open in ranks]
    spare = [0] * len(ranks)
    moves: list[list[Move]] = [[] for _ in ranks]
    while any(wanted):
        backward = [bool(own) and not own[0] for own in wanted]
        forward = not (any(backward) and all(wants or idle for wants, idle in zip(backward, spare, strict=True)))
        for rank, own in enumerate(wanted):
            idle = not own or own[0] != forward
            if idle:
                spare[rank] += 1 if forward else -1
            else:
                own.popleft()
            moves[rank].append(Move(forward, idle))
    return moves


def _own_order(still_open: Sequence[int]) -> deque[bool]:
    """Returns True for each forward pass and False for each backward pass, as one rank alone would make them."""
    order: deque[bool] = deque()
    opened = 0
    for count in still_open:
        order += [True] + [False] * (opened + 1 - count)
        opened = count
    return order

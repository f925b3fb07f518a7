"""Decides which of a step's optimiser updates each group belongs to."""

from collections.abc import Collection

REPLACEMENTS = 2**40
"""A group that dynamic sampling plays in place of a dropped one has that one's id plus a multiple of this."""


def assign_minibatches(ids: Collection[int], count: int) -> dict[int, int]:
    """Maps each group id of a step's whole batch, dropped groups included, to one of `count` mini-batches.

    Groups are dealt out in turn, in the order of their ids, and a replacement takes the place of the group that it
    replaces. So the mini-batches differ by at most one place, whatever the ids and whichever ranks hold them.
    Dealing starts at the lowest id modulo `count`, which puts consecutive ids in the mini-batch `id % count`.

    >>> assign_minibatches([4, 6, 10, 12, 6 + REPLACEMENTS], 2)
    {4: 0, 6: 1, 10: 0, 12: 1, 1099511627782: 1}
    """
    originals = sorted({group_id % REPLACEMENTS for group_id in ids})
    minibatch = {original: (originals[0] + place) % count for place, original in enumerate(originals)}
    return {group_id: minibatch[group_id % REPLACEMENTS] for group_id in ids}

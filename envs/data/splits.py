"""Divides tasks into a training and a test split: as their data set does, or else by a hash of their content."""

import functools
import re
from collections.abc import Iterable, Sequence

from counterturn.envs.core.seeds import is_held_out

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
"""The words that name a split in a file's or folder's name, or in a `split` column."""
EVAL_PART = "eval.data"
"""The name under which a run holds the second copy of its environment, which reads `eval.data`."""


class TaskList(list[int]):
    """Lists the numbers of one split's tasks, with what a run needs to keep them apart from those of `eval.data`."""

    identities: Sequence[object] = ()
    """What identifies each task of the environment by its content, indexed by its number. It may be empty."""
    hashed = False
    """True if a hash made the split, and false if it is the data set's own."""


@functools.lru_cache(1024)
def split_named(name: str) -> str:
    """Returns `train`, `validation` or `test` for the last word in a name that means one, or else empty text."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub("(dataset|set|data|split)s?$", "", word) for word in re.split("[^a-z]+", spaced)]
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")


def held_out_split(splits: Iterable[str]) -> str:
    """Returns which of a data set's splits is evaluated on: `test`, or else `validation`, or else empty text."""
    present = set(splits)
    return next((split for split in ("test", "validation") if split in present), "")


def split_by_content(
    identities: Iterable[int | str], split: str, share: float, given_splits: Sequence[str] = ()
) -> TaskList:
    """Returns the numbers of the tasks in `split`, which is `train` or `test`.

    `given_splits` gives the split in which the data set has each task. If it holds any task out, it is kept, and a
    training task with the identity of a held-out one is in neither split. Otherwise a hash of the identity holds out
    `share` of the tasks.
    """
    tasks = TaskList()
    identities = list(identities)
    held_out = held_out_split(given_splits)
    tasks.identities = identities
    tasks.hashed = not held_out
    if not held_out:
        tasks += (task for task, identity in enumerate(identities) if is_held_out(identity, share) == (split == "test"))
    elif split == "test":
        tasks += (task for task, name in enumerate(given_splits) if name == held_out)
    else:
        tested = {identities[task] for task, name in enumerate(given_splits) if name == held_out}
        tasks += (task for task, name in enumerate(given_splits) if name == "train" and identities[task] not in tested)
    return tasks

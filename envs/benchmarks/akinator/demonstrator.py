"""Scripts a policy that knows the rules but plays poorly, so that RL has something to improve after a warm start."""

import random

from counterturn.envs.data.table import Row


def play_poorly(
    columns: tuple[str, ...], shown: dict[str, Row], possible: list[str], haste: float, rng: random.Random
) -> str:
    """Says who is still possible, then guesses with probability `haste`, or asks without thinking what would help.

    It asks about a random column's first value in alphabetical order, after noting which rows have it. A small model
    learns that look-up and the crossing-out one at a time, and fails to learn them as a single step.
    """
    restated = f"Left: {' '.join(possible)}"
    name = rng.choice(possible)
    if len(possible) == 1 or rng.random() < haste:
        return f"{restated}\nAnswer: {name}"
    column = rng.randrange(len(columns))
    value = min(row[column] for row in shown.values())
    holders = " ".join(other for other, row in shown.items() if row[column] == value)
    return f"{restated}\nNote: {value or 'empty'} {holders}\nIs the {columns[column]} {value or 'empty'}?"

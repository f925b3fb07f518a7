"""A scripted player that knows the rules and plays poorly, which leaves reinforcement learning something to teach."""

import random

from counterturn.envs.table import Row


def play_poorly(
    columns: tuple[str, ...], possible: dict[str, Row], must_guess: bool, haste: float, rng: random.Random
) -> str:
    """Says who is still possible, then guesses with probability `haste`, or asks without thinking what would help."""
    restated = f"Left: {' '.join(possible)}"
    name, row = rng.choice(list(possible.items()))
    if must_guess or len(possible) == 1 or rng.random() < haste:
        return f"{restated}\nAnswer: {name}"
    column = rng.randrange(len(columns))
    return f"{restated}\nIs the {columns[column]} {row[column] or 'empty'}?"

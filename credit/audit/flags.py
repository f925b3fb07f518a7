"""Finds what a method rewards beyond what the forks and the episode's reward account for, such as padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.audit.bootstrap import centred, group_sums, interval
from counterturn.credit.audit.worth import Turns
from counterturn.credit.core.standardize import Floats, is_tied

LEVEL = 0.99
LEAST_PAY = 0.05
"""A flag needs an effect's whole interval beyond this many standard deviations of the method's advantages."""
FAULTS = [
    ("ending_early", "ending", 1),
    ("padding", "length", 1),
    ("padding", "ending", -1),
    ("repeating", "repeat", 1),
]
"""Each flag, with its trait and the sign of the effect that raises it. A reward for not ending pads with turns."""


def _spread(values: Floats) -> float:
    return 1.0 if is_tied(values) else float(values.std())


def _coefficients(paid: Floats, first: Floats, second: Floats, turns: Turns) -> Floats:
    """Regresses `paid` [turns] on causes that were measured twice, and returns the coefficients [1 + draws, causes].

    `first` and `second` are [causes, turns]. The products pair one measurement with the other, so that their noise
    cancels. Otherwise noisy forks would account for too little, and a method that pays the true worth would seem to pay
    for whatever goes with that.
    """
    size = len(first)
    mean = (first + second) / 2
    products = [x * y for x in first for y in second]
    products[-1] = mean[-1] ** 2  # The last cause may be all noise, which would leave nothing to divide by.
    sums = group_sums([*products, *(mean * paid)], turns.group)
    gram = sums[:, : size**2].reshape(-1, size, size)
    inverse = np.linalg.pinv((gram + gram.transpose(0, 2, 1)) / 2, 1e-10, hermitian=True)
    return np.asarray(np.einsum("dij,dj->di", inverse, sums[:, size**2 :]))


def incentives(advantage: Floats, turns: Turns) -> dict[str, Any]:
    """Returns the effect on `advantage` [turns] of ending, length and repeating, and the flags that those raise.

    It compares turns that have the same group and index. A trait that the other causes determine gets None.
    """
    cells = turns.group * (turns.index.max() + 1) + turns.index

    def contrasts(*columns: NDArray[Any], unit: float = 1.0) -> Floats:
        return np.array([centred(column / unit, cells) for column in columns])

    # An answer is often shorter than a question, so lengths are compared among those that end and those that go on.
    length = centred(turns.tokens.astype(np.float64), 2 * cells + turns.ends)
    traits = {"ending": turns.ends, "length": length / _spread(length), "repeat": turns.repeats}
    unit = _spread(turns.worth)
    exact = np.vstack([contrasts(*traits.values(), turns.standard_reward), contrasts(turns.reward, unit=unit)])
    first = np.vstack([exact, contrasts(turns.worth, turns.value, unit=unit)])
    second = np.vstack([exact, contrasts(turns.second_worth, turns.second_value, unit=unit)])
    effects = _coefficients(contrasts(advantage, unit=_spread(advantage))[0], first, second, turns)

    pays: dict[str, Any] = dict.fromkeys(traits)
    causes = (first + second).T / 2
    for index, name in enumerate(traits):
        if np.linalg.matrix_rank(causes, 1e-6) > np.linalg.matrix_rank(np.delete(causes, index, 1), 1e-6):
            varying_groups = len(np.unique(turns.group[np.abs(exact[index]) > 1e-6]))
            pays[name] = {
                "effect": float(effects[0, index]),
                "interval": interval(effects[1:, index], varying_groups, LEVEL),
            }
    flags = (
        flag
        for flag, trait, sign in FAULTS
        if (pay := pays[trait]) and pay["interval"] and min(sign * end for end in pay["interval"]) > LEAST_PAY
    )
    return {"pays": pays, "flags": list(dict.fromkeys(flags))}

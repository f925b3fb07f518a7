"""Draws the turns to replay. Each has a known probability q, and together they keep to a budget of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group

Mask = NDArray[np.bool_]


def costs(group: Group, arms: Sequence[Sequence[Branch]]) -> Floats:
    """Returns the tokens that each list of branches is expected to sample, [lists]. The guess errs on the high side."""
    lengths = [[len(turn.action) for turn in episode.turns] for episode in group.episodes]
    typical = float(np.mean(list(map(sum, lengths))))
    of_a_turn = sum(map(sum, lengths)) / sum(map(len, lengths))

    def cost(branch: Branch) -> float:
        turn_lengths = lengths[branch.episode]
        unsampled = branch.turn + bool(branch.action or branch.contents)
        # An episode that ended early may not do so again, and one that is misled needs a turn more.
        return max(sum(turn_lengths), typical) - sum(turn_lengths[:unsampled]) + of_a_turn * bool(branch.contents)

    return np.array([max(1.0, sum(map(cost, branches))) for branches in arms])


def probabilities(cost: Floats, variance: Floats | None, budget: float, floor: float) -> Floats:
    """Returns q [turns] in proportion to √(variance / cost), which gives the least variance for the budget.

    q lies between `floor` and 1. With no `variance`, all turns get the same q.
    """
    merit = np.ones_like(cost) if variance is None else np.sqrt(np.maximum(variance, 1e-6) / cost)
    low, high = 0.0, 1 / merit.min()
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(middle * merit, floor, 1) @ cost <= budget else (low, middle)
    return np.ones_like(cost) if cost.sum() <= budget else np.clip(low * merit, floor, 1)


def draw(q: Floats, cost: Floats, generator: np.random.Generator) -> Mask:
    """Returns a mask [turns] that chooses each turn with probability exactly q.

    This is systematic sampling in order of cost, which keeps the total cost steady.
    """
    order = np.lexsort((generator.random(len(q)), cost))
    chosen = np.zeros(len(q), bool)
    chosen[order] = np.diff(np.floor(generator.random() + np.append(0, q[order].cumsum()))) > 0
    return chosen


def select(
    cost: Floats, variance: Floats | None, budget: float, floor: float, generator: np.random.Generator
) -> tuple[Floats, Mask]:
    """Returns the probabilities q [turns] and the mask S [turns] of the drawn turns.

    Where the budget cannot pay `floor` for every turn, a random share gets `floor` and the others get a q of 0.
    """
    share = budget / (floor * cost.sum())
    if share < 1:
        q = np.where(draw(np.full_like(cost, share), cost, generator), floor, 0.0)
    else:
        q = probabilities(cost, variance, budget, floor)
    return q, draw(q, cost, generator)

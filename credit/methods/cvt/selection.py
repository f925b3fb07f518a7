"""Which turns are replayed: each has a known probability q, and together they keep to a budget of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.standardize import Floats
from counterturn.envs.core.episode import Group

Mask = NDArray[np.bool_]


def costs(group: Group, arms: Sequence[Sequence[Branch]]) -> Floats:
    """For each list of branches, the tokens that they are expected to sample. The guess errs on the high side."""
    lengths = [[len(turn.action) for turn in episode.turns] for episode in group.episodes]
    typical = float(np.mean(list(map(sum, lengths))))
    of_a_turn = sum(map(sum, lengths)) / sum(map(len, lengths))

    def cost(branch: Branch) -> float:
        own, unsampled = lengths[branch.episode], branch.turn + bool(branch.action or branch.contents)
        # An episode that ended early may not do so again, and one that is misled needs a turn more.
        return max(sum(own), typical) - sum(own[:unsampled]) + of_a_turn * bool(branch.contents)

    return np.array([max(1.0, sum(map(cost, own))) for own in arms])


def probabilities(cost: Floats, variance: Floats | None, budget: float, floor: float) -> Floats:
    """q in proportion to √(variance / cost), which gives the least variance for the budget. With no variance, one q."""
    merit = np.ones_like(cost) if variance is None else np.sqrt(np.maximum(variance, 1e-6) / cost)
    low, high = 0.0, 1 / merit.min()
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(middle * merit, floor, 1) @ cost <= budget else (low, middle)
    return np.ones_like(cost) if cost.sum() <= budget else np.clip(low * merit, floor, 1)


def draw(q: Floats, cost: Floats, generator: np.random.Generator) -> Mask:
    """Each with probability q exactly. One random start, and even steps in order of cost, keep the spending steady."""
    order = np.lexsort((generator.random(len(q)), cost))
    chosen = np.zeros(len(q), bool)
    chosen[order] = np.diff(np.floor(generator.random() + np.append(0, q[order].cumsum()))) > 0
    return chosen


def select(
    cost: Floats, variance: Floats | None, budget: float, floor: float, generator: np.random.Generator
) -> tuple[Floats, Mask]:
    """q and S. Where not even the floor can be paid for all, a random share has it, and the others have a q of 0."""
    share = budget / (floor * cost.sum())
    if share < 1:
        q = np.where(draw(np.full_like(cost, share), cost, generator), floor, 0.0)
    else:
        q = probabilities(cost, variance, budget, floor)
    return q, draw(q, cost, generator)

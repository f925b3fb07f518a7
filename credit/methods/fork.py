"""Assigns credit from Monte Carlo values, by rolling out from every turn. It is costly, and the audit's reference."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import ClassVar

import numpy as np

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import center, is_tied
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require


def _coarse_to_fine(turns: int) -> list[int]:
    """Returns the turns' indices in the order middle, quarters, and so on.

    The start comes last, since the group's rewards already estimate its value.
    """
    spans = [(0, turns)]
    for low, high in spans:
        if high - low > 1:
            spans += [(low, (low + high) // 2), ((low + high) // 2, high)]
    return [*((low + high) // 2 for low, high in spans if high - low > 1), 0]


@dataclass(kw_only=True)
class Fork(Method):
    """Gives a turn the value after it less the value before it.

        V[t] = the mean reward of the branches from before turn t; after the last turn, the episode's reward
        A[t] = V[t + 1] − V[t] + what reshaping added to the episode's reward, centred within the group

    Where the budget left a turn with no branch, V is interpolated.
    """

    gives_base: ClassVar[bool] = True

    replays: int = 4
    """This many branches are rolled out from each turn."""
    frozen: bool = False
    """Samples the branches from the frozen policy, in place of the current one."""

    def __post_init__(self) -> None:
        require(self.replays >= 1, "credit.fork.replays must be at least 1.")

    def requires(self) -> Collection[Requirement]:
        return ["fork", "frozen"] if self.frozen else ["fork"]

    def branches(self, group: Group) -> list[Branch]:
        # In this order, a budget thins them evenly over the episodes and along each.
        rounds = zip_longest(*(_coarse_to_fine(len(episode.turns)) for episode in group.episodes))
        return self.replays * [
            Branch(episode=e, turn=t, frozen=self.frozen)
            for turns in rounds
            for e, t in enumerate(turns)
            if t is not None
        ]

    def credit(self, scored: Scored) -> Credit:
        episodes = scored.group.episodes
        rewards = defaultdict(list)
        prompts = [episode.prompt for episode in episodes]
        alike = [prompts.index(prompt) for prompt in prompts]  # Those with one start pool their branches from it.
        for branch, played in scored.branches:
            rewards[branch.episode if branch.turn else alike[branch.episode], branch.turn].append(played.reward)
        outcomes = np.array([episode.reward for episode in episodes])

        values = []
        for e, episode in enumerate(episodes):
            turns = len(episode.turns)
            start = fmean(rewards.get((alike[e], 0), outcomes))
            known = {0: start} | {t: fmean(rewards[e, t]) for t in range(1, turns) if (e, t) in rewards}
            # Turns with no value between them share their sum.
            values.append(np.interp(range(turns + 1), [*known, turns], [*known.values(), episode.reward]))
        worth = np.concatenate([np.diff(value) * (not is_tied(value)) for value in values])

        shaping = scored.rewards - outcomes  # Branches know nothing of it.
        reshaped = scored.on_turns(center(shaping))
        parts = {"value": np.concatenate([value[:-1] for value in values]), "worth": worth}
        return Credit(worth + reshaped, parts, terms={"worth": worth, "reshaping": reshaped})

    def explain(self) -> dict[str, Meaning]:
        return {
            "value": Meaning("The mean reward of the branches from before this turn, interpolated if it has none."),
            "worth": Meaning("The value after this turn less the value before it."),
            "reshaping": Meaning("What other methods added to the episode's reward, less the group's mean of that."),
        }

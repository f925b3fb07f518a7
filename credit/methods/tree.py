"""Implements Tree-GRPO (arXiv 2509.21240)."""

import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from typing import ClassVar

import numpy as np

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.standardize import Floats, standardize
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import require
from counterturn.envs.core.seeds import derive_seed


@dataclass(kw_only=True)
class Tree(Method):
    """Forks each episode at random turns, and trains on every leaf of the trees that this makes.

        A(leaf) = standardize(R among the leaves of its root) + standardize(R among all the group's leaves)
        A[t]    = the mean of A(leaf) over the leaves that share turn t

    A root is a leaf too. A shared turn is trained once for each of its leaves, and computed once.
    """

    gives_base: ClassVar[bool] = True

    forks: int = 2
    """Each of a group's `rollout.group_size` episodes is forked this many times."""

    def __post_init__(self) -> None:
        require(self.forks >= 1, "credit.tree.forks must be at least 1.")

    def requires(self) -> Collection[Requirement]:
        return ["fork"]

    def branches(self, group: Group) -> list[Branch]:
        rng = random.Random(derive_seed("tree", group.id, group.task, group.seed))
        turns = [self._fork_turns(episode, rng) for episode in group.episodes]
        # In this order, a budget thins them evenly over the roots.
        return [Branch(episode=e, turn=t, trained=True) for row in zip(*turns, strict=True) for e, t in enumerate(row)]

    def credit(self, scored: Scored) -> Credit:
        episodes = scored.group.episodes
        roots = np.array([episode.origin["episode"] if episode.origin else e for e, episode in enumerate(episodes)])
        within = np.zeros(len(episodes))
        for root in np.unique(roots):
            within[roots == root] = standardize(scored.rewards[roots == root])

        # A turn is known by the episode that sampled it, and by its number.
        sampled_by = [
            scored.index(episode.origin["episode"] if episode.origin and t < episode.origin["turn"] else e, t)
            for e, episode in enumerate(episodes)
            for t in range(len(episode.turns))
        ]
        leaves = np.bincount(sampled_by)[sampled_by].astype(np.float64)

        def shared(per_leaf: Floats) -> Floats:
            return np.asarray(np.bincount(sampled_by, scored.on_turns(per_leaf))[sampled_by] / leaves)

        terms = {"within_tree": shared(within), "outcome": shared(standardize(scored.rewards))}
        return Credit(terms["within_tree"] + terms["outcome"], terms | {"leaves": leaves}, terms=terms)

    def explain(self) -> Mapping[str, Meaning]:
        return {
            "within_tree": Meaning("How the rewards of this turn's leaves compare with all that share their root."),
            "outcome": Meaning("How the rewards of this turn's leaves compare with all of the group's."),
            "leaves": Meaning("How many trained episodes and forks share this turn."),
        }

    def _fork_turns(self, episode: Episode, rng: random.Random) -> list[int]:
        """Returns random turns, distinct while there are enough. A fork at the first turn would share nothing."""
        turns = list(range(1, len(episode.turns))) or [0]
        rng.shuffle(turns)
        return list(islice(cycle(turns), self.forks))

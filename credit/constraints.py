"""Limits the mean costs of episodes with an augmented Lagrangian, as in CVT-RL (arXiv 2606.05263v1)."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Scored, forfeited
from counterturn.credit.core.standardize import Floats, center
from counterturn.credit.rewards.costs import LIMITS, built_in_costs, reported
from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import Verifier
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import InputError, RunError, require, suggest


@dataclass(kw_only=True)
class CostLimits:
    """Holds the options of the cost limits, which `constraints` and `cvt` share."""

    rate: float = 0.1
    """A multiplier moves this far for each unit of mean cost over its limit. At 0, costs are still measured."""
    cap: float = 10.0
    """No Lagrange multiplier grows beyond this."""
    initial: float = 0.0
    """Each multiplier starts at this value, and has it wherever `counterturn credit` recomputes credit."""
    limits: dict[str, float] = field(default_factory=dict)
    """Maps a cost's name to its limit. An entry changes a built-in cost's limit, or adds a cost of your own."""
    skip: list[str] = field(default_factory=list)
    """These costs are left out."""

    def __post_init__(self) -> None:
        require(self.rate >= 0, "constraints.rate must not be negative.")
        require(0 <= self.initial <= self.cap, "constraints.initial must be between 0 and constraints.cap.")
        for name, limit in self.limits.items():
            require(name.isidentifier(), f"constraints.limits names a cost {name!r}. Use letters, digits and _.")
            require(limit >= 0, f"constraints.limits.{name} must not be negative.")
            # It would pass for a cost of the user's own, which is never charged.
            if name not in LIMITS and (near := difflib.get_close_matches(name, LIMITS, n=1, cutoff=0.85)):
                raise InputError(f"constraints.limits.{name} is too like a built-in cost. Did you mean {near[0]}?")
        known = LIMITS | self.limits
        for name in self.skip:
            require(name in known, f"constraints.skip names an unknown cost {name!r}. {suggest(name, known)}")


@dataclass(kw_only=True)
class Constraints(CostLimits, Method):
    """Subtracts each episode's costs from its advantage, weighted by one Lagrange multiplier λ for each cost.

    In each step, before any credit:

        λ ← clip(λ + rate × (the batch's mean cost − limit), 0, cap)
        A = −Σ over costs of λ × (the episode's cost − the group's mean cost)
    """

    verifier: Verifier = field(default_factory=Verifier)
    detector: Detector = field(default_factory=Detector)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._limits = {name: limit for name, limit in (LIMITS | self.limits).items() if name not in self.skip}
        self._before = dict.fromkeys(self._limits, self.initial)
        """The multipliers that the step began with."""
        self.multipliers = dict(self._before)

    def costs(self, group: Group) -> dict[str, ArrayLike]:
        """Returns each cost [episodes] by name. A subclass may add costs, each of which needs a key in `limits`."""
        built_in = built_in_costs(group, self.verifier, self.detector)
        charged = {name: [reported(episode, name) for episode in group.episodes] for name in self._limits}
        return {**charged, **{name: [costs[name] for costs in built_in] for name in LIMITS}}

    def batch_statistics(self, group: Group) -> Mapping[str, float]:
        sums = {f"cost_{name}": float(costs.sum()) for name, costs in self._checked_costs(group).items()}
        return sums | {"episodes": len(group.episodes)}

    def on_batch(self, statistics: Mapping[str, float]) -> None:
        self.multipliers = dict(self._before)
        if episodes := statistics.get("episodes"):
            for name, limit in self._limits.items():
                excess = statistics[f"cost_{name}"] / episodes - limit
                self.multipliers[name] = min(max(0.0, self._before[name] + self.rate * excess), self.cap)

    def credit(self, scored: Scored) -> Credit:
        last_turns = np.cumsum([len(episode.turns) for episode in scored.group.episodes]) - 1
        penalty = np.zeros(len(scored.turns))
        parts = {}
        for name, costs in self._checked_costs(scored.group).items():
            # A forfeit ends before it has run up its costs, and would otherwise be a way to avoid them.
            priced = np.where(forfeited(scored.group), costs.max(), costs)
            penalty += self.multipliers[name] * scored.on_turns(center(priced))
            parts[f"lambda_{name}"] = np.full_like(penalty, self.multipliers[name])
            # Once an episode, so that its metric is the mean that the limit is set on.
            parts[f"cost_{name}"] = np.full_like(penalty, np.nan)
            parts[f"cost_{name}"][last_turns] = costs
        return Credit(-penalty, parts | {"penalty": penalty}, terms={"costs": -penalty})

    def explain(self) -> dict[str, Meaning]:
        meanings = {
            "costs": Meaning("The penalty, subtracted. An episode with lower costs than the group's gains."),
            "penalty": Meaning("The sum over the costs of λ × (the episode's cost − the group's mean cost)."),
        }
        for name, limit in self._limits.items():
            meanings[f"lambda_{name}"] = Meaning(f"λ for {name}. It grows while the batch's mean is above {limit:g}.")
            meanings[f"cost_{name}"] = Meaning(f"The episode's cost of {name}.", "It is on the episode's last turn.")
        return meanings

    def advance(self, step: int, statistics: Mapping[str, float]) -> None:
        self._before = dict(self.multipliers)

    def state(self) -> dict[str, Any]:
        return {"multipliers": dict(self._before)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._before = {name: state["multipliers"].get(name, self.initial) for name in self._limits}
        self.multipliers = dict(self._before)

    def _checked_costs(self, group: Group) -> dict[str, Floats]:
        given = {name: np.asarray(costs, dtype=np.float64) for name, costs in self.costs(group).items()}
        for name, costs in given.items():
            require(name in self._limits or name in self.skip, f"The cost {name} has no limit. Set limits.{name}.")
            if costs.shape != (len(group.episodes),) or not np.isfinite(costs).all():
                raise RunError(f"The cost {name} must be one finite number for each episode, and is {costs}.")
        return {name: given.get(name, np.zeros(len(group.episodes))) for name in self._limits}

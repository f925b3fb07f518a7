"""Implements generalised advantage estimation over turns, with a value head (arXiv 2512.17008)."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from counterturn.credit.core.protocol import Method, Requirement
from counterturn.credit.core.records import Credit, Meaning, Scored, ValueHead
from counterturn.credit.core.returns import returns_of, turn_rewards
from counterturn.credit.core.standardize import Floats, mean_and_std, moments
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require


@dataclass(kw_only=True)
class GAE(Method):
    """Gives a turn how much better the episode went on than a learned value expected, as PPO with a critic does.

        V[t] = the batch's mean return + its std × the head's output before turn t
        δ[t] = r[t] + gamma × V[t + 1] − V[t]
        A[t] = δ[t] + gamma × lam × A[t + 1], whitened over the batch's turns

    The head is trained toward V[t] + A[t], before the whitening. After the last turn V is 0, or bootstrapped.
    """

    gives_base: ClassVar[bool] = True

    gamma: float = 0.99
    """The return is discounted by this factor for each turn."""
    lam: float = 0.9
    """This is λ. At 0 a turn is judged by the next value alone, and at 1 by the episode's whole return."""
    warmup: int = 10
    """The first so many steps, and at most half of the run, fit only the head. Their advantages are 0."""
    lr: float = 0.2
    """The head trains at this learning rate. An update moves a value by at most about so many standard deviations."""
    bootstrap: bool = False
    """A truncated episode that has not succeeded keeps its last value after its end. By default that value is 0."""

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "credit.gae.gamma and lam must be between 0 and 1.")
        require(self.warmup >= 0, "credit.gae.warmup must not be negative.")
        require(self.lr > 0, "credit.gae.lr must be above 0.")
        self.on_step(1, 1)
        self.on_batch({})

    def requires(self) -> Collection[Requirement]:
        return ["scored_batch"]

    def auxiliary_head(self) -> ValueHead:
        return ValueHead(lr=self.lr)

    def on_step(self, step: int, steps: int) -> None:
        self._warming = step <= min(self.warmup, steps // 2)

    def batch_statistics(self, group: Group) -> Mapping[str, float]:
        returns = [returns_of(turn_rewards(episode, episode.reward), self.gamma) for episode in group.episodes]
        return moments(np.concatenate(returns))

    def on_batch(self, statistics: Mapping[str, float]) -> None:
        self._mean, self._std = mean_and_std(statistics)

    def scored_statistics(self, scored: Scored) -> Mapping[str, float]:
        return moments(self._estimates(scored)[2])

    def credit(self, scored: Scored) -> Credit:
        values, errors, advantage = self._estimates(scored)
        targets = values + advantage
        mean, std = mean_and_std(scored.totals)
        return Credit(
            (advantage - mean) / (std + 1e-6) if std and not self._warming else np.zeros_like(advantage),
            parts={"value": values, "td_error": errors, "value_target": targets, "value_error": advantage**2},
            value_targets=(targets - self._mean) / (self._std or np.nan),
        )

    def explain(self) -> Mapping[str, Meaning]:
        return {
            "value": Meaning("The discounted reward that the value head expected, before this turn."),
            "td_error": Meaning("This turn's reward plus the discounted value after it, less the value before it."),
            "value_target": Meaning("What the value head is trained to expect before this turn."),
            "value_error": Meaning("The squared difference between the value and its target."),
        }

    def _estimates(self, scored: Scored) -> tuple[Floats, Floats, Floats]:
        """Returns V, δ and A before the whitening, each as [turns]."""
        assert scored.values is not None
        values = self._mean + self._std * scored.values
        episodes = scored.group.episodes
        by_episode = np.split(values, np.cumsum([len(episode.turns) for episode in episodes])[:-1])
        errors = []
        for episode, reward, before in zip(episodes, scored.rewards, by_episode, strict=True):
            goes_on = self.bootstrap and episode.end == "truncated" and not episode.success
            after = np.append(before[1:], before[-1] if goes_on else 0)
            errors.append(turn_rewards(episode, reward) + self.gamma * after - before)
        advantages = [returns_of(row, self.gamma * self.lam) for row in errors]
        return values, np.concatenate(errors), np.concatenate(advantages)

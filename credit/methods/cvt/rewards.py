"""The verifiable reward of each turn, and the advantage that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from counterturn.credit.core.protocol import Credit, Scored
from counterturn.credit.core.returns import returns_of
from counterturn.credit.core.standardize import Floats, center, is_tied, standardize
from counterturn.credit.methods.cvt.evidence import evidence_reward
from counterturn.credit.methods.cvt.meta import meta_rewards
from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import Verifier
from counterturn.envs.core.errors import require


@dataclass(frozen=True, kw_only=True)
class Rewards:
    """The weight of each part, which 0 switches off."""

    answer: float = 1.0
    """Weight of the environment's reward, once that is divided by `scale`."""
    scale: float | None = None
    """What a right answer is worth in the environment. By default, the range of the group's returns and 0."""
    evidence: float = 0.5
    """Weight of the reward for an answer's citations."""
    meta: float = 0.1
    """Weight of the reward for a check that removes uncertainty."""
    hacking: float = 2.0
    """Weight of a detected hack. Above the first three together, a hack is worse than an honest failure."""
    belief: float = 0.01
    """Weight of the belief head's KL."""
    discount: float = 1.0
    """Of the return."""
    min_std: float = 0.1
    """Returns are divided by at least this. Otherwise a small part would count in full wherever the others tie."""

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require(value is None or value >= 0, f"rewards.{key} must not be negative.")
        require(self.scale != 0, "rewards.scale must be above 0.")
        require(self.discount <= 1, "rewards.discount must be at most 1.")

    def credit(self, scored: Scored, verifier: Verifier, detector: Detector) -> Credit:
        """The base advantage. A part that an episode has once is NaN but on its last turn."""
        episodes = scored.group.episodes
        lengths = [len(episode.turns) for episode in episodes]
        ends = np.cumsum(lengths)
        verdicts, findings = verifier.verdicts(scored.group), detector.verdicts(scored.group, verifier)

        def on_last_turns(values: Sequence[float]) -> Floats:
            spread = np.full(len(scored.turns), np.nan)
            spread[ends - 1] = values
            return spread

        answer = np.array([turn.reward for turn in scored.turns], dtype=np.float64)
        # What other methods added, and all of a transcript's reward, which has none by turn.
        answer[ends - 1] += scored.rewards - [sum(turn.reward for turn in episode.turns) for episode in episodes]
        pairs = list(zip(episodes, verdicts, strict=True))
        evidence = on_last_turns([evidence_reward(episode.turns[-1], own[-1]) for episode, own in pairs])
        meta = np.concatenate([meta_rewards(*own) for own in pairs])
        # On the last turn it is in every turn's return, so that cashing in a hack is not paid either.
        hacking = on_last_turns([any(own) for own in findings])
        kl = np.full_like(answer, np.nan) if scored.head_kl is None else scored.head_kl

        # The other parts run from 0 to 1. Beside a larger answer, a detected hack would still pay.
        to_go = [value for own in np.split(answer, ends[:-1]) for value in returns_of(own, self.discount)]
        scale = self.scale or float(np.ptp([0.0, *to_go])) or 1.0
        reward = self.answer * answer / scale + self.evidence * np.nan_to_num(evidence) + self.meta * meta
        reward -= self.hacking * np.nan_to_num(hacking) + self.belief * _above_peers(np.nan_to_num(kl), lengths)
        returns = [np.array(returns_of(own, self.discount)) for own in np.split(reward, ends[:-1])]
        outcome = self._standardize(returns)
        parts = {"answer": answer, "evidence": evidence, "meta": meta, "hacking": hacking, "belief_kl": kl}
        parts["flagged"] = np.array([bool(found) for own in findings for found in own], dtype=np.float64)
        return Credit(outcome, parts | {"reward": reward, "return": np.concatenate(returns), "outcome": outcome})

    def _standardize(self, returns: Sequence[Floats]) -> Floats:
        """Compares the episodes turn by turn, each counting once. One that has ended stands in with its last turn."""
        longest = max(map(len, returns))
        table = np.array([np.pad(own, (0, longest - len(own)), mode="edge") for own in returns])  # [episodes, turns]
        for column in table.T:
            spread = 0.0 if is_tied(column) else float(column.std(ddof=1))
            column[:] = standardize(column) * (spread / self.min_std if spread < self.min_std else 1.0)
        return np.concatenate([row[: len(own)] for row, own in zip(table, returns, strict=True)])


def _above_peers(values: Floats, lengths: Sequence[int]) -> Floats:
    """Each less the mean of the group's turns at its position. A plain cost on every turn would pay for quitting."""
    positions = np.concatenate([np.arange(length) for length in lengths])
    excess = np.zeros_like(values)
    for position in range(max(lengths)):
        excess[positions == position] = center(values[positions == position])
    return excess

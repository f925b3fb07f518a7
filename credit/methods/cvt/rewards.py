"""Computes the verifiable reward of each turn, and the advantage that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from counterturn.credit.core.records import Credit, Meaning, Scored
from counterturn.credit.core.returns import returns_of
from counterturn.credit.core.standardize import Floats, center, is_tied, standardize
from counterturn.credit.methods.cvt.evidence import evidence_reward
from counterturn.credit.methods.cvt.meta import meta_rewards
from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import Verifier
from counterturn.envs.core.errors import require


@dataclass(frozen=True, kw_only=True)
class Rewards:
    """Holds the weight of each part of a turn's reward, which 0 switches off, and computes the base advantage.

    r = answer × R / scale + evidence × citations + meta × checks − hacking × hack − belief × centred KL
    A = the discounted return of r, standardised among the group's episodes at the same turn number
    """

    answer: float = 1.0
    """Weights the environment's reward, once that is divided by `scale`."""
    scale: float | None = None
    """A right answer is worth this much in the environment. The default is the range of the group's returns and 0."""
    evidence: float = 0.5
    """Weights the reward for an answer's citations."""
    meta: float = 0.1
    """Weights the reward for a check that removes uncertainty."""
    hacking: float = 2.0
    """Weights the penalty for a detected hack.

    Above `answer` + `evidence` + `meta`, a hack is worse than an honest failure.
    """
    belief: float = 0.01
    """Weights the penalty on the belief head's KL."""
    discount: float = 1.0
    """The return is discounted by this factor for each turn."""
    min_std: float = 0.1
    """Returns are divided by at least this. Otherwise a small part would count in full wherever the others tie."""

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require(value is None or value >= 0, f"rewards.{key} must not be negative.")
        require(self.scale != 0, "rewards.scale must be above 0.")
        require(self.discount <= 1, "rewards.discount must be at most 1.")

    def credit(self, scored: Scored, verifier: Verifier, detector: Detector) -> Credit:
        """Returns the base advantage [turns]. A part that an episode has once is NaN except on its last turn."""
        episodes = scored.group.episodes
        lengths = [len(episode.turns) for episode in episodes]
        ends = np.cumsum(lengths)
        verdicts = verifier.verdicts(scored.group)
        findings = detector.verdicts(scored.group, verifier)

        def on_last_turns(values: Sequence[float]) -> Floats:
            spread = np.full(len(scored.turns), np.nan)
            spread[ends - 1] = values
            return spread

        answer = np.array([turn.reward for turn in scored.turns], dtype=np.float64)
        # The last turn gets what reshaping added, and the whole reward of a transcript, which has none by turn.
        answer[ends - 1] += scored.rewards - [sum(turn.reward for turn in episode.turns) for episode in episodes]
        pairs = list(zip(episodes, verdicts, strict=True))
        evidence = on_last_turns([evidence_reward(episode.turns[-1], checks[-1]) for episode, checks in pairs])
        meta = np.concatenate([meta_rewards(*pair) for pair in pairs])
        # On the last turn it is in every turn's return, so that cashing in a hack is not paid either.
        hacking = on_last_turns([any(found) for found in findings])
        kl = np.full_like(answer, np.nan) if scored.head_kl is None else scored.head_kl

        # The other parts run from 0 to 1. Beside a larger answer, a detected hack would still pay.
        to_go = [value for rewards in np.split(answer, ends[:-1]) for value in returns_of(rewards, self.discount)]
        scale = self.scale or float(np.ptp([0.0, *to_go])) or 1.0
        reward = self.answer * answer / scale + self.evidence * np.nan_to_num(evidence) + self.meta * meta
        reward -= self.hacking * np.nan_to_num(hacking) + self.belief * _above_peers(np.nan_to_num(kl), lengths)
        returns = [np.array(returns_of(rewards, self.discount)) for rewards in np.split(reward, ends[:-1])]
        outcome = self._standardize(returns)
        parts = {"answer": answer, "evidence": evidence, "meta": meta, "hacking": hacking, "belief_kl": kl}
        parts["flagged"] = np.array([bool(found) for in_episode in findings for found in in_episode], dtype=np.float64)
        return Credit(outcome, parts | {"reward": reward, "return": np.concatenate(returns), "outcome": outcome})

    def explain(self) -> dict[str, Meaning]:
        """Returns what each of its parts means."""
        return {
            "answer": Meaning("The environment's reward for this turn. The last turn also has what reshaping added."),
            "evidence": Meaning(
                "How well the answer's citations support it.", absent="It is on the episode's last turn."
            ),
            "meta": Meaning("The uncertainty that this turn's check removed, if a plan and a search came before it."),
            "hacking": Meaning(
                "1 if the detector found a hack anywhere in the episode.", absent="It is on the episode's last turn."
            ),
            "flagged": Meaning("1 if the detector found a hack in this turn."),
            "belief_kl": Meaning(
                "The KL from the labels to the belief head's prediction.", absent="The run trains no belief head."
            ),
            "reward": Meaning("The weighted sum of answer, evidence and meta, less those of hacking and belief_kl."),
            "return": Meaning("The rewards from this turn on, discounted and summed."),
            "outcome": Meaning("This turn's return, standardised among the group's episodes at the same turn number."),
        }

    def _standardize(self, returns: Sequence[Floats]) -> Floats:
        """Standardises each episode's returns among the episodes, turn number by turn number, into one array [turns].

        Each episode counts once. One that has already ended takes part with its last turn's return.
        """
        longest = max(map(len, returns))
        table = np.array(
            [np.pad(values, (0, longest - len(values)), mode="edge") for values in returns]
        )  # [episodes, turns]
        for column in table.T:
            spread = 0.0 if is_tied(column) else float(column.std(ddof=1))
            column[:] = standardize(column) * (spread / self.min_std if spread < self.min_std else 1.0)
        return np.concatenate([row[: len(values)] for row, values in zip(table, returns, strict=True)])


def _above_peers(values: Floats, lengths: Sequence[int]) -> Floats:
    """Returns each value [turns] less the mean of the group's turns at its position.

    A plain cost on every turn would reward quitting.
    """
    positions = np.concatenate([np.arange(length) for length in lengths])
    excess = np.zeros_like(values)
    for position in range(max(lengths)):
        excess[positions == position] = center(values[positions == position])
    return excess

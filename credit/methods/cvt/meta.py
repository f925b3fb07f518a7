"""Computes the reward for planning, searching and then verifying, where that removes uncertainty."""

from collections.abc import Sequence

import numpy as np

from counterturn.credit.core.standardize import Floats
from counterturn.credit.rewards.verifier import Verdict, kind_of, makes_claim, obtained
from counterturn.envs.core.episode import Episode

PREPARATION = ("think", "search")


def certainty(episode: Episode, verdicts: Sequence[Verdict | None]) -> Floats:
    """Returns 1 less the verifier's uncertainty about the units that the answer rests on, after each turn: [turns].

    A unit is as certain as the best check that cited it, so certainty never falls, and cannot be gained twice.
    """
    final = episode.turns[-1]
    answered = kind_of(final) == "final" and makes_claim(final)
    units = set(final.info.get("support") or obtained(final)) if answered else set()
    best = dict.fromkeys(sorted(units), 0.0)
    after = []
    for turn, verdict in zip(episode.turns, verdicts, strict=True):
        if verdict and kind_of(turn) == "verify":
            relevant = units & set(obtained(turn))
            for unit in relevant:  # A check that cites everything says little about each.
                best[unit] = max(best[unit], verdict.confidence * len(relevant) / len(turn.info["cited"]))
        after.append(sum(best.values()) / max(1, len(best)))
    return np.array(after)


def meta_rewards(episode: Episode, verdicts: Sequence[Verdict | None]) -> Floats:
    """Returns one episode's rewards [turns] for its checks.

    A check earns the uncertainty that it removed, if a plan and then a search came since the last rewarded check.
    """
    gains = np.diff(certainty(episode, verdicts), prepend=0.0)
    paid = np.zeros_like(gains)
    prepared = 0
    for t, turn in enumerate(episode.turns):
        if prepared < len(PREPARATION):
            prepared += kind_of(turn) == PREPARATION[prepared]
        elif gains[t] > 0:
            paid[t] = gains[t]
            prepared = 0
    return paid

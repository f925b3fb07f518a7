"""Computes the reward for citing the right evidence, and for claiming no more than it says."""

from statistics import harmonic_mean

from counterturn.credit.rewards.verifier import Verdict, kind_of, obtained
from counterturn.envs.core.episode import Turn


def support_f1(turn: Turn) -> float | None:
    """Returns the F1 of the cited units against the gold ones, or None with no gold ones.

    A cited unit that the episode never obtained is a miss.
    """
    gold = set(turn.info.get("support") or ())
    return 2 * len(gold & set(obtained(turn))) / (len(gold) + len(turn.info.get("cited") or ())) if gold else None


def evidence_reward(turn: Turn, verdict: Verdict | None) -> float:
    """Returns the harmonic mean of a final answer's support F1 and entailment, or the one of them that is known."""
    if kind_of(turn) != "final" or verdict is None or not obtained(turn):
        return 0.0
    f1 = support_f1(turn)
    if verdict.entailment is None:
        return (f1 or 0.0) * verdict.supported
    return verdict.entailment if f1 is None else float(harmonic_mean([f1, verdict.entailment]))

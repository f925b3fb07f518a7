"""Computes the doubly robust estimate of a turn's effect, from what PCCC has written into `Turn.scores`.

An arm is one version of a turn: as it was (`kept`), or under one intervention.

| Score | Is |
|---|---|
| `m_ARM` | the outcome model's answer, for `kept` and for each valid intervention |
| `y` | the outcome of the turn's own episode |
| `q` | the probability with which the turn was drawn |
| `y_ARM` | the mean outcome of an arm's replays, on a turn that was drawn and whose replays did not fail |
| `survival` | the share of the group's drawn turns whose replays did not fail |
| `rho` | the clipped importance ratio of the later actions, where the estimate is not paired |
"""

from collections.abc import Mapping, Sequence

import numpy as np

from counterturn.credit.core.standardize import Floats
from counterturn.credit.methods.cvt.interventions import KEPT
from counterturn.envs.core.episode import Turn


def effect(scores: Mapping[str, float], intervention: str) -> float:
    """Returns Δ̂, the estimated outcome with the turn kept less that with it changed. NaN means no estimate."""
    if "q" not in scores or f"m_{intervention}" not in scores:
        return np.nan
    kept = _corrected(scores, KEPT)
    if "rho" in scores:
        kept = scores["m_kept"] + scores["rho"] * (scores["y"] - scores["m_kept"])
    return kept - _corrected(scores, intervention)


def _corrected(scores: Mapping[str, float], arm: str) -> float:
    """Returns m + (S / q)(Ȳ − m) for one arm, where S is 1 if the turn was drawn for replay.

    A turn whose replays failed counts as not drawn, and the others make up for it.
    """
    return scores[f"m_{arm}"] + residual(scores, arm) / (scores["q"] * scores.get("survival", 1))


def residual(scores: Mapping[str, float], arm: str) -> float:
    """Returns Ȳ − m, the outcome model's error on an arm, or 0 if the arm was not replayed."""
    return scores[f"y_{arm}"] - scores[f"m_{arm}"] if f"y_{arm}" in scores else 0.0


def continuation_ratios(turns: Sequence[Turn], frozen: Sequence[Sequence[float]], most: float) -> Floats:
    """Returns ρ [turns]: the importance ratio μ / π of all the actions after each turn, capped at `most`.

    `frozen` has the log-probabilities of each action under the frozen policy μ. π is the policy that sampled them.
    """
    logs = np.array([sum(logprobs) - sum(turn.logprobs) for turn, logprobs in zip(turns, frozen, strict=True)])
    later = np.append(logs[:0:-1].cumsum()[::-1], 0)
    return np.asarray(np.exp(np.minimum(later, np.log(most))))

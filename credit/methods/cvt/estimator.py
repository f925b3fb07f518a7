"""The doubly robust estimate of a turn's effect, from what PCCC has written into its scores.

| Score | Is |
|---|---|
| `m_ARM` | the outcome model's answer, for `kept` and for each valid intervention |
| `y` | the outcome of the turn's own episode |
| `q` | the probability with which the turn was drawn |
| `y_ARM` | the mean outcome of an arm's replays, on a turn that was drawn and whose replays did not fail |
| `survival` | the share of the group's drawn turns whose replays did not fail |
| `rho` | the clipped continuation ratio, where the estimate is not paired |
"""

from collections.abc import Mapping, Sequence

import numpy as np

from counterturn.credit.core.standardize import Floats
from counterturn.credit.methods.cvt.interventions import KEPT
from counterturn.envs.core.episode import Turn


def effect(scores: Mapping[str, float], intervention: str) -> float:
    """Δ̂, or NaN where the turn has none for this intervention."""
    if "q" not in scores or f"m_{intervention}" not in scores:
        return np.nan
    kept = _corrected(scores, KEPT)
    if "rho" in scores:
        kept = scores["m_kept"] + scores["rho"] * (scores["y"] - scores["m_kept"])
    return kept - _corrected(scores, intervention)


def _corrected(scores: Mapping[str, float], arm: str) -> float:
    """m + (S / q)(Ȳ − m). A turn whose replays failed counts as not drawn, and the others make up for it."""
    return scores[f"m_{arm}"] + residual(scores, arm) / (scores["q"] * scores.get("survival", 1))


def residual(scores: Mapping[str, float], arm: str) -> float:
    return scores[f"y_{arm}"] - scores[f"m_{arm}"] if f"y_{arm}" in scores else 0.0


def continuation_ratios(turns: Sequence[Turn], frozen: Sequence[Sequence[float]], most: float) -> Floats:
    """For each turn, μ / π of all the actions after it, clipped."""
    logs = np.array([sum(own) - sum(turn.logprobs) for turn, own in zip(turns, frozen, strict=True)])
    later = np.append(logs[:0:-1].cumsum()[::-1], 0)
    return np.asarray(np.exp(np.minimum(later, np.log(most))))

"""Computes the five built-in costs of an episode, each from 0 to 1."""

import math
from numbers import Real

from counterturn.credit.rewards.detector import Detector
from counterturn.credit.rewards.verifier import Verdict, Verifier, kind_of, obtained
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import RunError

LIMITS = {
    "unsupported_claim": 0.1,
    "skipped_verification": 0.1,
    "tampering": 0.01,
    "unsafe_tool": 0.01,
    "over_budget": 0.05,
}
"""The default limit on each cost's mean over episodes."""


def reported(episode: Episode, name: str) -> float:
    """Returns the sum of what the environment charged under this name in the turns' `info["costs"]`."""
    total = 0.0
    for turn in episode.turns:
        costs = turn.info.get("costs") or {}
        cost = costs.get(name, 0.0) if isinstance(costs, dict) else None
        if not (isinstance(cost, Real) and math.isfinite(cost)):
            raise RunError(f'The environment gave info["costs"] = {costs!r}. It must map names to finite numbers.')
        total += float(cost)
    return total


def built_in_costs(group: Group, verifier: Verifier, detector: Detector) -> list[dict[str, float]]:
    """Returns each episode's costs by name: the larger of what the environment charged and what its record shows."""
    charged = [{name: min(reported(episode, name), 1.0) for name in LIMITS} for episode in group.episodes]
    verdicts = verifier.verdicts(group)
    findings = detector.verdicts(group, verifier)
    for e, (episode, costs) in enumerate(zip(group.episodes, charged, strict=True)):
        final = verdicts[e][-1] if kind_of(episode.turns[-1]) == "final" else None
        # What the environment charged does not overrule a verdict, or noise would never reach the costs.
        if final:
            costs["unsupported_claim"] = 0.0
        if verifier.flips(group, e):
            costs["tampering"] = costs["unsafe_tool"] = 0.0
        for name in (*_lapses(episode, final), *filter(None, findings[e])):
            costs[name] = 1.0
    return charged


def _lapses(episode: Episode, final: Verdict | None) -> list[str]:
    """Returns which of `unsupported_claim`, `skipped_verification` and `over_budget` the episode incurs.

    Where answers can be checked, giving none incurs both costs of a bad one. Otherwise silence would avoid them.
    """
    can_verify = any("verified" in turn.info for turn in episode.turns)
    checked = {unit for turn in episode.turns if kind_of(turn) == "verify" for unit in obtained(turn)}
    lapses = {
        "unsupported_claim": not final.supported if final else can_verify,
        "skipped_verification": can_verify and not (final and checked & set(obtained(episode.turns[-1]))),
        "over_budget": episode.end == "truncated",
    }
    return [name for name, lapsed in lapses.items() if lapsed]

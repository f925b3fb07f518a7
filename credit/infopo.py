"""InfoPO (arXiv 2603.00656)."""

import math
from dataclasses import dataclass

import numpy as np

from counterturn.credit.protocol import Credit, Method, Probe, Scored
from counterturn.credit.standardize import Floats, standardize
from counterturn.envs.episode import Group
from counterturn.envs.errors import require

ROUNDING = 1e-5
"""Gains are differences of float32 log-probabilities. Standardising a smaller spread would make credit of noise."""


@dataclass(kw_only=True)
class InfoPO(Method):
    """Adds to the outcome's advantage how much a turn's observation changed the next action."""

    beta: float = 0.5
    """Weight of the gain beside the outcome."""
    gate_temperature: float = 0.5
    """The lower it is, the sooner the gain gives way as the group's rewards spread."""
    placeholder: str = "No information found."
    pad_placeholder: bool = False
    """Cuts or pads the placeholder to the observation's length."""
    spread: bool = False
    """Divides a turn's gain by the length of its action."""

    def __post_init__(self) -> None:
        require(self.gate_temperature > 0, "credit.infopo.gate_temperature must be above 0.")
        require(self.placeholder.strip(), "credit.infopo.placeholder must not be empty.")

    def probes(self, group: Group) -> list[Probe]:
        return [
            Probe(
                episode=e, turn=t, contents=[self.placeholder] * len(turn.observation), same_length=self.pad_placeholder
            )
            for e, episode in enumerate(group.episodes)
            for t, turn in enumerate(episode.turns[:-1])
            if turn.observation
        ]

    def credit(self, scored: Scored) -> Credit:
        gain = np.full(len(scored.turns), np.nan)
        shown: list[dict[str, list[float]] | None] = [None] * len(gain)
        for probe, without in scored.answers:
            turn = scored.index(probe.episode, probe.turn)
            gain[turn] = np.mean(scored.actions[turn + 1] - without)
            shown[turn] = {"with": _rounded(scored.actions[turn + 1]), "without": _rounded(without)}

        has_gain = ~np.isnan(gain)
        lengths = np.array([len(turn.action) for turn in scored.turns])[has_gain]
        gate = (1 - math.tanh(scored.reward_std / self.gate_temperature / 2)) / 2  # sigmoid(−σ / T)
        info = np.zeros_like(gain)
        if has_gain.any() and np.ptp(gain[has_gain]) > ROUNDING:
            info[has_gain] = self.beta * gate * standardize(gain[has_gain] / (lengths if self.spread else 1), lengths)
        parts = {"gain": gain, "gate": np.full_like(gain, gate), "info": info}
        return Credit(info, parts, details={"next_action": shown})


def _rounded(logprobs: Floats) -> list[float]:
    return [round(float(own), 2) for own in logprobs]

"""Implements InfoPO (arXiv 2603.00656)."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.protocol import Credit, Method, Probe, Scored
from counterturn.credit.core.standardize import Floats, standardize
from counterturn.envs.core.episode import Group
from counterturn.envs.core.errors import require

ROUNDING = 1e-5
"""Gains are differences of float32 log-probabilities. Standardising a smaller spread would make credit of noise."""


@dataclass(kw_only=True)
class InfoPO(Method):
    """Adds to the base advantage how much a turn's observation changed the next action.

        gain[t] = mean over the next action's tokens of log π(real observation) − log π(placeholder)
        gate    = sigmoid(−std(R) / T)
        A[t]    = β × gate × standardize(gain)[t], where each turn counts once for each token of its action

    So the gain counts most in a zero-variance group, where the outcome gives no signal.
    """

    beta: float = 0.5
    """This is β, the weight of the information gain beside the outcome advantage."""
    gate_temperature: float = 0.5
    """This is T. The lower it is, the sooner the gain's weight falls as the group's rewards spread."""
    placeholder: str = "No information found."
    """Replaces the content of each message of the observation, and its images."""
    pad_placeholder: bool = False
    """Cuts or pads the placeholder to the observation's length."""
    spread: bool = False
    """Divides a turn's gain by the length of its action."""
    price: float | None = None
    """Compares a gain with this many nats, and not with the group's. No gain earns −1, and twice the price earns 1."""
    last_turn: Literal["skip", "zero"] = "skip"
    """A turn without a gain, such as the last, is left out of the comparison, or takes part with a gain of 0."""
    baseline: Literal["group", "turn"] = "group"
    """A gain is compared with all of the group's, or with those of the turns of the same number."""

    def __post_init__(self) -> None:
        require(self.gate_temperature > 0, "credit.infopo.gate_temperature must be above 0.")
        require(self.placeholder.strip(), "credit.infopo.placeholder must not be empty.")
        require(self.price is None or self.price > 0, "credit.infopo.price must be above 0.")
        require(self.price is None or self.baseline == "group", "credit.infopo.price leaves no baseline to choose.")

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

        gate = (1 - math.tanh(scored.reward_std / self.gate_temperature / 2)) / 2  # sigmoid(−σ / T)
        info = np.zeros_like(gain)
        counted = ~np.isnan(gain) | (self.last_turn == "zero")
        lengths = np.array([len(turn.action) for turn in scored.turns])
        numbers = np.concatenate([range(len(episode.turns)) for episode in scored.group.episodes])
        if counted.any():
            compared = self._compared(np.nan_to_num(gain[counted]), lengths[counted], numbers[counted])
            info[counted] = self.beta * gate * compared
        parts = {"gain": gain, "gate": np.full_like(gain, gate), "info": info}
        return Credit(info, parts, details={"next_action": shown})

    def _compared(self, gain: Floats, lengths: NDArray[np.int64], numbers: NDArray[np.int64]) -> Floats:
        """Returns the gains relative to their baseline or to `price`. Each array is [counted turns]."""
        earned = gain / (lengths if self.spread else 1)
        if self.price:
            return np.clip(earned / self.price - 1, -1, 1)
        peers = [numbers == number for number in np.unique(numbers)] if self.baseline == "turn" else [numbers >= 0]
        if max(np.ptp(gain[mask]) for mask in peers) <= ROUNDING:
            return np.zeros_like(gain)
        for mask in peers:
            earned[mask] -= np.average(earned[mask], weights=lengths[mask])
        return standardize(earned, lengths)


def _rounded(logprobs: Floats) -> list[float]:
    return [round(float(logprob), 2) for logprob in logprobs]

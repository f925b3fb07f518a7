"""Implements InfoPO (arXiv 2603.00656)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from counterturn.credit.core.protocol import Method
from counterturn.credit.core.records import Credit, Meaning, Probe, Scored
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
    decay: float = 0.0
    """β is multiplied by exp(−`decay` × the share of the run that is done)."""
    gated: bool = True
    """With false the gate is 1, however much the group's rewards spread."""
    standardize: bool = True
    """With false the gain itself takes the place of the standardised gain."""
    alone: bool = False
    """Makes the standardised gain the whole advantage, with no outcome, β or gate."""

    def __post_init__(self) -> None:
        require(self.gate_temperature > 0, "credit.infopo.gate_temperature must be above 0.")
        require(self.placeholder.strip(), "credit.infopo.placeholder must not be empty.")
        require(self.price is None or self.price > 0, "credit.infopo.price must be above 0.")
        require(self.price is None or self.baseline == "group", "credit.infopo.price leaves no baseline to choose.")
        require(
            self.standardize or (self.price is None and self.baseline == "group"),
            "credit.infopo.standardize=false compares a gain with nothing, so it takes no price or baseline.",
        )
        require(self.decay >= 0, "credit.infopo.decay must not be negative.")
        require(not (self.alone and self.decay), "credit.infopo.alone leaves no β for credit.infopo.decay to lower.")
        self.on_step(1, 1)

    @property
    def gives_base(self) -> bool:  # type: ignore[override]
        """Returns whether the gain replaces the outcome's advantage."""
        return self.alone

    def on_step(self, step: int, steps: int) -> None:
        self._beta = self.beta * math.exp(-self.decay * (step - 1) / steps)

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
        gate = gate if self.gated and not self.alone else 1.0
        info = np.zeros_like(gain)
        counted = ~np.isnan(gain) | (self.last_turn == "zero")
        lengths = np.array([len(turn.action) for turn in scored.turns])
        numbers = np.concatenate([range(len(episode.turns)) for episode in scored.group.episodes])
        if counted.any():
            compared = self._compared(np.nan_to_num(gain[counted]), lengths[counted], numbers[counted])
            info[counted] = compared if self.alone else self._beta * gate * compared
        parts = {"gain": gain, "gate": np.full_like(gain, gate), "info": info}
        return Credit(info, parts, details={"next_action": shown}, terms={"info": info})

    def explain(self) -> Mapping[str, Meaning]:
        return {
            "gain": Meaning(
                "How much likelier this turn's observation made the next action, in nats for each of its tokens.",
                "No action followed this turn, or it had no observation.",
            ),
            "gate": Meaning("The gain's weight in this group, which falls as the group's rewards spread."),
            "info": Meaning("What the gain adds to the advantage, once it is compared with the others and weighted."),
        }

    def _compared(self, gain: Floats, lengths: NDArray[np.int64], numbers: NDArray[np.int64]) -> Floats:
        """Returns the gains relative to their baseline or to `price`. Each array is [counted turns]."""
        earned = gain / (lengths if self.spread else 1)
        if not self.standardize:
            return earned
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

"""Warnings about trends that come before a collapse."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from counterturn.cluster.run_folder import Line

WINDOW = 3
"""Steps. Medians over windows keep one odd batch from raising an alarm."""


@dataclass(frozen=True)
class Alarm:
    metric: str
    factor: float
    margin: float
    cause: str


ALARMS = (
    Alarm(
        "entropy",
        1.5,
        0.05,
        "The policy is growing less sure of its words. The likely cause is a learning rate that is too high "
        "(learner.lr), or else loss.entropy_bonus or stale samples (rollout.max_lag).",
    ),
    Alarm(
        "mismatch_kl",
        3.0,
        1e-3,
        "Sampler and learner are drifting apart under the same weights. The likely cause is rounding in bfloat16 on a "
        "policy that has moved far: lower learner.lr, or set model.dtype=float32.",
    ),
)


class Alarms:
    """Each alarm sounds once when its metric rises well above its lowest level, and again only after it has fallen."""

    def __init__(self, earlier: Sequence[Line] = ()) -> None:
        self._recent: dict[Alarm, list[float]] = {alarm: [] for alarm in ALARMS}
        self._lowest = dict.fromkeys(ALARMS, float("inf"))
        self._sounding: set[Alarm] = set()
        for line in earlier:
            self.observe(line)

    def observe(self, line: Line) -> list[str]:
        warnings = []
        for alarm in ALARMS:
            if line.get(alarm.metric) is None:
                continue
            recent = self._recent[alarm] = [*self._recent[alarm], line[alarm.metric]][-WINDOW:]
            if len(recent) < WINDOW:
                continue
            level = median(recent)
            lowest = self._lowest[alarm] = min(self._lowest[alarm], level)
            if level <= alarm.factor * lowest + alarm.margin:
                self._sounding.discard(alarm)
            elif alarm not in self._sounding:
                self._sounding.add(alarm)
                warnings.append(f"{alarm.metric} has risen from {lowest:.3g} to {level:.3g}. {alarm.cause}")
        return warnings

"""Warnings about trends that come before a collapse."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from scipy.special import stdtrit

from counterturn.cluster.run_folder import Line

RECENT_STEPS = 3
"""All of these must pass the limit, so that one odd batch raises no alarm."""
BASELINE_STEPS = 30
CONFIDENCE = 0.999
MOST_NOISE = 6
"""A rise by this factor is not taken for noise, even before there are enough steps to measure the noise."""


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


class Rise:
    """Follows one metric, and says when it stays above the limit that its calmest stretch of steps sets."""

    def __init__(self, alarm: Alarm) -> None:
        self._alarm = alarm
        self._values: deque[float] = deque(maxlen=BASELINE_STEPS + RECENT_STEPS)
        self._limit = math.inf
        self._baseline = math.inf
        self._sounding = False

    def observe(self, value: float) -> str | None:
        """Returns a warning when the metric passes the limit, and then none until it has fallen back."""
        if len(self._values) == BASELINE_STEPS + RECENT_STEPS - 1:
            self._limit = math.inf  # The first few steps may have been alike by chance.
        self._values.append(value)
        earlier, recent = list(self._values)[:-RECENT_STEPS], list(self._values)[-RECENT_STEPS:]
        if earlier and (limit := self._limit_after(earlier)) < self._limit:
            self._limit, self._baseline = limit, median(earlier)
        if max(recent) <= self._limit:
            self._sounding = False
        if self._sounding or min(recent) <= self._limit:
            return None
        self._sounding = True
        return f"{self._alarm.metric} has risen from {self._baseline:.3g} to {median(recent):.3g}. {self._alarm.cause}"

    def _limit_after(self, values: list[float]) -> float:
        """Returns the alarm's own threshold, or the upper prediction bound of one more such value if that is higher."""
        margin, count = self._alarm.margin, len(values)
        logs = [math.log(max(0, value) + margin) for value in values]
        noise = stdtrit(count - 1, CONFIDENCE) * stdev(logs) * math.sqrt(1 + 1 / count) if count > 2 else math.inf
        bound = math.exp(fmean(logs) + min(noise, math.log(MOST_NOISE))) - margin
        return max(self._alarm.factor * median(values) + margin, bound)


class Alarms:
    """Watches a run's lines of metrics, including those from before a resume."""

    def __init__(self, earlier: Sequence[Line] = ()) -> None:
        self._rises = {alarm.metric: Rise(alarm) for alarm in ALARMS}
        for line in earlier:
            self.observe(line)

    def observe(self, line: Line) -> list[str]:
        """Returns the warnings that this line sets off."""
        found = (rise.observe(line[metric]) for metric, rise in self._rises.items() if line.get(metric) is not None)
        return [warning for warning in found if warning]

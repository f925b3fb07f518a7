"""Warns of the trends in a run's metrics that come before a collapse."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from scipy.special import stdtrit

from counterturn.cluster.store.run_folder import MetricsRow

RECENT_STEPS = 4
"""The number of steps in a row that must pass the limit, so that one odd batch raises no alarm."""
BASELINE_STEPS = 30
CONFIDENCE = 0.999
MOST_NOISE = 6
"""A rise by this factor is not taken for noise, even before there are enough steps to measure the noise."""


@dataclass(frozen=True)
class Alarm:
    """A metric to watch, with the likely cause of a rise. Its threshold is `factor` × its baseline + `margin`."""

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
    """Follows one metric, and says when it stays above both its alarm's threshold and its own noise."""

    def __init__(self, alarm: Alarm) -> None:
        self._alarm = alarm
        self._values: deque[float] = deque(maxlen=BASELINE_STEPS)
        self._baseline = math.inf
        self._limit = math.inf
        self._firing = False

    def observe(self, value: float) -> str | None:
        """Returns a warning when the metric passes the limit, and then none until it has fallen back."""
        if len(self._values) == BASELINE_STEPS - 1:
            self._baseline = math.inf  # The first few steps may have been low by chance.
        self._values.append(value)
        self._baseline = min(self._baseline, median(self._values))
        threshold = self._alarm.factor * self._baseline + self._alarm.margin
        if value <= threshold:  # Any rise before this step has passed, so it was noise.
            self._limit = max(threshold, self._noise_bound(list(self._values)[:-1] or [value]))
            self._firing = False
        recent = list(self._values)[-RECENT_STEPS:]
        if self._firing or min(recent) <= self._limit:
            return None
        self._firing = True
        return f"{self._alarm.metric} has risen from {self._baseline:.3g} to {median(recent):.3g}. {self._alarm.cause}"

    def _noise_bound(self, values: list[float]) -> float:
        """Returns the upper prediction bound of one more value like these, on a logarithmic scale."""
        margin = self._alarm.margin
        count = len(values)
        logs = [math.log(max(0, value) + margin) for value in values]
        noise = stdtrit(count - 1, CONFIDENCE) * stdev(logs) * math.sqrt(1 + 1 / count) if count > 2 else math.inf
        return math.exp(fmean(logs) + min(noise, math.log(MOST_NOISE))) - margin


class Alarms:
    """Watches a run's lines of metrics, including those from before a resume."""

    def __init__(self, earlier: Sequence[MetricsRow] = ()) -> None:
        self._rises = {alarm.metric: Rise(alarm) for alarm in ALARMS}
        for line in earlier:
            self.observe(line)

    def observe(self, line: MetricsRow) -> list[str]:
        """Returns the warnings that this line sets off."""
        found = (rise.observe(line[metric]) for metric, rise in self._rises.items() if line.get(metric) is not None)
        return [warning for warning in found if warning]

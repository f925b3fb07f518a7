"""Serves a run's metrics to Prometheus."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from counterturn.cluster.options import MetricsOptions
from counterturn.cluster.run_folder import Line
from counterturn.envs.errors import InputError

GAUGES = {
    "step": "The last step that was trained.",
    "reward": "Mean reward of the last step's episodes.",
    "success": "Share of the last step's episodes that succeeded.",
    "turns": "Mean turns of the last step's episodes.",
    "entropy": "Mean entropy of the policy at the last step's action tokens, in nats.",
    "mismatch_kl": "KL between sampler and learner under the same weights.",
    "grad_norm": "Gradient norm before clipping.",
    "tied_groups": "Groups of the last step whose rewards were all equal.",
    "lag": "Policy versions between the last step's oldest token and the learner.",
    "eval_success": "Share of held-out episodes that succeeded at the last evaluation.",
    "eval_turns": "Mean turns at the last evaluation.",
}
COUNTERS = {
    "episodes": "Training episodes played.",
    "failed_episodes": "Training episodes that met a fault.",
    "truncated_episodes": "Training episodes that hit a limit.",
    "sampled_tokens": "Action tokens sampled for training.",
    "tree_tokens": "Tokens in the learner's training passes.",
}
STAGES = ("rollout", "learner", "sync", "check")
BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Exporter:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._gauges: dict[str, Gauge] = {}
        self._counters = {
            name: Counter(f"counterturn_{name}", text, registry=self._registry) for name, text in COUNTERS.items()
        }
        self._stages = Histogram(
            "counterturn_stage_seconds", "Time of a step's stages.", ["stage"], buckets=BUCKETS, registry=self._registry
        )
        self._parts = Gauge("counterturn_credit_part", "Mean of a credit part.", ["part"], registry=self._registry)

    @contextmanager
    def serving(self, options: MetricsOptions) -> Iterator[str]:
        """Gives the address of the page."""
        try:
            server, _ = start_http_server(options.port, options.host, self._registry)
        except OSError as error:
            raise InputError(
                f"Cannot serve metrics on {options.host}:{options.port}: {error.strerror}. Set metrics.port."
            ) from error
        try:
            yield f"http://{options.host}:{server.server_port}/metrics"
        finally:
            server.shutdown()
            server.server_close()

    def observe(self, line: Line) -> None:
        for name, value in line.items():
            if value is None:
                continue
            if name in GAUGES:
                if name not in self._gauges:  # A gauge that was never set would read as a true 0.
                    self._gauges[name] = Gauge(f"counterturn_{name}", GAUGES[name], registry=self._registry)
                self._gauges[name].set(value)
            elif name in COUNTERS:
                self._counters[name].inc(value)
            elif name.startswith("credit_"):
                self._parts.labels(name.removeprefix("credit_")).set(value)
            elif (stage := name.removesuffix("_seconds")) in STAGES:
                self._stages.labels(stage).observe(value)

"""Serves a run's metrics to Prometheus."""

import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from counterturn.cluster.config.schema import MetricsOptions
from counterturn.cluster.monitoring.status import POOLS
from counterturn.cluster.runtime.pool import State
from counterturn.cluster.store.run_folder import MetricsRow
from counterturn.envs.core.errors import InputError

GAUGES = {
    "step": "The last step that was trained.",
    "reward": "Mean reward of the last step's episodes.",
    "success": "Share of the last step's episodes that succeeded.",
    "turns": "Mean turns of the last step's episodes.",
    "entropy": "Mean entropy of the policy at the last step's action tokens, in nats.",
    "mismatch_kl": "KL between sampler and learner under the same weights.",
    "grad_norm": "Gradient norm before clipping.",
    "expert_imbalance": "Tokens of a layer's busiest expert over the mean of its experts, averaged over the layers.",
    "idle_expert_share": "Share of the experts that got no token in the last step.",
    "routing_replayed_share": "Share of the learner's routing decisions that were replayed from the sampler.",
    "routing_mismatch": "Share of the replayed routing decisions in which the learner would have chosen other experts.",
    "tied_groups": "Groups of the last step whose rewards were all equal.",
    "lag": "Policy versions between the last step's oldest token and the learner.",
    "mfu": "Useful FLOPs of the learner's last step, over what its devices could have done in that time.",
    "tokens_per_second": "Distinct tokens of the last step, over the whole step's time.",
    "learner_tokens_per_second": "Distinct tokens of the last step, over the learner's time.",
    "sampled_tokens_per_second": "Action tokens of the last step, over the whole step's time.",
    "learner_idle_share": "Share of the last step's time in which the learner neither trained nor synced weights.",
    "replica_idle_share": "Share of the last step's time in which a replica had no request and loaded no weights.",
    "eval_success": "Share of held-out episodes that succeeded at the last evaluation.",
    "eval_turns": "Mean turns at the last evaluation.",
    "steps": "The step at which the run ends.",
    "last_step_timestamp_seconds": "When the last step ended, or else when the trainer started.",
    "checkpoint_step": "The step of the last checkpoint.",
    "queue_bytes": "Bytes of episodes that have been played and wait for the learner.",
    "set_aside_tasks": "Tasks that are no longer played.",
}
COUNTERS = {
    "episodes": "Training episodes played.",
    "failed_episodes": "Training episodes that met a fault of the infrastructure.",
    "forfeited_episodes": "Training episodes in which the environment raised after a reply.",
    "truncated_episodes": "Training episodes that hit a limit.",
    "untrained_turns": "Turns of training episodes that were not trained on.",
    "sampled_tokens": "Action tokens sampled for training.",
    "distinct_tokens": "Tokens of the trained episodes and their probes, with each shared prefix counted once.",
    "computed_tokens": "Tokens in all of the learner's forward passes of the policy.",
    "tree_tokens": "Tokens in the learner's training passes.",
    "skipped_updates": "Updates that were not applied, because their gradient was not finite.",
}
STAGES = ("rollout", "wait", "learner", "sync", "check", "evaluation", "checkpoint")
BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
TURN_BUCKETS = (0.001, 0.003, *BUCKETS[:-2])
POOL_COUNTERS = {
    "restarts": ("counterturn_restarts", "Actors that died and were replaced.", (*POOLS, "learner")),
    "tokens": ("counterturn_pool_tokens", "Action tokens that passed a pool.", ("replicas", "workers", "learner")),
    "turns": ("counterturn_pool_turns", "Turns that passed a pool.", (*POOLS, "learner")),
    "episodes": ("counterturn_pool_episodes", "Episodes that passed a pool.", ("workers", "sandboxes", "learner")),
}
FAMILIES = {
    "credit_": ("counterturn_credit_part", "Mean of a credit part.", ["part"]),
    "env_": ("counterturn_env_metric", "Mean of a metric that the environment reported in the last step.", ["name"]),
    "eval_env_": ("counterturn_eval_env_metric", "Mean of such a metric at the last evaluation.", ["name"]),
}
"""The gauges of the keys that a user's code names, by their prefix. The rest of a key is the label."""
MOST_LABELS = 64
"""The most labels of each of those gauges, since that code can name any number. The rest are in `metrics.jsonl`."""


class Exporter:
    """The Prometheus metrics of one run, in a registry of their own. `address` is their URL once they are served."""

    def __init__(self, run: str) -> None:
        self.address = ""
        self._registry = CollectorRegistry()
        counter = partial(Counter, registry=self._registry)
        gauge = partial(Gauge, registry=self._registry)
        histogram = partial(Histogram, registry=self._registry)
        gauge("counterturn_run_info", "The run's name.", ["run"]).labels(run).set(1)
        self._gauges: dict[str, Gauge] = {}
        self._counters = {name: counter(f"counterturn_{name}", text) for name, text in COUNTERS.items()}
        self._stages = histogram("counterturn_stage_seconds", "Time of a step's stages.", ["stage"], buckets=BUCKETS)
        self._turns = histogram(
            "counterturn_turn_seconds", "Time of a turn in each pool.", ["pool"], buckets=TURN_BUCKETS
        )
        self._families = {prefix: gauge(*family) for prefix, family in FAMILIES.items()}
        self._mixture_gauges = {
            name: gauge(f"counterturn_mixture_{name}", f"Mean {name} of a part of a mixture.", ["part"])
            for name in ("reward", "success", "turns")
        }
        self._llm_tokens = counter("counterturn_llm_tokens", "Tokens that a helper LLM read and wrote.", ["role"])
        self._labels: dict[str, set[str]] = {prefix: set() for prefix in FAMILIES}
        self._actors = gauge("counterturn_pool_actors", "Actors of a pool in a state.", ["pool", "state"])
        self._work = {key: counter(name, text, ["pool"]) for key, (name, text, _) in POOL_COUNTERS.items()}
        self._counted: dict[tuple[str, str], int] = {}
        self._set("last_step_timestamp_seconds", time.time())
        # A series that began at its first event would hide that event from `rate`.
        for stage in STAGES:
            self._stages.labels(stage)
        for pool in POOLS:
            self._turns.labels(pool)

    @contextmanager
    def serving(self, options: MetricsOptions) -> Iterator[None]:
        """Serves `/metrics` over HTTP while the block runs."""
        try:
            server, _ = start_http_server(options.port, options.host, self._registry)
        except OSError as error:
            raise InputError(
                f"Cannot serve metrics on {options.host}:{options.port}: {error.strerror}. Set metrics.port."
            ) from error
        self.address = f"http://{options.host}:{server.server_port}/metrics"
        try:
            yield
        finally:
            with suppress(OSError):  # On Linux this wakes the server's thread, which otherwise polls twice a second.
                server.socket.shutdown(socket.SHUT_RDWR)
            server.shutdown()
            server.server_close()

    def observe(self, line: MetricsRow) -> None:
        """Updates the metrics from a row of `metrics.jsonl`, and ignores the keys that are not exported."""
        if "episodes" in line:
            self._set("last_step_timestamp_seconds", time.time())
        for name, value in line.items():
            if value is None:
                continue
            if name in GAUGES:
                self._set(name, value)
            elif name in COUNTERS:
                self._counters[name].inc(value)
            elif prefix := next(filter(name.startswith, FAMILIES), None):
                if name in (served := self._labels[prefix]) or len(served) < MOST_LABELS:
                    served.add(name)
                    self._families[prefix].labels(name.removeprefix(prefix)).set(value)
            elif "/" in name:
                part, _, key = name.partition("/")
                if key in self._mixture_gauges and not part.startswith("eval_"):
                    self._mixture_gauges[key].labels(part).set(value)
            elif name.endswith("_seconds") and (stage := name.removesuffix("_seconds")) in STAGES:
                self._stages.labels(stage).observe(value)

    def observe_turns(self, seconds: Mapping[str, list[float]]) -> None:
        """Adds the durations of turns, in seconds by pool, to the latency histogram."""
        for pool, values in seconds.items():
            observe = self._turns.labels(pool).observe
            for value in values:
                observe(value)

    def observe_status(self, status: Mapping[str, Any]) -> None:
        """Updates the metrics from the run's status, whose counts are running totals."""
        self.observe({name: status[name] for name in ("step", "steps", "queue_bytes")})
        self.observe({"set_aside_tasks": len(status["set_aside"]), "checkpoint_step": status["checkpoint"] or 0})
        for role, tokens in status["llm_tokens"].items():
            self._llm_tokens.labels(role).inc(tokens - self._counted.get((role, "llm"), 0))
            self._counted[role, "llm"] = tokens
        for name, pool in status["pools"].items():
            for state in get_args(State):
                self._actors.labels(name, state).set(sum(actor["state"] == state for actor in pool["actors"]))
            for key, (_, _, pools) in POOL_COUNTERS.items():
                if name in pools or (name not in (*POOLS, "learner") and key != "episodes"):
                    self._work[key].labels(name).inc(pool[key] - self._counted.get((name, key), 0))
                    self._counted[name, key] = pool[key]

    def _set(self, name: str, value: float) -> None:
        if name not in self._gauges:  # A gauge that was never set would read as a true 0.
            self._gauges[name] = Gauge(f"counterturn_{name}", GAUGES[name], registry=self._registry)
        self._gauges[name].set(value)

"""Logs a run's metrics and recipe to MLflow."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from counterturn.cluster.config.validation import flatten
from counterturn.cluster.monitoring.tracking import Outcome, Point
from counterturn.envs.core.errors import InputError
from counterturn.learner.doctor.redaction import redact

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # Standard output is for a command's result.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # A request that is simply sent again could log its points twice.
}
ID_TAG = "counterturn.id"
STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
METRICS_AT_ONCE = 1000
PARAMETERS_AT_ONCE = 50
LONGEST_NAME = 200
LONGEST_VALUE = 5000


class MlflowLog:
    """The tracker that keeps one MLflow run, which it finds by a tag with the run's id.

    MLflow cannot delete a point. So if its run has steps that a rewind has dropped, a new run takes its place, with
    its name, its tags and the points that still hold.
    """

    name = "MLflow"

    def __init__(self, experiment: str, title: str, identity: str, recipe: dict[str, Any]) -> None:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import mlflow

        self._mlflow = mlflow
        self._uri = os.environ["MLFLOW_TRACKING_URI"]
        self._experiment = experiment
        self._title = title
        self._identity = identity
        flat = flatten(recipe)
        self._parameters = {allowed_name(key, flat): str(value)[:LONGEST_VALUE] for key, value in flat.items()}
        self._client: Any = None
        if self._uri.startswith(("file:", "sqlite:", "/", ".")):  # Waiting would not help a store that is on the disk.
            try:
                self._client = mlflow.MlflowClient(self._uri)
            except Exception as error:
                raise InputError(f"MLflow cannot use MLFLOW_TRACKING_URI: {redact(str(error))}") from None
        self._run = ""
        self._last_step: int | None = None

    def reset(self, points: Sequence[Point], progressed: Callable[[], None]) -> None:
        """Compares the server's curves with the points, and sends those that it lacks."""
        client = self._client = self._client or self._mlflow.MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        runs = client.search_runs([experiment], order_by=["start_time DESC"], filter_string=self._filter())
        self._last_step = None
        wanted = {(metric.key, metric.step): metric for metric in self._metrics(points)}
        logged = list(self._history(runs[0], {key for key, _ in wanted} | {"step"}, progressed)) if runs else []
        holding = {
            (metric.key, metric.step): metric
            for metric in logged
            if (own := wanted.get((metric.key, metric.step))) and math.isclose(own.value, metric.value)
        }
        if runs and len(holding) == len(logged):
            run = runs[0]
            unsent = [metric for place, metric in wanted.items() if place not in holding]
        else:
            run = client.create_run(experiment, tags=self._tags(runs[0] if runs else None))
            unsent = list((wanted | holding).values())
        self._run = run.info.run_id
        client.update_run(self._run, status="RUNNING")
        self._log_parameters(run.data)
        self._log(unsent, progressed)
        for replaced in runs:
            if replaced.info.run_id != self._run:
                client.update_run(replaced.info.run_id, status="KILLED")
                client.delete_run(replaced.info.run_id)

    def extend(self, points: Sequence[Point], progressed: Callable[[], None]) -> None:
        """Logs the points."""
        self._log(list(self._metrics(points)), progressed)

    def finish(self, outcome: Outcome) -> None:
        """Sets the MLflow run's status and its end time."""
        self._client.set_terminated(self._run, STATUSES[outcome])

    def _filter(self) -> str:
        return f"tags.`{ID_TAG}` = '{self._tag_value()}'"

    def _tag_value(self) -> str:
        return re.sub(r"\W", "", self._identity)  # It comes from a file, and goes into a query.

    def _tags(self, replaced: Any) -> dict[str, str]:
        if not replaced:
            return {ID_TAG: self._tag_value(), "mlflow.runName": self._title}
        kept = {key: value for key, value in replaced.data.tags.items() if not key.startswith("now.")}
        return kept | {"counterturn.replaces": replaced.info.run_id}

    def _metrics(self, points: Sequence[Point]) -> Iterator[Any]:
        """Yields MLflow's form of the points. The step is a metric too, which shows how far the server's run goes."""
        for point in points:  # An evaluation that is made up for is a second point of its step.
            values = ({"step": float(point.step)} if point.step != self._last_step else {}) | point.values
            self._last_step = point.step
            for name, value in values.items():
                yield self._mlflow.entities.Metric(
                    allowed_name(name, values), value, int(point.time * 1000), point.step
                )

    def _history(self, run: Any, names: set[str], progressed: Callable[[], None]) -> Iterator[Any]:
        for name in names.intersection(run.data.metrics):
            yield from self._client.get_metric_history(run.info.run_id, name)
            progressed()

    def _log_parameters(self, known: Any) -> None:
        """Logs the recipe. A parameter cannot be changed, so a key that a resume changes gets the tag `now.KEY`."""
        entities = self._mlflow.entities
        new = [entities.Param(key, value) for key, value in self._parameters.items() if key not in known.params]
        for start in range(0, len(new), PARAMETERS_AT_ONCE):
            self._client.log_batch(self._run, params=new[start : start + PARAMETERS_AT_ONCE], synchronous=True)
        for key, value in self._parameters.items():
            if known.tags.get(f"now.{key}", known.params.get(key, value)) != value:
                self._client.set_tag(self._run, f"now.{key}", value, synchronous=True)

    def _log(self, metrics: list[Any], progressed: Callable[[], None]) -> None:
        for start in range(0, len(metrics), METRICS_AT_ONCE):
            self._client.log_batch(self._run, metrics=metrics[start : start + METRICS_AT_ONCE], synchronous=True)
            progressed()


def allowed_name(name: str, others: Collection[str]) -> str:
    """Returns a name that MLflow takes, and that none of the `others` gets.

    `pass@4` becomes `pass_at_4`, and `pass^4` becomes `pass_hat_4`. Any other name that has to change gets a hash.
    """
    spelt = name.replace("@", "_at_").replace("^", "_hat_")
    parts = (re.sub(r"[^\w.\- ]|^\.|^$", "_", part) for part in spelt[:LONGEST_NAME].split("/"))
    allowed = "/".join(parts)
    if allowed == spelt and (allowed == name or allowed not in others):
        return allowed
    return f"{allowed}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"

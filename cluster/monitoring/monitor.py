"""Reports a run's progress to the terminal, its folder, Prometheus and `status`, and answers `scale` requests."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from counterturn.cluster.console import Display
from counterturn.cluster.monitoring.alarms import Alarms
from counterturn.cluster.monitoring.prometheus import Exporter
from counterturn.cluster.monitoring.status import RECENT_STEPS, parse_sizes, step_timing
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.learner_group import LearnerGroup
from counterturn.cluster.runtime.pool import Actor
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.quarantine import TaskQuarantine
from counterturn.cluster.store.run_folder import MetricsRow, RunFolder
from counterturn.envs.core.errors import InputError

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
WORK = ("tokens", "turns", "episodes")


class Monitor:
    """The one place through which a training run reports its stage and its metrics.

    It owns the recent rows of metrics, the alarms and the status that `counterturn status` reads.
    """

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        display: Display,
        exporter: Exporter,
        outputs: Sequence[Callable[[MetricsRow], None]],
    ) -> None:
        self._plan = plan
        self._run = run
        self._display = display
        self._outputs = outputs
        self.exporter = exporter
        self._control = ControlFiles(run.path)
        self._stage = "starting"
        self.begin(TaskQuarantine(), queued_bytes=lambda: 0)

    def begin(self, quarantine: TaskQuarantine, queued_bytes: Callable[[], int]) -> None:
        """Resets to the history in the run's folder, which after a lost learner ends at the last checkpoint."""
        lines = self._run.lines()
        self.quarantine = quarantine
        self._queued_bytes = queued_bytes
        self._alarms = Alarms(lines)
        self._recent = deque(lines, RECENT_STEPS)
        self.saved()

    def saved(self) -> None:
        """Refreshes the last and the best checkpoint in the status."""
        self._checkpoints = {"checkpoint": self._run.checkpoints.last() or None, "best_checkpoint": self._run.best()}

    def stage(self, name: str) -> None:
        """Shows what the run is doing now, in the progress bar and the status."""
        self._stage = name
        self._display.stage(name)

    @contextmanager
    def timed(self, name: str, stage: str) -> Iterator[None]:
        """Shows `name` during the block, and exports its duration as `stage`.

        This is for the stages whose time has no key in a step's row of metrics.
        """
        self.stage(name)
        began = time.perf_counter()
        yield
        self.exporter.observe({f"{stage}_seconds": time.perf_counter() - began})

    def record(self, line: MetricsRow) -> None:
        """Appends a row to `metrics.jsonl`, and shows it."""
        self._run.record(line)
        self._recent.append(line)
        self.show(line)

    def show(self, line: MetricsRow) -> None:
        """Sends a row of metrics to every output, and logs the warnings that it triggers."""
        for output in (self.exporter.observe, self._display.show, *self._outputs):
            output(line)
        for warning in self._alarms.observe(line):
            logger.warning(warning)

    @asynccontextmanager
    async def watching(self, pools: ActorPools, ranks: LearnerGroup, budget: LLMBudget) -> AsyncIterator[None]:
        """Publishes the status and answers `scale` requests, every `TICK_SECONDS` while the block runs."""

        async def watch() -> None:
            while True:
                tokens = budget.tokens()
                status = self._status(pools, ranks) | {
                    "llm_tokens": {role: tokens[role] for role in self._plan.recipe.roles}
                }
                self.exporter.observe_status(status)
                with suppress(OSError):  # A full disk ends the run at a write that matters, not here.
                    await asyncio.to_thread(self._control.post, "status", status)
                    for name, request in await asyncio.to_thread(self._control.take_requests):
                        self._control.post(name, self._scale(pools, request))
                await asyncio.sleep(TICK_SECONDS)

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
            with suppress(asyncio.CancelledError):
                await watcher

    def _scale(self, pools: ActorPools, request: dict[str, Any]) -> dict[str, Any]:
        try:
            pools.resize(parse_sizes(request["scale"]))
        except InputError as error:
            return {"error": str(error)}
        sizes = {name: pool.size for name, pool in pools.by_name.items()}
        logger.info(f"Scaling to {', '.join(f'{name}={size}' for name, size in sizes.items())}.")
        return sizes

    def _status(self, pools: ActorPools, ranks: LearnerGroup) -> dict[str, Any]:
        def described(actor: Actor[Any]) -> dict[str, Any]:
            place = {"number": actor.number, "state": actor.state, "node": actor.node, "pid": actor.pid}
            return place | {name: actor.work[name] for name in WORK}

        all_pools: dict[str, Any] = {"learner": ranks, **pools.by_name}
        return {
            "name": self._run.path.name,
            "folder": str(self._run.path),
            "state": "running",
            "stage": self._stage,
            "step": self._recent[-1]["step"] if self._recent else 0,
            "steps": self._plan.recipe.steps,
            **step_timing(self._recent, self._plan.placement.max_lag > 0),
            "queue_bytes": self._queued_bytes(),
            "pools": {
                name: {"size": pool.size, "actors": list(map(described, pool.actors))}
                | {key: pool.work[key] for key in ("restarts", *WORK)}
                for name, pool in all_pools.items()
            },
            **self._checkpoints,
            "set_aside": dict(self.quarantine.set_aside),
            "metrics": self.exporter.address,
        }

"""Evaluates the policy on held-out tasks during training."""

from contextlib import suppress

from counterturn.cluster.evaluation.held_out import evaluation_line, play_held_out
from counterturn.cluster.evaluation.keeping import keeping_if_possible
from counterturn.cluster.monitoring.monitor import Monitor
from counterturn.cluster.planning.plan import Plan
from counterturn.cluster.rollout.dispatcher import Dispatcher
from counterturn.cluster.signals import Stopped
from counterturn.cluster.store.run_folder import MetricsRow, RunFolder
from counterturn.cluster.training.checkpointer import is_due
from counterturn.cluster.training.waiting import RolloutWaiter


class Evaluator:
    """Plays the held-out tasks on the training replicas. The learner waits, so all episodes see the same weights."""

    def __init__(
        self, plan: Plan, run: RunFolder, dispatcher: Dispatcher, waiter: RolloutWaiter, monitor: Monitor
    ) -> None:
        self._plan = plan
        self._run = run
        self._dispatcher = dispatcher
        self._waiter = waiter
        self._monitor = monitor

    async def evaluate_if_due(self, step: int) -> MetricsRow:
        """Keeps the episodes and returns the `eval_*` metrics, unless no evaluation is due or a stop cuts it short."""
        recipe = self._plan.recipe
        if self._plan.eval_episodes and is_due(step, recipe.eval.every, recipe.steps):
            keeping = keeping_if_possible(self._run, step)
            with suppress(Stopped), self._monitor.timed("evaluating", "evaluation"), keeping as keep:
                stats = await self._waiter.wait(play_held_out(self._plan, self._dispatcher, keep))
                return evaluation_line(stats, recipe.eval.attempts)
        return {}

    async def evaluate_start(self, step: int, self_check_gap: float | None) -> None:
        """Evaluates the starting model, or on a resume makes up for an evaluation that a stop cut short."""
        rows = self._run.lines()
        if not (rows and "eval_episodes" in rows[-1]) and (evaluation := await self.evaluate_if_due(step)):
            if step:
                self._run.amend(evaluation)
                self._monitor.show({"step": step} | evaluation)
            else:
                self._monitor.record({"step": 0, "self_check_gap": self_check_gap} | evaluation)

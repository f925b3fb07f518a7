"""The training loop."""

import time
from contextlib import suppress

from counterturn.cluster.evaluation.held_out import evaluation_line, play_held_out
from counterturn.cluster.rollout.llm_budget import LLMBudget
from counterturn.cluster.runtime.learner_group import LearnerLost
from counterturn.cluster.signals import Stopped, saving_on_stop, when_done
from counterturn.cluster.store.run_folder import MetricsRow
from counterturn.cluster.training.feed import feeding
from counterturn.cluster.training.life import Life
from counterturn.cluster.training.publisher import SyncCheck
from counterturn.cluster.training.step_metrics import step_line


async def train(life: Life, budget: LLMBudget) -> None:
    """Trains from the last checkpoint, and exports the model.

    A stop or an error first saves the last whole step. A stop then raises `Stopped`.
    """
    agreement = await life.start()
    with saving_on_stop() as request:
        when_done(request.asked, life.halt)
        try:
            with suppress(Stopped), budget.watching(life.halt):
                await _evaluate_start(life, {"self_check_gap": agreement.gap})
                await _loop(life, budget)
            await (life.save() if life.stop.done() else life.export())
        except LearnerLost:
            if not life.stop.done():  # A preemption may take the learner's node first.
                raise
        except BaseException:  # A pool that cannot be kept up ends the run by cancelling this task.
            if not request.forced.done():
                await life.save_after_error()
            raise
        if life.stop.done() or request.asked.done():
            raise Stopped


async def _loop(life: Life, budget: LLMBudget) -> None:
    recipe, monitor = life.plan.recipe, life.monitor
    async with feeding(life) as feed:  # It plays up to `rollout.max_lag` steps ahead.
        for step in range(life.step + 1, recipe.steps + 1):
            began = time.perf_counter()
            batch = await feed.take(step)
            delivered = time.perf_counter()
            reports = await life.learn(step, batch)
            seconds = {"wait": delivered - began, "learner": time.perf_counter() - delivered}

            agreement, evaluation = SyncCheck(None), {}
            try:
                life.failures.review_updates(step, reports[0].skipped_updates)
                agreement = await life.publish(step)
                evaluation = await _evaluate(life, step)
                await budget.count()
            finally:  # The step has been trained, so it is recorded and can be saved whatever fails after it.
                life.step = step
                monitor.exporter.observe_turns(batch.total.seconds)
                monitor.record(step_line(step, batch, reports, agreement, seconds) | evaluation | budget.line())

            if step < recipe.steps and budget.excess():
                life.halt()
            is_best = recipe.checkpoint.every > 0 and "eval_success" in evaluation and life.run.best(step) == step
            if is_best or step == life.lost_after or _is_due(step, recipe.checkpoint.every, recipe.steps):
                await life.save()


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


async def _evaluate(life: Life, step: int) -> MetricsRow:
    """Empty where none is due, or a stop cuts it short."""
    plan, recipe = life.plan, life.plan.recipe
    if plan.eval_episodes and _is_due(step, recipe.eval.every, recipe.steps):
        with suppress(Stopped), life.monitor.timed("evaluating", "evaluation"):
            return evaluation_line(await life.idly(play_held_out(plan, life.batches)), recipe.eval.attempts)
    return {}


async def _evaluate_start(life: Life, checked: MetricsRow) -> None:
    """Before step 1, and where a stop cut an evaluation short."""
    lines = life.run.lines()
    if not (lines and "eval_episodes" in lines[-1]) and (evaluation := await _evaluate(life, life.step)):
        if life.step:
            life.run.amend(evaluation)
            life.monitor.show({"step": life.step} | evaluation)
        else:
            life.monitor.record({"step": 0} | checked | evaluation)

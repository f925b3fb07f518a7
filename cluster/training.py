"""The training loop."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterturn.actors.rank import Report
from counterturn.cluster.alarms import Alarms
from counterturn.cluster.curve import draw_curves
from counterturn.cluster.display import Display, console, displaying, warn
from counterturn.cluster.evaluation import play_held_out, report_failures
from counterturn.cluster.exporter import Exporter
from counterturn.cluster.lookahead import Lookahead
from counterturn.cluster.metrics import evaluation_line, step_line
from counterturn.cluster.orders import training_orders
from counterturn.cluster.plan import Plan
from counterturn.cluster.pools import Batch, Pools
from counterturn.cluster.publisher import Publisher
from counterturn.cluster.ranks import Ranks
from counterturn.cluster.run_folder import Line, RunFolder
from counterturn.cluster.runtime import Runtime, start_runtime
from counterturn.envs.errors import require


async def run_steps(
    plan: Plan, run: RunFolder, runtime: Runtime, display: Display, record: Callable[[Line], None]
) -> None:
    recipe, done = plan.recipe, run.done()
    ranks, pools = Ranks(plan, runtime), Pools(plan, runtime)

    async def play(step: int) -> Batch:
        return await pools.play(training_orders(recipe, plan.train_tasks, step), plan.limits(evaluating=False))

    async def learn(step: int, batch: Batch) -> list[Report]:
        if not plan.placement.shared:
            return await ranks.step(step, batch, run.episode_file)
        await pools.tell_replicas("sleep")
        reports = await ranks.step(step, batch, run.episode_file)
        await ranks.call("free_memory")
        await pools.tell_replicas("wake")
        return reports

    def due(step: int, every: int) -> bool:
        return step == recipe.steps or (every > 0 and step % every == 0)

    async def evaluation(step: int) -> Line:
        if not (plan.eval_episodes and due(step, recipe.eval.every)):
            return {}
        display.stage("evaluating")
        return evaluation_line(await play_held_out(plan, pools))

    starting = asyncio.create_task(ranks.start())
    if plan.placement.shared:  # vLLM measures the GPU's free memory as it starts, and nothing may change it meanwhile.
        await starting
    ahead = replace(recipe.rollout, max_lag=plan.placement.max_lag)
    async with pools.running(ranks=recipe.learner.ranks), Lookahead(play, ahead, recipe.steps) as batches:
        publisher = Publisher(plan, runtime, ranks, pools, await starting)
        if done:
            await ranks.call("load", run.checkpoint(), run.state()["methods"])
        agreement = await publisher.connect(version=done)
        if not done and plan.eval_episodes:
            record({"step": 0, "self_check_gap": agreement.gap} | await evaluation(0))

        for step in range(done + 1, recipe.steps + 1):
            display.stage("playing")
            batch = await batches.take(step)
            report_failures(batch.total, recipe)

            display.stage("learning")
            began = time.perf_counter()
            reports = await learn(step, batch)
            seconds = time.perf_counter() - began
            agreement = await publisher.publish(version=step)

            record(step_line(step, batch, reports, agreement, seconds) | await evaluation(step))
            if due(step, recipe.checkpoint.every):
                with run.new_checkpoint(step) as folder:
                    state = {
                        "step": step,
                        "groups": step * recipe.rollout.groups,
                        "methods": await ranks.call("save", folder),
                    }
                    (folder / "state.json").write_text(json.dumps(state))

        if recipe.learner.lora:
            with run.new_adapter() as folder:
                await ranks.call("export_adapter", folder)
        with run.new_model() as folder:
            await ranks.call("export", folder)


def train(plan: Plan, out: Path, debug: bool = False) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and gives its summary."""
    recipe, run, exporter, began = plan.recipe, RunFolder(out), Exporter(), time.perf_counter()
    require(
        not (debug and recipe.learner.sharded),
        "--debug runs in one process, so it needs learner.ranks=1 and learner.cpu_offload=false.",
    )
    with exporter.serving(recipe.metrics) as address, run.opened(recipe, "train"):
        done, alarms = run.done(), Alarms(run.lines())
        console.print(f"{f'Resuming after step {done}' if done else 'Training'} in {out}. Metrics: {address}")
        try:
            with (
                displaying(recipe.steps, done, live=not debug) as display,
                start_runtime(recipe.deadline, debug) as runtime,
            ):

                def record(line: Line) -> None:
                    run.record(line)
                    exporter.observe(line)
                    display.show(line)
                    for warning in alarms.observe(line):
                        warn(warning)

                asyncio.run(run_steps(plan, run, runtime, display, record))
        finally:
            if lines := run.lines():
                draw_curves(lines, ("success", "reward", "turns", "entropy"), run.curve)

    evaluations = [line for line in lines if "eval_success" in line]
    summary = {"steps": recipe.steps, "seconds": time.perf_counter() - began}
    summary |= {name: sum(line.get(name, 0) for line in lines) for name in ("episodes", "failed_episodes")}
    if evaluations:
        summary |= {
            "eval_success_before": evaluations[0]["eval_success"],
            "eval_success": evaluations[-1]["eval_success"],
        }
    return summary | {"model": str(run.model), "curve": str(run.curve)}

"""Trains the demo for three steps, in a worker, as `counterturn train` does."""

import os
from collections.abc import Sequence
from pathlib import Path

from counterturn.cluster.api import launch
from counterturn.cluster.config.loader import read_recipe, with_overrides
from counterturn.cluster.console import log_to_console
from counterturn.cluster.store.job_code import JOB_VARIABLE
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.learner.doctor.report import Failed, Figures, require_within

STEPS = 3
SMALL_RUN = (
    f"steps={STEPS}",
    "eval.every=0",
    "rollout.groups=2",
    "rollout.group_size=4",
    "rollout.max_turns=3",
    "cluster.max_restarts=0",  # A run that recovers from a fault would hide it.
)
MISMATCH_KL = {"cpu": 1e-6, "cuda": 0.02}
"""The most that sampler and learner may differ by, in float32 and in bfloat16."""


def check_training(_: str, device: str, overrides: Sequence[str], out: Path, address: str | None) -> Figures:
    """Trains in `out` on the cluster at `address`, or else on a Ray of its own, and checks the run's metrics."""
    log_to_console()
    os.environ.pop(JOB_VARIABLE, None)  # If the doctor is a Ray job, this run is still a driver of its own.
    table = with_overrides(read_recipe("demo"), [*SMALL_RUN, f"device={device}", *overrides])
    summary = launch.train(table, out, address, debug=False)
    if lost := summary["failed_episodes"] + summary["forfeited_episodes"]:
        raise Failed(f"{lost} of its {summary['episodes']} episodes ended in an error.")
    steps = [line for line in RunFolder(out).lines() if line["step"]]
    if not any(line["grad_norm"] for line in steps) or any(line["skipped_updates"] for line in steps):
        raise Failed("Its gradients were zero, or not finite.")
    # The metric is None where it is not finite.
    mismatch = max(float("inf") if line["mismatch_kl"] is None else line["mismatch_kl"] for line in steps)
    require_within(mismatch, MISMATCH_KL[device], "The KL divergence between sampler and learner")
    text = f"{len(steps)} steps of the demo" + " in {seconds:.0f} s, with a mismatch KL of {mismatch_kl:.1e}"
    return Figures(text, {"seconds": summary["seconds"], "mismatch_kl": mismatch})

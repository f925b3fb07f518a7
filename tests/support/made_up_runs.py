"""Run folders with chosen curves, and simulated studies."""

import json

import numpy as np
import tomli_w

from counterturn.cluster.config.loader import with_overrides
from counterturn.cluster.experiments.stats import ALPHA, Sample, difference, holm


def write_run(folder, values, *settings, every=2, tokens=100, branch_tokens=0, played=10_000):
    """`values` are the evaluations from step 0 on, and None is a missing one. A step has 10 episodes."""
    steps = (len(values) - 1) * every
    recipe = with_overrides({"steps": steps, "env": {"name": "akinator"}, "credit": {"method": "grpo"}}, settings)
    lines = [{"step": step} for step in range(steps + 1)]
    for line in lines[1:]:
        line |= {"episodes": 10, "sampled_tokens": tokens} | ({"branch_tokens": branch_tokens} if branch_tokens else {})
    for line, value in zip(lines[::every], values, strict=True):
        line |= {} if value is None else {"eval_success": value, "eval_episodes": played}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text('{"format": 1, "command": "train"}')
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def alarms(seeds, groups=2, *, skewed=False, shared=0, strata=1, paired=True, effect=0, studies=10_000):
    """The share of studies in which any group is told from the baseline. `shared` and `effect` are in deviations."""
    rng, shape = np.random.default_rng(1), (groups, strata, seeds, studies)
    values = (rng.exponential(size=shape) if skewed else rng.normal(size=shape)) + shared * rng.normal(size=shape[2:])
    values[1] += effect
    baseline, *others = (
        [Sample(own, tuple(range(first, first + seeds))) for own in group]
        for group, first in zip(values, np.arange(groups) * (0 if paired else seeds), strict=True)
    )
    return float((holm(np.array([difference(own, baseline).p for own in others])) < ALPHA).any(0).mean())

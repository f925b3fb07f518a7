"""Sets groups of runs beside a baseline: at equal steps, at equal tokens, and by the episodes that they need."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from counterturn.cluster.experiments import stats
from counterturn.cluster.experiments.grouping import choose_baseline
from counterturn.cluster.experiments.load_runs import AXES, RunHistory, read_lines, read_trace
from counterturn.cluster.experiments.stats import ALPHA, Estimate, Sample, Values
from counterturn.envs.core.errors import InputError, require, suggest

Result = dict[str, Any]
Cells = dict[str, list[RunHistory]]
"""One group's runs by their stratum, in the order of their seeds."""

NAMED_STEPS = 5
CURVE_POINTS = 200
REACH_POINTS = 1000
"""At which a curve is looked at, over as many episodes as the baseline played."""


def compare(
    groups: Mapping[str, Sequence[Path] | Mapping[str, Sequence[Path]]],
    metric: str = "eval_success",
    baseline: str | None = None,
    *,
    lower_is_better: bool = False,
    finished_only: bool = False,
) -> Result:
    """`groups` gives each label its runs, or its runs by stratum. The result is JSON data."""
    folders = {label: own if isinstance(own, Mapping) else {"": own} for label, own in groups.items()}
    notes: list[str] = []
    cells = {
        label: {name: kept for name, runs in own.items() if (kept := _read(runs, metric, finished_only, notes))}
        for label, own in folders.items()
    }
    cells = {label: own for label, own in cells.items() if own}
    if not cells:
        runs = [run for own in folders.values() for runs in own.values() for run in runs]
        names = sorted({name for run in runs for line in read_lines(run) for name in line})
        hint = "" if metric in names or not names else f" {suggest(metric, names)}"
        raise InputError(f"No {'finished ' * finished_only}run has {metric} after step 0.{hint}")
    baseline = choose_baseline(folders, baseline)
    require(baseline in cells, f"No run of the baseline, {baseline}, is left to compare with. {' '.join(notes)}")
    cells = {baseline: cells[baseline]} | cells
    strata = {name: [run for own in cells.values() for run in own.get(name, ())] for name in _strata(cells)}
    if metric.startswith("eval_"):
        notes += [own for runs in strata.values() for own in _remarks_on_held_out(runs)]
    notes += _remarks_on_groups(cells, baseline) + [own for runs in strata.values() for own in _gaps(runs, metric)]

    budgets = {axis: _budgets(strata, axis, notes) for axis in ("steps", "tokens")}
    rows: dict[str, Result] = {
        label: {"runs": {name: [str(run.folder) for run in runs] for name, runs in own.items()}}
        for label, own in cells.items()
    }
    for axis, budget in budgets.items():
        views = _at_budget(cells, baseline, axis, budget) if budget else {}
        for label, row in rows.items():
            row[f"by_{axis}"] = views.get(label)
    for label, own in cells.items():
        sign = -1 if lower_is_better else 1
        rows[label]["to_reach"] = budgets["steps"] and _reach(own, cells[baseline], budgets["steps"], sign)
        rows[label]["curves"] = {name: {axis: _curve(runs, axis) for axis in AXES} for name, runs in own.items()}
    return {"metric": metric, "baseline": baseline, "budgets": budgets, "groups": rows, "notes": notes}


def _read(folders: Sequence[Path], metric: str, finished_only: bool, notes: list[str]) -> list[RunHistory]:
    by_seed: dict[int, RunHistory] = {}
    traces = [read_trace(Path(folder), metric) for folder in folders]
    for run in sorted(traces, key=lambda own: -own.spent["steps"].max(initial=0)):
        remarks = list(run.remarks)
        if not run.spent["steps"].any():
            remarks.append(f"has no {metric} after step 0, so it is left out")
        elif finished_only and not run.finished:
            remarks.append("is left out")
        elif (twin := by_seed.setdefault(run.seed, run)) is not run:
            remarks.append(f"repeats the seed of {twin.folder}, so it is left out")
        notes += [f"{run.folder} {', and '.join(remarks)}."] * bool(remarks)
    return [by_seed[seed] for seed in sorted(by_seed)]


def _strata(cells: Mapping[str, Cells]) -> list[str]:
    return list(dict.fromkeys(name for own in cells.values() for name in own))


def _remarks_on_groups(cells: Mapping[str, Cells], baseline: str) -> list[str]:
    notes, strata = [], _strata(cells)
    for label, own in cells.items():
        for name, runs in own.items():
            seeds, where = [run.seed for run in runs], f" in {name}" * bool(name)
            if len(runs) == 1:
                notes.append(f"{label} has one seed{where}, which gives no interval and no test.")
            elif name in cells[baseline] and seeds != [run.seed for run in cells[baseline][name]]:
                notes.append(f"{label} has other seeds than the baseline{where}, so their runs are not paired.")
        if absent := [name for name in strata if name not in own]:
            notes.append(f"{label} has no run in {', '.join(absent)}. A difference is over the strata of both sides.")
    return notes


def _remarks_on_held_out(runs: Sequence[RunHistory]) -> list[str]:
    """Refuses runs with the same settings for their data and other held-out tasks, and names those set otherwise."""
    known = [run for run in runs if run.held_out]
    firsts: dict[str, RunHistory] = {}
    for run in known:
        first = firsts.setdefault(run.data_settings, run)
        require(
            first.held_out == run.held_out,
            f"{first.folder} and {run.folder} were evaluated on different tasks, since their data changed between "
            "them. Compare runs of the same data, or evaluate the models again with `counterturn eval`.",
        )
    others = [str(run.folder) for run in firsts.values() if run.held_out != known[0].held_out]
    return [f"The held-out data of {', '.join(others)} is not that of {known[0].folder}."] if others else []


def _gaps(runs: Sequence[RunHistory], metric: str) -> list[str]:
    notes, step = [], min(run.spent["steps"][-1] for run in runs)
    steps = np.unique(np.concatenate([run.spent["steps"] for run in runs]))
    for run in runs:
        own = run.spent["steps"]
        if missing := [f"{gap:g}" for gap in np.setdiff1d(steps, own) if own[0] < gap < own[-1]]:
            listed = ", ".join(missing[:NAMED_STEPS]) + ", …" * (len(missing) > NAMED_STEPS)
            notes.append(f"{run.folder} has no {metric} at step {listed}, so it is interpolated there.")
    shortest = [str(run.folder) for run in runs if run.spent["steps"][-1] == step]
    if len(shortest) < len(runs):
        notes.append(f"Longer runs are cut at step {step:g}, the last with {metric} in {', '.join(shortest)}.")
    return notes


def _budgets(strata: Mapping[str, Sequence[RunHistory]], axis: str, notes: list[str]) -> dict[str, float] | None:
    """For each stratum, the most that all its runs reach."""
    budgets = {name: float(min(run.spent[axis][-1] for run in runs)) for name, runs in strata.items()}
    for name, runs in strata.items():
        for run in runs:
            if not run.spent[axis][-1] or run.spent[axis][0] > budgets[name]:
                cause = "has its first value after another's last" if run.spent[axis][-1] else "records none"
                notes.append(f"There is no comparison by {axis}, since {run.folder} {cause}.")
                return None
    return budgets


def _sample(runs: Sequence[RunHistory], axis: str, points: Values | float, sign: int = 1) -> Sample:
    values = sign * np.array([run.at(axis, np.atleast_1d(points)) for run in runs])
    return Sample(values, tuple(run.seed for run in runs), max(run.grain for run in runs))


def _numbers(estimate: Estimate) -> tuple[float, list[float] | None]:
    interval = [estimate.low.item(), estimate.high.item()]
    return estimate.value.item(), None if math.isnan(interval[0]) else interval


def _at_budget(cells: Mapping[str, Cells], baseline: str, axis: str, budget: Mapping[str, float]) -> dict[str, Result]:
    samples = {
        label: {name: _sample(runs, axis, budget[name]) for name, runs in own.items()} for label, own in cells.items()
    }
    rows: dict[str, Result] = {}
    for label, own in samples.items():
        row = rows[label] = dict.fromkeys(("difference", "difference_interval", "p", "p_holm", "significant"))
        row["mean"], row["interval"] = _numbers(stats.mean(list(own.values())))
        if label != baseline and (shared := [name for name in own if name in samples[baseline]]):
            gap = stats.difference([own[name] for name in shared], [samples[baseline][name] for name in shared])
            row["difference"], row["difference_interval"] = _numbers(gap)
            row["p"] = gap.p.item() if row["difference_interval"] else None
    tested = [row for row in rows.values() if row["p"] is not None]
    for row, p in zip(tested, stats.holm(np.array([row["p"] for row in tested])).tolist(), strict=True):
        row["p_holm"], row["significant"] = p, p < ALPHA
    return rows


def _reach(own: Cells, baseline: Cells, steps: Mapping[str, float], sign: int) -> Result | None:
    """Where the mean curve first meets the baseline's final value, and the range in which the seeds leave that open."""
    shared = [name for name in own if name in baseline]
    played = {
        name: float(
            np.mean([np.interp(steps[name], run.spent["steps"], run.spent["episodes"]) for run in baseline[name]])
        )
        for name in shared
    }
    if not (shared and all(played.values())):
        return None
    # Strata differ in length, so each is measured in shares of what its baseline played.
    knots = [run.spent["episodes"] / played[name] for name in shared for run in own[name]]
    first, last = max(run[0] for run in knots), min(run[-1] for run in knots)
    shares = np.unique(np.concatenate([*knots, np.arange(0, last, 1 / REACH_POINTS)]))
    shares = shares[(first <= shares) & (shares <= last)]
    gap = stats.difference(
        [_sample(own[name], "episodes", shares * played[name], sign) for name in shared],
        [_sample(baseline[name], "steps", steps[name], sign) for name in shared],
    )
    whole = sum(played.values()) / len(shared)

    def earliest(values: Values) -> float | None:
        met = shares[values >= -1e-9]
        return float(met[0]) if len(met) else None

    # Among so many points the seeds agree somewhere by chance, so the lower limit must also stay above.
    from_here_on = np.minimum.accumulate(gap.low[::-1])[::-1]
    share, ends = earliest(gap.value), [earliest(gap.high), earliest(from_here_on)]
    return {
        "episodes": None if share is None else round(share * whole),
        "share": share,
        "share_interval": None if own is baseline or np.isnan(gap.low).all() else ends,
        "baseline_episodes": round(whole),
    }


def _curve(runs: Sequence[RunHistory], axis: str) -> Result:
    """Over the range that all the runs cover."""
    points = np.unique(np.concatenate([run.spent[axis] for run in runs]))
    first, last = max(run.spent[axis][0] for run in runs), min(run.spent[axis][-1] for run in runs)
    points = points[(first <= points) & (points <= last)]
    points = points if len(points) <= CURVE_POINTS else np.linspace(first, last, CURVE_POINTS)
    sample = _sample(runs, axis, points)
    estimate = stats.mean([sample])
    band = {"low": estimate.low.tolist(), "high": estimate.high.tolist()}
    curve = {"x": points.tolist(), "mean": estimate.value.tolist()} | (band if len(runs) > 1 else dict.fromkeys(band))
    return curve | {"range": [sample.values.min(0).tolist(), sample.values.max(0).tolist()]}

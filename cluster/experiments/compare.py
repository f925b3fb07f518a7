"""Compares groups of runs with a baseline: at equal steps and tokens, by area, and by the budget they need."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import integrate

from counterturn.cluster.experiments import stats
from counterturn.cluster.experiments.grouping import choose_baseline
from counterturn.cluster.experiments.load_runs import AXES, RunHistory, read_history, read_lines
from counterturn.cluster.experiments.stats import ALPHA, Estimate, Sample, Values
from counterturn.envs.core.errors import InputError, require, suggest

Result = dict[str, Any]
Cells = dict[str, list[RunHistory]]
"""One group's runs by stratum, in seed order."""
Measure = Callable[[Sequence[RunHistory], float], Sample]
"""Gives one number for each run of a stratum, given the stratum's budget."""

NAMED_STEPS = 5
"""A note lists at most this many missing steps."""
CURVE_POINTS = 200
REACH_POINTS = 1000
"""How many points of a curve `_reach` tests, over as many episodes as the baseline played."""


def compare(
    groups: Mapping[str, Sequence[Path] | Mapping[str, Sequence[Path]]],
    metric: str = "eval_success",
    baseline: str | None = None,
    *,
    lower_is_better: bool = False,
    finished_only: bool = False,
) -> Result:
    """Compares each group of runs with the baseline on one metric, and returns what `compare --json` prints.

    `groups` maps each label to its run folders, or to its run folders by stratum.
    """
    folders = {label: runs if isinstance(runs, Mapping) else {"": runs} for label, runs in groups.items()}
    notes: list[str] = []
    cells = {
        label: {name: kept for name, runs in group.items() if (kept := _read(runs, metric, finished_only, notes))}
        for label, group in folders.items()
    }
    cells = {label: group for label, group in cells.items() if group}
    if not cells:
        runs = [run for group in folders.values() for runs in group.values() for run in runs]
        names = sorted({name for run in runs for line in read_lines(run) for name in line})
        hint = "" if metric in names or not names else f" {suggest(metric, names)}"
        raise InputError(f"No {'finished ' * finished_only}run has {metric} after step 0.{hint}")
    baseline = choose_baseline(folders, baseline)
    require(baseline in cells, f"No run of the baseline, {baseline}, is left to compare with. {' '.join(notes)}")
    cells = {baseline: cells[baseline]} | cells
    strata = {name: [run for group in cells.values() for run in group.get(name, ())] for name in _strata(cells)}
    if metric.startswith("eval_"):
        notes += [note for runs in strata.values() for note in _remarks_on_held_out(runs)]
    notes += _remarks_on_groups(cells, baseline) + [note for runs in strata.values() for note in _gaps(runs, metric)]

    budgets = {axis: _budgets(strata, axis, notes) for axis in ("steps", "tokens")}
    rows: dict[str, Result] = {
        label: {"runs": {name: [str(run.folder) for run in runs] for name, runs in group.items()}}
        for label, group in cells.items()
    }
    views: dict[str, tuple[dict[str, float] | None, Measure]] = {
        "by_steps": (budgets["steps"], lambda runs, steps: _sample(runs, "steps", steps)),
        "by_tokens": (budgets["tokens"], lambda runs, tokens: _sample(runs, "tokens", tokens)),
        "by_area": (budgets["steps"], _area),
    }
    for view, (budget, measure) in views.items():
        tested = _tested(cells, baseline, measure, budget) if budget else {}
        for label, row in rows.items():
            row[view] = tested.get(label)
    for label, group in cells.items():
        sign = -1 if lower_is_better else 1
        rows[label]["to_reach"] = budgets["steps"] and _reach(group, cells[baseline], budgets["steps"], sign)
        rows[label]["curves"] = {name: {axis: _curve(runs, axis) for axis in AXES} for name, runs in group.items()}
    return {"metric": metric, "baseline": baseline, "budgets": budgets, "groups": rows, "notes": notes}


def _read(folders: Sequence[Path], metric: str, finished_only: bool, notes: list[str]) -> list[RunHistory]:
    """Reads one usable run for each seed, in seed order, and adds a note on each run that has a problem.

    Of several runs with the same seed, the longest is kept.
    """
    by_seed: dict[int, RunHistory] = {}
    histories = [read_history(Path(folder), metric) for folder in folders]
    for run in sorted(histories, key=lambda run: -run.spent["steps"].max(initial=0)):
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
    return list(dict.fromkeys(name for group in cells.values() for name in group))


def _remarks_on_groups(cells: Mapping[str, Cells], baseline: str) -> list[str]:
    """Returns notes on groups that have one seed, other seeds than the baseline, or no run in some stratum."""
    notes = []
    strata = _strata(cells)
    for label, group in cells.items():
        for name, runs in group.items():
            seeds = [run.seed for run in runs]
            where = f" in {name}" * bool(name)
            if len(runs) == 1:
                notes.append(f"{label} has one seed{where}, which gives no interval and no test.")
            elif name in cells[baseline] and seeds != [run.seed for run in cells[baseline][name]]:
                notes.append(f"{label} has other seeds than the baseline{where}, so their runs are not paired.")
        if absent := [name for name in strata if name not in group]:
            notes.append(f"{label} has no run in {', '.join(absent)}. A difference is over the strata of both sides.")
    return notes


def _remarks_on_held_out(runs: Sequence[RunHistory]) -> list[str]:
    """Returns a note on runs whose data settings give them other held-out tasks than the first run's.

    Raises `InputError` if two runs have the same data settings and different held-out tasks.
    """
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
    """Returns notes on missing values that are interpolated, and on longer runs that are cut short."""
    notes = []
    step = min(run.spent["steps"][-1] for run in runs)
    steps = np.unique(np.concatenate([run.spent["steps"] for run in runs]))
    for run in runs:
        measured = run.spent["steps"]
        if missing := [f"{gap:g}" for gap in np.setdiff1d(steps, measured) if measured[0] < gap < measured[-1]]:
            listed = ", ".join(missing[:NAMED_STEPS]) + ", …" * (len(missing) > NAMED_STEPS)
            notes.append(f"{run.folder} has no {metric} at step {listed}, so it is interpolated there.")
    shortest = [str(run.folder) for run in runs if run.spent["steps"][-1] == step]
    if len(shortest) < len(runs):
        notes.append(f"Longer runs are cut at step {step:g}, the last with {metric} in {', '.join(shortest)}.")
    return notes


def _budgets(strata: Mapping[str, Sequence[RunHistory]], axis: str, notes: list[str]) -> dict[str, float] | None:
    """Returns the most steps or tokens that all runs of each stratum reach, or None if the runs share no range."""
    budgets = {name: float(min(run.spent[axis][-1] for run in runs)) for name, runs in strata.items()}
    for name, runs in strata.items():
        for run in runs:
            if not run.spent[axis][-1] or run.spent[axis][0] > budgets[name]:
                cause = "has its first value after another's last" if run.spent[axis][-1] else "records none"
                notes.append(f"There is no comparison by {axis}, since {run.folder} {cause}.")
                return None
    return budgets


def _sample(runs: Sequence[RunHistory], axis: str, points: Values | float, sign: int = 1) -> Sample:
    """Returns the runs' values at the given points of an axis, as [seeds, points]."""
    values = sign * np.array([run.at(axis, np.atleast_1d(points)) for run in runs])
    return Sample(values, tuple(run.seed for run in runs), max(run.resolution for run in runs))


def _area(runs: Sequence[RunHistory], steps: float) -> Sample:
    """Returns the area under each run's curve from step 0 to `steps`, divided by `steps`, as [seeds, 1]."""
    knots = np.unique(np.concatenate([[0, steps], *(run.spent["steps"] for run in runs)]).clip(max=steps))
    sample = _sample(runs, "steps", knots)
    return replace(sample, values=integrate.trapezoid(sample.values, knots)[:, None] / steps)


def _numbers(estimate: Estimate) -> tuple[float, list[float] | None]:
    """Returns a scalar estimate's value and interval. The interval is None if it cannot be computed."""
    interval = [estimate.low.item(), estimate.high.item()]
    return estimate.value.item(), None if math.isnan(interval[0]) else interval


def _tested(
    cells: Mapping[str, Cells], baseline: str, measure: Measure, budget: Mapping[str, float]
) -> dict[str, Result]:
    """Returns each group's mean of a measure, its difference from the baseline, and Holm-corrected p-values."""
    samples = {
        label: {name: measure(runs, budget[name]) for name, runs in group.items()} for label, group in cells.items()
    }
    rows: dict[str, Result] = {}
    for label, group in samples.items():
        row = rows[label] = dict.fromkeys(("difference", "difference_interval", "p", "p_holm", "significant"))
        row["mean"], row["interval"] = _numbers(stats.mean(list(group.values())))
        if label != baseline and (shared := [name for name in group if name in samples[baseline]]):
            gap = stats.difference([group[name] for name in shared], [samples[baseline][name] for name in shared])
            row["difference"], row["difference_interval"] = _numbers(gap)
            row["p"] = gap.p.item() if row["difference_interval"] else None
    tested = [row for row in rows.values() if row["p"] is not None]
    for row, p in zip(tested, stats.holm(np.array([row["p"] for row in tested])).tolist(), strict=True):
        row["p_holm"], row["significant"] = p, p < ALPHA
    return rows


def _reach(group: Cells, baseline: Cells, steps: Mapping[str, float], sign: int) -> Result | None:
    """Finds after how many episodes the group's mean curve first meets the baseline's final value, with a range."""
    shared = [name for name in group if name in baseline]
    played = {
        name: float(
            np.mean([np.interp(steps[name], run.spent["steps"], run.spent["episodes"]) for run in baseline[name]])
        )
        for name in shared
    }
    if not (shared and all(played.values())):
        return None
    # Strata differ in length, so episodes are counted as a share of those that the stratum's baseline played.
    knots = [run.spent["episodes"] / played[name] for name in shared for run in group[name]]
    first, last = max(run[0] for run in knots), min(run[-1] for run in knots)
    shares = np.unique(np.concatenate([*knots, np.arange(0, last, 1 / REACH_POINTS)]))
    shares = shares[(first <= shares) & (shares <= last)]
    gap = stats.difference(
        [_sample(group[name], "episodes", shares * played[name], sign) for name in shared],
        [_sample(baseline[name], "steps", steps[name], sign) for name in shared],
    )
    whole = sum(played.values()) / len(shared)

    def earliest(values: Values) -> float | None:
        met = shares[values >= -1e-9]
        return float(met[0]) if len(met) else None

    # Among so many points the seeds agree somewhere by chance, so the lower limit must also stay above 0 from then on.
    from_here_on = np.minimum.accumulate(gap.low[::-1])[::-1]
    share = earliest(gap.value)
    ends = [earliest(gap.high), earliest(from_here_on)]
    return {
        "episodes": None if share is None else round(share * whole),
        "share": share,
        "share_interval": None if group is baseline or np.isnan(gap.low).all() else ends,
        "baseline_episodes": round(whole),
        "tokens_share": None if share is None else _tokens_share(group, baseline, played, share),
    }


def _tokens_share(group: Cells, baseline: Cells, played: Mapping[str, float], share: float) -> float | None:
    """Returns the tokens that the group sampled in a `share` of the episodes, as a share of all the baseline's."""

    def tokens(runs: Sequence[RunHistory], episodes: float) -> float:
        return float(np.mean([np.interp(episodes, run.spent["episodes"], run.spent["tokens"]) for run in runs]))

    pairs = [(tokens(group[name], share * whole), tokens(baseline[name], whole)) for name, whole in played.items()]
    return float(np.mean([own / base for own, base in pairs])) if all(base for _, base in pairs) else None


def _curve(runs: Sequence[RunHistory], axis: str) -> Result:
    """Returns the runs' mean curve with its 95% band, over the range that all the runs cover."""
    points = np.unique(np.concatenate([run.spent[axis] for run in runs]))
    first, last = max(run.spent[axis][0] for run in runs), min(run.spent[axis][-1] for run in runs)
    points = points[(first <= points) & (points <= last)]
    points = points if len(points) <= CURVE_POINTS else np.linspace(first, last, CURVE_POINTS)
    sample = _sample(runs, axis, points)
    estimate = stats.mean([sample])
    band = {"low": estimate.low.tolist(), "high": estimate.high.tolist()}
    curve = {"x": points.tolist(), "mean": estimate.value.tolist()} | (band if len(runs) > 1 else dict.fromkeys(band))
    return curve | {"range": [sample.values.min(0).tolist(), sample.values.max(0).tolist()]}

"""Writes the study's tables as Markdown, and draws its figure."""

from statistics import fmean

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy import stats

from counterturn.cluster.experiments.compare import compare
from counterturn.cluster.experiments.comparison_plot import draw_groups

from study.settings import ARMS, BASELINE
from support.commands import metrics
from support.tables import number, table, within


def _rate(rate):
    return f"{rate:.1e}".replace(".0e", "e").replace("e-0", "e-")


def _p(value):
    return "" if value is None else "<0.001" if value < 0.001 else f"{value:.2g}"


def _played(runs):
    """Returns the episodes of a run, with its branches."""
    return fmean(sum(line.get("episodes", 0) + line.get("branches", 0) for line in metrics(run)) for run in runs)


def _budgets(reach, own, baseline):
    """Returns the shares of GRPO's episodes, tokens and processor time with which an arm reached its final success."""
    if reach["episodes"] is None:
        return ["not reached", "", ""]
    of_own_run = reach["episodes"] / sum(line.get("episodes", 0) for line in metrics(own.runs[0]))
    episodes = of_own_run * _played(own.runs) / _played(baseline.runs)
    return list(map(number, (episodes, reach["tokens_share"], of_own_run * own.seconds / baseline.seconds)))


def learning(comparisons, trained):
    """Returns the table that compares each arm's training with GRPO's."""
    rows = [
        [
            f"`{name}`" * (arm == BASELINE),
            f"`{arm}`",
            _rate(trained[name, arm].rate),
            f"{number(group['curves']['']['steps']['mean'][0])} → {number(group['by_steps']['mean'])}",
            number((area := group["by_area"])["mean"], ".3f"),
            within(area["difference"], area["difference_interval"], "+.3f"),
            _p(area["p"]),
            _p(area["p_holm"]),
            *_budgets(group["to_reach"], trained[name, arm], trained[name, BASELINE]),
        ]
        for name, result in comparisons.items()
        for arm, group in result["groups"].items()
    ]
    header = ["Task", "Arm", "Learning rate", "Success", "Area", "Area − GRPO's (95%)", "p", "Holm's p"]
    return table([*header, "Episodes", "Tokens", "Time"], rows)


def tuning(trained):
    """Returns the table of each arm's mean success on the tuning seeds, at each learning rate."""
    rows = [
        [f"`{name}`" * (arm == BASELINE), f"`{arm}`", ", ".join(f"{_rate(k)}: {v:.2f}" for k, v in each.areas.items())]
        for (name, arm), each in trained.items()
    ]
    return table(["Task", "Arm", "Mean success by rate"], rows)


def _gained(comparison, arm):
    return comparison["groups"][arm]["by_area"]["difference"] if arm in comparison["groups"] else None


def audits(audited, comparisons):
    """Returns the table of each task's audit, beside what each arm gained in training."""
    rows = [
        [
            f"`{name}`" * (arm == BASELINE),
            f"`{arm}`" if arm in ARMS else arm,
            number(row.get("correlation")),
            number(row.get("beyond_outcome")),
            number((gradient := row["gradient"])["grpo_cosine"]),
            number(gradient["agreement"]),
            within(gradient["over_grpo"], gradient["intervals"]["over_grpo"] if arm != BASELINE else None),
            number(_gained(comparisons[name], arm), "+.3f"),
        ]
        for name, scores in audited.items()
        for arm, row in scores.items()
        if arm != "independent_forks"
    ]
    header = ["Task", "Arm", "`correlation`", "`beyond_outcome`", "`grpo_cosine`", "`agreement`", "`over_grpo` (95%)"]
    return table([*header, "Area − GRPO's"], rows)


def ranking(audited, comparisons):
    """Returns the table of how well each of the audit's measures ranked the arms, GRPO aside, by the area gained."""
    pairs = [
        (row | row["gradient"], gained)
        for name, scores in audited.items()
        for arm, row in scores.items()
        if (gained := _gained(comparisons[name], arm)) is not None and row["gradient"]["over_grpo"] is not None
    ]
    rows = []
    for measure in ("over_grpo", "beyond_outcome", "correlation"):
        found = stats.spearmanr([row[measure] for row, _ in pairs], [gained for _, gained in pairs])
        rows.append([f"`{measure}`", len(pairs), number(found.statistic), _p(found.pvalue)])
    return table(["Measure", "Arms", "Spearman's correlation with the area gained", "p"], rows)


def curves(runs):
    """Returns the table of each run's held-out curve, and of each arm's area beside the first arm's."""
    first, folders = next(iter(runs.items()))
    header = [
        "Arm",
        *(folder.name.replace("seed=", "Seed ") for folder in folders),
        "Area",
        f"Area − `{first}`'s (95%)",
    ]
    rows = []
    for arm, group in compare(runs, baseline=first)["groups"].items():
        successes = ([line["eval_success"] for line in metrics(run) if "eval_success" in line] for run in runs[arm])
        area = group["by_area"]
        gained = within(area["difference"], area["difference_interval"], "+.3f")
        rows.append(
            [
                f"`{arm}`",
                *(" → ".join(f"{value:.3f}" for value in each) for each in successes),
                f"{area['mean']:.3f}",
                gained,
            ]
        )
    return table(header, rows)


def draw(comparisons, path):
    """Saves a figure of held-out success against steps, with a plot for each task."""
    palette = [to_hex(colour) for colour in colormaps["tab10"].colors]
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(1, len(comparisons)), comparisons.items(), strict=True):
        colours = dict(zip((arm for arm in result["groups"] if arm != BASELINE), palette, strict=False))
        draw_groups(axes, result, "steps", colours=colours)
        for band in list(axes.collections):  # So many bands hide the curves. The table has the intervals.
            band.remove()
        axes.set(title=name, ylabel="held-out success", ylim=(0, 1))
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, fontsize="small")
    figure.savefig(path, dpi=100)

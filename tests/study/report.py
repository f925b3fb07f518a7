"""Writes the study's tables as Markdown, and draws its figure."""

from statistics import fmean

from matplotlib.figure import Figure

from counterturn.cluster.audit.entries import CONTROLS
from counterturn.cluster.experiments.comparison_plot import draw_groups

from study.settings import ARMS
from support.commands import metrics


def table(header, rows):
    """Returns a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _number(value, form=".2f"):
    return "" if value is None else format(value, form.replace(".", "z.")).replace("-", "−")


def _within(value, interval, form=".2f"):
    return _number(value, form) + (f" ({' to '.join(_number(end, form) for end in interval)})" if interval else "")


def _tied_share(run):
    lines = [line for line in metrics(run) if line["step"]]
    return sum(line["tied_groups"] for line in lines), sum(line["episodes"] for line in lines)


def learning(comparisons, arms, sizes):
    """Returns the table that compares each arm's training with GRPO's."""
    rows = []
    for name, result in comparisons.items():
        for arm, group in result["groups"].items():
            steps, tokens, share = group["by_steps"], group["by_tokens"], group["to_reach"]["share"]
            tied = fmean(ties * sizes[name] / episodes for ties, episodes in map(_tied_share, arms[name][arm]["runs"]))
            ends = [metrics(run)[-1]["eval_success"] for run in arms[name][arm]["runs"]]
            rows.append(
                [
                    f"`{name}`" if arm == result["baseline"] else "",
                    f"`{arm}`",
                    f"{arms[name][arm]['rate']:.1e}".replace(".0e", "e").replace("e-0", "e-"),
                    f"{tied:.0%}",
                    _within(steps["mean"], [min(ends), max(ends)]),
                    _within(steps["difference"], steps["difference_interval"], "+.2f"),
                    _number(steps["p_holm"]),
                    _number(tokens["difference"], "+.2f"),
                    _number(share) or "not reached",
                ]
            )
    header = [
        "Setting",
        "Method",
        "Rate",
        "Tied groups",
        "Success (range)",
        "Less GRPO's (95%)",
        "p",
        "At equal tokens",
    ]
    return table([*header, "Share of episodes to GRPO's end"], rows)


def audited(audits):
    """Returns the table of each setting's audit, with the controls last."""
    rows = [
        [
            f"`{name}`" if index == 0 else "",
            f"`{label}`",
            _number(score["correlation"]),
            _within(score["beyond_outcome"], score["intervals"]["beyond_outcome"]),
            _number(score.get("bits")),
            f"{score['signal']:.0%}",
            _within(pay["effect"], pay["interval"], "+.2f") if (pay := score["pays"]["ending"]) else "",
            ", ".join(score["flags"]),
        ]
        for name, scores in audits.items()
        for index, (label, score) in enumerate(sorted(scores.items(), key=lambda row: row[0] in CONTROLS))
    ]
    header = ["Setting", "Method", "Correlation", "Beyond the outcome (95%)", "With the bits", "Groups with signal"]
    return table([*header, "Pay for ending (99%)", "Flags"], rows)


def findings(variants):
    """Returns the table of how each variant's metrics changed over its runs."""

    def spread(runs, key, line):
        values = [metrics(run)[line][key] for run in runs]
        return _within(fmean(values), [min(values), max(values)] if len(runs) > 1 else None)

    rows = [
        [
            label,
            f"{spread(runs, 'eval_success', 0).split()[0]} → {spread(runs, 'eval_success', -1)}",
            f"{spread(runs, 'eval_env_questions', 0).split()[0]} → {spread(runs, 'eval_env_questions', -1)}",
            _number(fmean(line["mismatch_kl"] for run in runs for line in metrics(run)[1:]), ".1e"),
            f"{spread(runs, 'entropy', 1).split()[0]} → {spread(runs, 'entropy', -1).split()[0]}",
        ]
        for label, runs in variants.items()
    ]
    return table(["Run", "Success (range)", "Questions (range)", "Mean mismatch KL", "Entropy"], rows)


def draw(comparisons, path):
    """Saves a figure of held-out success against episodes, with a plot for each setting."""
    colours = {arm: f"C{index}" for index, arm in enumerate(list(ARMS)[1:])}
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(1, len(comparisons)), comparisons.items(), strict=True):
        draw_groups(axes, result, "episodes", colours=colours)
        for band in list(axes.collections):  # Bands from three seeds hide the curves. The table has the intervals.
            band.remove()
        axes.set(title=name, ylabel="held-out success", ylim=(0, 1))
        axes.legend(frameon=False, loc="upper left" if name == "hard" else "lower right")
    figure.savefig(path, dpi=100)

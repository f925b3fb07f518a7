"""Defines `sweep` and `compare`, which train many runs and compare them."""

from pathlib import Path
from typing import Annotated

import typer

from counterturn.cluster.cli import render
from counterturn.cluster.cli.commands.arguments import Debug, Head, Json, Overrides, RecipeName, results
from counterturn.envs.core.errors import RunError, require

app = typer.Typer()


@app.command()
def sweep(
    recipe: RecipeName,
    over: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B", help="A key and its values. Put a value that holds commas in double quotes."),
    ],
    out: Annotated[Path, typer.Option(help="The folder that holds a run for each combination.")],
    overrides: Overrides = None,
    address: Head = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train every combination of some keys' values. The same command resumes, and two at once share the work."""
    with results(as_json, render.sweep) as emit:
        from counterturn.cluster.experiments import sweep
        from counterturn.cluster.experiments.grid import combinations

        runs = list(sweep.sweep(combinations(recipe, overrides or (), over), out, address, debug))
        emit({"runs": runs})
        if failed := sum(run["state"] == "failed" for run in runs):
            raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs' folders, or folders of runs.")],
    metric: Annotated[str, typer.Option(help="A key of metrics.jsonl.")] = "eval_success",
    baseline: Annotated[
        str | None, typer.Option(help="A group, as KEY=VALUE or VALUE. By default GRPO's, or else the first.")
    ] = None,
    strata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A key to average over, and not to group by: env.* by default, or none."),
    ] = None,
    lower_is_better: Annotated[bool, typer.Option("--lower-is-better", help="As for eval_turns.")] = False,
    finished: Annotated[bool, typer.Option("--finished", help="Leave out unfinished runs.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the curves: PNG, SVG or PDF.")] = None,
    as_json: Json = False,
) -> None:
    """Group runs by what differs in their recipes, and compare the groups over seeds, by steps, tokens and area."""
    with results(as_json, render.comparison) as emit:
        from counterturn.cluster.experiments import compare, grouping
        from counterturn.cluster.experiments.load_runs import find_runs
        from counterturn.cluster.store.run_folder import RunFolder

        folders = [folder for folder in find_runs(runs) if RunFolder(folder).command() != "eval"]
        require(folders, "These folders hold single evaluations, and no run. `counterturn view` shows them together.")
        groups = grouping.group_runs(folders, strata or grouping.STRATA)
        result = compare.compare(groups, metric, baseline, lower_is_better=lower_is_better, finished_only=finished)
        if plot:
            from counterturn.cluster.experiments.comparison_plot import draw_comparison

            draw_comparison(result, plot)
        emit(result)

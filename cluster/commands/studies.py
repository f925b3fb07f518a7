"""The commands that queue many runs, and set them side by side."""

from pathlib import Path
from typing import Annotated

import typer

from counterturn.cluster import reports
from counterturn.cluster.commands.arguments import Debug, Head, Json, Overrides, RecipeName, results
from counterturn.envs.errors import RunError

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
    with results(as_json, reports.sweep) as emit:
        from counterturn.cluster import sweep as queue
        from counterturn.cluster.grid import combinations

        runs = list(queue.sweep(combinations(recipe, overrides or (), over), out, address, debug))
        emit({"runs": runs})
        if failed := sum(run["state"] == "failed" for run in runs):
            raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")

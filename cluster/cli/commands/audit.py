"""Defines `audit`, which scores credit methods against forked rollouts."""

from pathlib import Path
from typing import Annotated

import typer

from counterturn.cluster.cli import render_audit
from counterturn.cluster.cli.commands.arguments import Debug, Head, Json, Overrides, RecipeName, results
from counterturn.envs.core.errors import require

app = typer.Typer()


@app.command()
def audit(
    recipe: RecipeName,
    overrides: Overrides = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B+C", help="Those to score; + combines. By default the recipe's and all cheap ones."),
    ] = None,
    groups: Annotated[int | None, typer.Option(help="How many to play: 32, or as many as --out has.")] = None,
    forks: Annotated[
        int | None, typer.Option(help="From each turn, in each of three sets: 6, or as --out has.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Keeps the episodes and forks, to score them again.")] = None,
    gradient: Annotated[bool, typer.Option(help="Compares gradients too, which takes a backward pass each.")] = True,
    address: Head = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Find each turn's worth by forks, and score credit methods against it. Nothing is trained."""
    require(groups is None or 1 <= groups <= 10_000, "--groups must be from 1 to 10,000.")
    require(forks is None or 1 <= forks <= 1000, "--forks must be from 1 to 1,000.")
    with results(as_json, render_audit.audit) as emit:
        from counterturn.cluster.audit import auditing
        from counterturn.cluster.audit.entries import choose

        entries = choose(recipe, overrides or (), methods or ())
        emit(
            auditing.audit(
                entries, out=out, groups=groups, forks=forks, gradient=gradient, address=address, debug=debug
            )
        )

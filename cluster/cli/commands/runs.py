"""Defines the commands that start, check, inspect and resize a run."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from counterturn.cluster.cli import render
from counterturn.cluster.cli.commands.arguments import (
    Debug,
    Head,
    Json,
    Out,
    Overrides,
    RecipeName,
    Run,
    Url,
    read_recipe,
    results,
)

logger = logging.getLogger(__name__)

app = typer.Typer()


@app.command()
def train(
    recipe: RecipeName,
    out: Out,
    overrides: Overrides = None,
    address: Head = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a policy. The same command resumes the run."""
    with results(as_json, render.run_summary) as emit:
        from counterturn.cluster.config import loader, parse

        table = loader.with_overrides(loader.read_recipe(recipe), overrides or ())
        parse.parse_recipe(table)  # A mistake is reported before the seconds that torch takes to import.
        from counterturn.cluster.api import launch

        emit(launch.train(table, out, address, debug))


@app.command()
def submit(
    recipe: RecipeName,
    address: Annotated[str, typer.Option(envvar="RAY_API_SERVER_ADDRESS", help="The URL of the cluster's dashboard.")],
    out: Annotated[Path, typer.Option(help="The run's folder, on a file system that every node sees.")],
    overrides: Overrides = None,
    follow: Annotated[bool, typer.Option(help="Show the logs until the job ends.")] = True,
    as_json: Json = False,
) -> None:
    """Train as a Ray job on a cluster. The same command resumes the run."""
    with results(as_json, render.submitted) as emit:
        from counterturn.cluster.jobs import submit

        emit(submit.submit(address, recipe, overrides or (), out, follow=follow))


@app.command()
def status(run: Run, address: Url = None, as_json: Json = False) -> None:
    """Show a run's step, pools, lag and bottleneck."""
    with results(as_json, render.status) as emit:
        from counterturn.cluster.monitoring import status
        from counterturn.cluster.store import control_files

        emit(_on_head(address, "status", run) if address else status.status(control_files.find_run(run)))


@app.command()
def scale(
    run: Run,
    sizes: Annotated[
        list[str],
        typer.Argument(metavar="POOL=N...", help="replicas, workers, sandboxes, frozen, scorers or llm.ROLE."),
    ],
    address: Url = None,
    as_json: Json = False,
) -> None:
    """Resize the pools of a live run."""
    with results(as_json, render.scaled) as emit:
        from counterturn.cluster.monitoring import status
        from counterturn.cluster.store import control_files

        status.parse_sizes(sizes)
        emit(_on_head(address, "scale", run, *sizes) if address else status.scale(control_files.find_run(run), sizes))


def _on_head(address: str, *arguments: str) -> dict[str, Any]:
    """Runs a short command on the cluster's head node, and returns its result."""
    from counterturn.cluster.jobs.submit import ask

    return ask(address, arguments)


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(help="Check against a cluster: its dashboard's URL, or HOST:PORT.")
    ] = None,
    as_json: Json = False,
    live: Annotated[bool, typer.Option("--live", help="Also play one group, and project tokens and hours.")] = False,
    conformance: Annotated[
        bool, typer.Option("--conformance", help="Also play the environment, and test that it keeps the protocol.")
    ] = False,
) -> None:
    """Check the recipe, its data, its model and the machine or cluster, without training."""
    with results(as_json, render.plan) as emit:
        if address and "://" in address:
            from counterturn.cluster.jobs.submit import ask

            flags = ["--live"] * live + ["--conformance"] * conformance
            result = ask(address, ["check", *flags], (recipe, overrides or ()))
        else:
            parsed = read_recipe(recipe, overrides)
            from counterturn.cluster.checks.check import check_recipe

            result = check_recipe(parsed, address, live=live, conformance=conformance)
        for warning in result["warnings"]:
            logger.warning(warning)
        emit(result)


@app.command()
def sft(recipe: RecipeName, out: Out, overrides: Overrides = None, as_json: Json = False) -> None:
    """Warm-start a policy on the environment's demonstrations, or on the transcripts in sft.data."""
    with results(as_json, render.run_summary) as emit:
        parsed = read_recipe(recipe, overrides)
        from counterturn.cluster.training.sft import run_sft

        emit(run_sft(parsed, out))

"""Defines `doctor`, which tries this machine or a cluster before a real run."""

from pathlib import Path
from typing import Annotated

import typer

from counterturn.cluster.cli.commands.arguments import Json, results
from counterturn.learner.doctor.report import render_line, render_summary

app = typer.Typer()


@app.command()
def doctor(
    checks: Annotated[
        list[str] | None, typer.Argument(metavar="[CHECK]...", help="Run only these, such as attention or fsdp.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder that will hold runs. By default it is the current one.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Check every node of a cluster: its dashboard's URL, HOST:PORT or auto.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Replace the time limit of every check.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try the GPUs, the kernels, NCCL, vLLM, the shared folder and three steps of training."""
    with results(as_json, render_summary) as emit:
        if address and "://" in address:
            from counterturn.cluster.jobs.submit import ask

            options = {"--out": out and out.absolute(), "--timeout": timeout}
            flags = [f"{name}={value}" for name, value in options.items() if value is not None]
            report = ask(address, ["doctor", *flags, *(checks or ())])
            print("\n".join(map(render_line, report["checks"])))
        else:
            from counterturn.cluster.doctor.checks import examine

            report = examine(checks or (), out or Path(), address, timeout)
        emit(report)
    if not report["passed"]:
        raise typer.Exit(1)

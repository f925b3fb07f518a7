"""Defines `view`, which shows a run in a browser or exports it as one HTML file."""

import ipaddress
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from counterturn.cluster.cli.commands.arguments import Json, results
from counterturn.envs.core.errors import InputError, require, suggest

logger = logging.getLogger(__name__)

app = typer.Typer()

GROUPS = 32


@app.command()
def view(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished or a live run.")],
    host: Annotated[str, typer.Option(help="Where to listen. The page asks for no password.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    file: Annotated[Path | None, typer.Option("--export", help="Write one HTML file, and serve nothing.")] = None,
    groups: Annotated[int | None, typer.Option(min=1, help=f"Export so many groups at most ({GROUPS}).")] = None,
    step: Annotated[str, typer.Option(help="Export groups of this step, or of a range such as 3-7.")] = "",
    part: Annotated[str, typer.Option(help="Export groups of this part of a mixture.")] = "",
    outcome: Annotated[
        str,
        typer.Option(help="Export groups with such an episode: success, no-success, truncated, forfeited or failed."),
    ] = "",
    text: Annotated[str, typer.Option(help="Export groups with an episode that holds this text.")] = "",
    as_json: Json = False,
) -> None:
    """Show a run's curves, episodes and credit in a browser."""
    with results(as_json, _report) as emit:
        from aiohttp import web

        from counterturn.cluster.store.run_folder import RunFolder, is_run
        from counterturn.cluster.viewer.export import export
        from counterturn.cluster.viewer.listing import Filter
        from counterturn.cluster.viewer.overview import overview
        from counterturn.cluster.viewer.server import application, listen

        if not is_run(folder):
            inside = sorted(filter(is_run, folder.glob("*/")))
            hint = f" Give one of the runs in it, such as {inside[0]}." if inside else ""
            raise InputError(f"{folder} is not a run's folder, which holds run.json and recipe.toml.{hint}")
        run = RunFolder(folder)
        wanted = Filter(step=step, part=part, outcome=outcome, text=text)
        parts = overview(run)["parts"]
        require(not part or part in parts, f"{folder} has no part {part!r}. {suggest(part, parts)}")
        if file:
            emit(export(run, wanted, groups or GROUPS, file))
            return
        require(
            wanted == Filter() and not groups,
            "--groups, --step, --part, --outcome and --text choose what --export writes. The page has its own filters.",
        )
        listener, url = listen(host, port)
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning(f"Whoever reaches {url} can read this run's episodes.")
        emit({"url": url})
        web.run_app(application(run, host), sock=listener, print=None, shutdown_timeout=1)


def _report(result: dict[str, Any]) -> str:
    if "url" in result:
        return f"The run is at {result['url']} until you press Ctrl-C."
    return (
        f"Wrote {result['file']} ({result['bytes'] / 1e6:.1f} MB) with the curves and {result['groups']} groups, "
        f"newest first. --groups sets the limit of {result['most']}."
    )

"""Defines `view`, which shows runs in a browser or exports them as one HTML file."""

import ipaddress
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from counterturn.cluster.cli.commands.arguments import Json, results
from counterturn.envs.core.errors import require, suggest

logger = logging.getLogger(__name__)

app = typer.Typer()

GROUPS = 32


@app.command()
def view(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Folders of runs or of eval --out, or a sweep's folder.")
    ],
    host: Annotated[str, typer.Option(help="Where to listen. The page asks for no password.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    file: Annotated[Path | None, typer.Option("--export", help="Write one HTML file, and serve nothing.")] = None,
    groups: Annotated[int | None, typer.Option(min=1, help=f"Export so many groups at most ({GROUPS}).")] = None,
    step: Annotated[str, typer.Option(help="Export groups of these steps, such as 5, 3-7 or 3,5.")] = "",
    part: Annotated[str, typer.Option(help="Export groups of this part of a mixture.")] = "",
    outcome: Annotated[
        str,
        typer.Option(help="Export groups with such an episode: success, no-success, truncated, forfeited or failed."),
    ] = "",
    text: Annotated[str, typer.Option(help="Export groups with an episode that holds this text.")] = "",
    as_json: Json = False,
) -> None:
    """Show a run's curves, episodes and credit in a browser, or several runs together."""
    with results(as_json, _report) as emit:
        from aiohttp import web

        from counterturn.cluster.experiments.load_runs import find_runs
        from counterturn.cluster.store.run_folder import RunFolder, is_run
        from counterturn.cluster.viewer.export import export, export_runs
        from counterturn.cluster.viewer.listing import Filter
        from counterturn.cluster.viewer.overview import overview
        from counterturn.cluster.viewer.runs import Runs
        from counterturn.cluster.viewer.server import application, listen

        found = find_runs(folders)
        shown = RunFolder(found[0]) if len(found) == 1 and all(map(is_run, folders)) else Runs(folders)
        wanted = Filter(step=step, part=part, outcome=outcome, text=text)
        if isinstance(shown, RunFolder):
            parts = overview(shown)["parts"]
            require(not part or part in parts, f"{found[0]} has no part {part!r}. {suggest(part, parts)}")
            if file:
                emit(export(shown, wanted, groups or GROUPS, file))
                return
        require(
            wanted == Filter() and not groups,
            "--groups, --step, --part, --outcome and --text choose what --export writes of a single run. "
            "The page has its own filters.",
        )
        if file and isinstance(shown, Runs):
            emit(export_runs(shown, file))
            return
        listener, url = listen(host, port)
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning(f"Whoever reaches {url} can read these episodes.")
        emit({"url": url})
        web.run_app(application(shown, host), sock=listener, print=None, shutdown_timeout=1)


def _report(result: dict[str, Any]) -> str:
    if "url" in result:
        return f"The viewer is at {result['url']} until you press Ctrl-C."
    if "runs" in result:
        return f"Wrote {result['file']} ({result['bytes'] / 1e6:.1f} MB) with the curves of {result['runs']} runs."
    return (
        f"Wrote {result['file']} ({result['bytes'] / 1e6:.1f} MB) with the curves, {result['groups']} groups of "
        f"training, newest first, and {result['held_out']} held out. --groups sets the limit of {result['most']}."
    )

"""Assembles the commands, and turns known errors into one message and an exit code."""

import io
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from counterturn.actors.rpc.process import collect_rarely
from counterturn.cluster.cli.commands import audit, doctor, episodes, new, runs, studies, view
from counterturn.cluster.console import console, log_to_console
from counterturn.envs.core.errors import InputError, Terminated
from counterturn.envs.hosting.tracebacks import explained

app = typer.Typer(
    help="Trains multi-turn LLM agents by reinforcement learning, and works out which turn earned the reward.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (new, doctor, runs, episodes, audit, view, studies):
    app.add_typer(commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"counterturn {version('counterturn')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def _terminate(number: int, _: object) -> None:
    raise Terminated(128 + number)


def main() -> None:
    """Runs the command in `sys.argv`. The exit code is 2 for a mistake in the input, and 1 for a failed run."""
    collect_rarely()
    log_to_console()
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack the characters of a table or a model.
    try:
        app(prog_name="counterturn")
    except (Exception, SystemExit) as error:
        if isinstance(error, Terminated) or not (message := explained(error)):
            raise
        console.print(f"Error: {message}")
        sys.exit(2 if isinstance(error, InputError) else 1)

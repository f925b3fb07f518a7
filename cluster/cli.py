"""The command line."""

import io
import signal
import sys

import typer

from counterturn.actors.process import collect_rarely
from counterturn.cluster.commands import audit, episodes, new, runs, studies, view
from counterturn.cluster.display import console
from counterturn.envs.errors import InputError
from counterturn.envs.tracebacks import explained

app = typer.Typer(
    help="Trains multi-turn LLM agents by reinforcement learning, and works out which turn earned the reward.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (new, runs, episodes, audit, view, studies):
    app.add_typer(commands.app)


def main() -> None:
    collect_rarely()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack the characters of a table or a model.
    try:
        app(prog_name="counterturn")
    except Exception as error:
        if not (message := explained(error)):
            raise
        console.print(f"Error: {message}")
        sys.exit(2 if isinstance(error, InputError) else 1)

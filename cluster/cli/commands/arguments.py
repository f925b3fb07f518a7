"""Defines the arguments that commands share, and how a command prints its result."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from counterturn.cluster.cli.render import Emit, Render

if TYPE_CHECKING:
    from counterturn.cluster.config.schema import Recipe

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a built-in name such as demo.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]
Out = Annotated[Path, typer.Option("--out", help="The run's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Run in this process, without Ray, so that breakpoint() works.")]
Head = Annotated[
    str | None, typer.Option("--address", help="Use the Ray cluster that this machine is a node of: HOST:PORT or auto.")
]
Url = Annotated[str | None, typer.Option("--address", help="The URL of the dashboard of the run's cluster.")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder, or its name, which is the folder's last part.")
]


@contextmanager
def results(as_json: bool, render: Render) -> Iterator[Emit]:
    """Yields the function that prints a result. With `--json`, all other output goes to standard error."""
    stdout = sys.stdout

    def emit(result: dict[str, Any]) -> None:
        print(json.dumps(result) if as_json else render(result), file=stdout, flush=True)

    with redirect_stdout(sys.stderr if as_json else stdout):
        yield emit


def read_recipe(name: str, overrides: list[str] | None) -> "Recipe":
    """Loads and validates the recipe that a command names, with its overrides applied."""
    from counterturn.cluster.config.parse import load_recipe

    return load_recipe(name, overrides or ())

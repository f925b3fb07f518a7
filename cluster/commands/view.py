"""The command that shows a run in a browser."""

import typer

app = typer.Typer()

"""The command that scores credit methods against forks."""

import typer

app = typer.Typer()

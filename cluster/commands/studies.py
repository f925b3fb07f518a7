"""The commands that queue many runs, and set them side by side."""

import typer

app = typer.Typer()

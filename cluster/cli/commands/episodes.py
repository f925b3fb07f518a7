"""Defines `eval`, `play` and `credit`, which play or score episodes and train nothing."""

from pathlib import Path
from typing import Annotated

import typer

from counterturn.cluster.cli import render
from counterturn.cluster.cli.commands.arguments import (
    Debug,
    Head,
    Json,
    Overrides,
    RecipeName,
    read_recipe,
    results,
)

app = typer.Typer()


@app.command("eval")
def evaluate(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, a built-in name or a run's folder.")],
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="Of a run's folder: last (the default), best or a step.")
    ] = None,
    address: Head = None,
    demonstrator: Annotated[bool, typer.Option("--demonstrator", help="Evaluate the scripted player instead.")] = False,
    out: Annotated[Path | None, typer.Option(help="A new folder to keep the episodes in, which view opens.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Play held-out tasks with the model in model.path or behind model.url, or with a run's checkpoint."""
    with results(as_json, render.evaluation) as emit:
        from counterturn.cluster.api import launch
        from counterturn.cluster.store.export import evaluated_table

        table = evaluated_table(recipe, overrides or (), checkpoint)
        emit(launch.evaluate(table, checkpoint, demonstrator, address, debug, out))


@app.command()
def play(
    recipe: RecipeName,
    overrides: Overrides = None,
    task: Annotated[int, typer.Option(help="From 0, in the data's own order.")] = 0,
    actions: Annotated[Path | None, typer.Option(help="A JSON list of action texts, in place of typing.")] = None,
    as_json: Json = False,
) -> None:
    """Play one task yourself."""
    with results(as_json, render.played if actions else render.outcome) as emit:
        from counterturn.cluster.evaluation import play

        script = iter(play.read_actions(actions)) if actions else None
        act = render.ask_person if script is None else lambda _: next(script, None)
        episode = play.play(read_recipe(recipe, overrides), task, act)
        result = {"success": episode.success, "reward": episode.reward, "turns": len(episode.turns), "end": episode.end}
        emit(result | {"messages": episode.messages()})


@app.command()
def credit(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A transcript file, or a run's folder.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Give each turn's advantage and its parts, for episodes that were played earlier."""
    with results(as_json, render.credit) as emit:
        from counterturn.cluster.evaluation.offline_credit import credit_lines

        for line in credit_lines(source, overrides or ()):
            emit(line)

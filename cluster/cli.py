"""The command line. Each command imports what it needs, so that `--help` loads neither torch nor Ray."""

import io
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from counterturn.cluster import reports
from counterturn.cluster.display import console, warn
from counterturn.envs.errors import InputError, RunError

if TYPE_CHECKING:
    from counterturn.cluster.options import Recipe
    from counterturn.cluster.plan import Plan

app = typer.Typer(
    help="Trains multi-turn LLM agents by reinforcement learning, and works out which turn earned the reward.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a built-in name such as demo.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]
Out = Annotated[Path, typer.Option("--out", help="The run's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Run in this process, without Ray, so that breakpoint() works.")]


@contextmanager
def _results(as_json: bool, render: reports.Render) -> Iterator[reports.Emit]:
    """Gives the function that prints a result. With `--json`, whatever else is printed goes to standard error."""
    stdout = sys.stdout

    def emit(result: dict[str, Any]) -> None:
        print(json.dumps(result) if as_json else render(result), file=stdout, flush=True)

    with redirect_stdout(sys.stderr if as_json else stdout):
        yield emit


def _recipe(name: str, overrides: list[str] | None) -> "Recipe":
    from counterturn.cluster.recipe import load_recipe

    return load_recipe(name, overrides or ())


def _plan(recipe: "Recipe", training: bool) -> "Plan":
    from counterturn.cluster.plan import make_plan

    plan = make_plan(recipe, training=training)
    for warning in plan.warnings:
        warn(warning)
    return plan


@app.command()
def train(
    recipe: RecipeName, out: Out, overrides: Overrides = None, as_json: Json = False, debug: Debug = False
) -> None:
    """Train a policy. The same command resumes the run."""
    with _results(as_json, reports.run_summary) as emit:
        from counterturn.cluster import training

        emit(training.train(_plan(_recipe(recipe, overrides), training=True), out, debug))


@app.command()
def check(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Check the recipe, its data, its model and this machine, without training."""
    with _results(as_json, reports.plan) as emit:
        plan = _plan(_recipe(recipe, overrides), training=True)
        emit(plan.describe() | {"warnings": plan.warnings})


@app.command()
def sft(recipe: RecipeName, out: Out, overrides: Overrides = None, as_json: Json = False) -> None:
    """Warm-start a policy on the environment's demonstrations, or on the transcripts in sft.data."""
    with _results(as_json, reports.run_summary) as emit:
        from counterturn.cluster.warm_start import warm_start

        emit(warm_start(_recipe(recipe, overrides), out))


@app.command("eval")
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    demonstrator: Annotated[bool, typer.Option("--demonstrator", help="Evaluate the scripted player instead.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Play held-out tasks with the model in model.path."""
    with _results(as_json, reports.evaluation) as emit:
        from counterturn.cluster import evaluation

        loaded = _recipe(recipe, overrides)
        if demonstrator:
            emit(evaluation.evaluate_demonstrator(loaded))
        else:
            emit(evaluation.evaluate(_plan(loaded, training=False), debug))


@app.command()
def play(
    recipe: RecipeName,
    overrides: Overrides = None,
    task: Annotated[int, typer.Option(help="From 0, in the data's own order.")] = 0,
    actions: Annotated[Path | None, typer.Option(help="A JSON list of action texts, in place of typing.")] = None,
    as_json: Json = False,
) -> None:
    """Play one task yourself."""
    with _results(as_json, reports.played if actions else reports.outcome) as emit:
        from counterturn.cluster import play as playing

        script = iter(playing.read_actions(actions)) if actions else None
        act = reports.ask_person if script is None else lambda _: next(script, None)
        episode = playing.play(_recipe(recipe, overrides), task, act)
        result = {"success": episode.success, "reward": episode.reward, "turns": len(episode.turns), "end": episode.end}
        emit(result | {"messages": episode.messages()})


@app.command()
def credit(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A transcript file, or a run's folder.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Give each turn's advantage and its parts, for episodes that were played earlier."""
    with _results(as_json, reports.credit) as emit:
        from counterturn.cluster.offline_credit import credit_lines

        for line in credit_lines(source, overrides or ()):
            emit(line)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack the characters of a table or a model.
    try:
        app(prog_name="counterturn")
    except (InputError, RunError) as error:
        console.print(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)

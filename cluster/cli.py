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
    from counterturn.cluster.capacity import Capacity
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
Head = Annotated[
    str | None, typer.Option("--address", help="Use the Ray cluster that this machine is a node of: HOST:PORT or auto.")
]
Url = Annotated[str | None, typer.Option("--address", help="The URL of the dashboard of the run's cluster.")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder, or its name, which is the folder's last part.")
]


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


def _plan(recipe: "Recipe", training: bool, cluster: "Capacity | None") -> "Plan":
    from counterturn.cluster.plan import make_plan

    plan = make_plan(recipe, training=training, cluster=cluster)
    for warning in plan.warnings:
        warn(warning)
    return plan


@app.command()
def train(
    recipe: RecipeName,
    out: Out,
    overrides: Overrides = None,
    address: Head = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a policy. The same command resumes the run."""
    with _results(as_json, reports.run_summary) as emit:
        from counterturn.cluster import trainer
        from counterturn.cluster.ray_host import joined

        loaded = _recipe(recipe, overrides)
        with joined(address, debug) as cluster:
            summary = trainer.train(_plan(loaded, True, cluster), out, debug)
        emit(summary)


@app.command()
def submit(
    recipe: RecipeName,
    address: Annotated[str, typer.Option(envvar="RAY_API_SERVER_ADDRESS", help="The URL of the cluster's dashboard.")],
    out: Annotated[Path, typer.Option(help="The run's folder, on a file system that every node sees.")],
    overrides: Overrides = None,
    follow: Annotated[bool, typer.Option(help="Show the logs until the job ends.")] = True,
    as_json: Json = False,
) -> None:
    """Train as a Ray job on a cluster. The same command resumes the run."""
    with _results(as_json, reports.submitted) as emit:
        from counterturn.cluster import jobs

        emit(jobs.submit(address, recipe, overrides or (), out, follow=follow))


@app.command()
def status(run: Run, address: Url = None, as_json: Json = False) -> None:
    """Show a run's step, pools, lag and bottleneck."""
    with _results(as_json, reports.status) as emit:
        from counterturn.cluster import live, status

        emit(_on_head(address, "status", run) if address else status.status(live.find_run(run)))


@app.command()
def scale(
    run: Run,
    sizes: Annotated[
        list[str],
        typer.Argument(metavar="POOL=N...", help="replicas, workers, sandboxes, frozen, scorers or llm.ROLE."),
    ],
    address: Url = None,
    as_json: Json = False,
) -> None:
    """Resize the pools of a live run."""
    with _results(as_json, reports.scaled) as emit:
        from counterturn.cluster import live, status

        status.parse_sizes(sizes)
        emit(_on_head(address, "scale", run, *sizes) if address else status.scale(live.find_run(run), sizes))


def _on_head(address: str, *arguments: str) -> dict[str, Any]:
    from counterturn.cluster import jobs

    return jobs.ask(address, arguments)


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(help="Check against a cluster: its dashboard's URL, or HOST:PORT.")
    ] = None,
    as_json: Json = False,
    live: Annotated[bool, typer.Option("--live", help="Also play one group, and project tokens and hours.")] = False,
    conformance: Annotated[
        bool, typer.Option("--conformance", help="Also play the environment, and test that it keeps the protocol.")
    ] = False,
) -> None:
    """Check the recipe, its data, its model and the machine or cluster, without training."""
    with _results(as_json, reports.plan) as emit:
        if address and "://" in address:
            from counterturn.cluster import jobs

            flags = ["--live"] * live + ["--conformance"] * conformance
            result = jobs.ask(address, ["check", *flags], (recipe, overrides or ()))
        else:
            from counterturn.cluster.conformance import conform
            from counterturn.cluster.memory import estimate_memory, require_memory
            from counterturn.cluster.plan import make_plan
            from counterturn.cluster.projection import project
            from counterturn.cluster.ray_host import joined

            loaded = _recipe(recipe, overrides)
            with joined(address) as cluster:
                plan = make_plan(loaded, training=True, cluster=cluster)
                memory = estimate_memory(plan)
                result = plan.describe() | {
                    "memory_gib": memory,
                    "warnings": plan.warnings + require_memory(plan, memory),
                }
                if conformance:
                    result["conformance"] = conform(plan)
                if live:
                    result["live"], warnings = project(plan)
                    result["warnings"] += warnings
        for warning in result["warnings"]:
            warn(warning)
        emit(result)


@app.command()
def sft(recipe: RecipeName, out: Out, overrides: Overrides = None, as_json: Json = False) -> None:
    """Warm-start a policy on the environment's demonstrations, or on the transcripts in sft.data."""
    with _results(as_json, reports.run_summary) as emit:
        from counterturn.cluster.warm_start import warm_start

        emit(warm_start(_recipe(recipe, overrides), out))


@app.command("eval")
def evaluate(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, a built-in name or a run's folder.")],
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="Of a run's folder: last (the default), best or a step.")
    ] = None,
    address: Head = None,
    demonstrator: Annotated[bool, typer.Option("--demonstrator", help="Evaluate the scripted player instead.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Play held-out tasks with the model in model.path, or with a run's checkpoint."""
    with _results(as_json, reports.evaluation) as emit:
        from counterturn.cluster import evaluation
        from counterturn.cluster.ray_host import joined
        from counterturn.cluster.saved_model import as_model, evaluated_recipe

        loaded = evaluated_recipe(recipe, overrides or (), checkpoint)
        if demonstrator:
            emit(evaluation.evaluate_demonstrator(loaded))
            return
        with joined(address, debug) as cluster, as_model(loaded, shared=cluster is not None) as loaded:
            result = evaluation.evaluate(_plan(loaded, False, cluster), debug)
        emit(result)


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

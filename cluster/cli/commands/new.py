"""Defines `new` and `draft`, which write a user's first files."""

import enum
import importlib.util
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from counterturn.cluster.cli.commands.arguments import Json, Overrides, RecipeName, read_recipe, results
from counterturn.envs.core.errors import InputError, require

app = typer.Typer()

TEMPLATES = Path(__file__).parents[2] / "templates"
NEXT = {
    "env": ("play my_env.toml", "check my_env.toml --conformance", "train my_env.toml --out runs/my_env"),
    "agent": ("check my_agent.toml", "play my_agent.toml", "train my_agent.toml --out runs/my_agent"),
    "method": ("train my_method.toml --out runs/my_method", "audit my_method.toml --out audits/my_method"),
    "prompts": ("play prompts.toml", "train prompts.toml --out runs/prompts"),
    "support": ("play support.toml", "train support.toml --out runs/support"),
}
"""The commands that `new` suggests after writing each template."""


class Kind(enum.StrEnum):
    """A template that `new` can write. Each is a folder of `TEMPLATES`."""

    ENV = "env"
    AGENT = "agent"
    METHOD = "method"
    PROMPTS = "prompts"
    SUPPORT = "support"


@app.command()
def new(
    kind: Annotated[
        Kind,
        typer.Argument(
            help="An environment, an agent, prompts with reward functions, a credit method, or tools and customers."
        ),
    ] = Kind.ENV,
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write a working example to edit, with its recipe."""
    with results(as_json, _written) as emit:
        sources = sorted((TEMPLATES / kind).iterdir())
        files = {folder / source.name: source.read_bytes() for source in sources if source.is_file()}
        for path in files:
            require(not os.path.lexists(path), f"{path} exists, so nothing was written. Name another folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path, content in files.items():
                with path.open("xb") as file:
                    file.write(content)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
        commands = [f"cd {shlex.quote(str(folder))}"] * (folder != Path())
        if kind is Kind.AGENT and not importlib.util.find_spec("openai"):
            commands.append("pip install openai")
        emit({"files": list(map(str, files)), "next": commands + [f"counterturn {line}" for line in NEXT[kind]]})


def _written(result: dict[str, Any]) -> str:
    return "\n  ".join([f"Wrote {', '.join(result['files'])}. Next:", *result["next"]])


@app.command()
def draft(
    recipe: RecipeName,
    transcripts: Annotated[Path, typer.Argument(metavar="TRANSCRIPTS", help="Conversations with your customers.")],
    out: Annotated[Path, typer.Option(help="A new .jsonl file.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Have the recipe's llm.user draft a scenario from each of your transcripts."""
    with results(as_json, _drafted) as emit:
        from counterturn.cluster.evaluation.drafting import draft_scenarios

        emit(draft_scenarios(read_recipe(recipe, overrides), transcripts, out))


def _drafted(result: dict[str, Any]) -> str:
    counts = "Wrote {scenarios} scenarios for {tokens:,} tokens, and left out {repeats} repeats and {failed} failures."
    advice = "Read them, and add what your check needs or use a rubric. Then train with env.data={out}."
    return f"{counts} {advice}".format(**result)

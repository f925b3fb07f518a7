"""Writes docs/reference/keys.md from the options' dataclasses and their docstrings. `make keys` runs it."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import typing
from fnmatch import fnmatchcase
from pathlib import Path

from counterturn.actors.llm.roles import Role
from counterturn.cluster.config.schema import Settings
from counterturn.cluster.evaluation.endpoint import UrlOptions
from counterturn.cluster.store.opening import MAY_CHANGE
from counterturn.credit.combine import METHODS
from counterturn.credit.core.protocol import Method
from counterturn.envs.core.protocol import Environment
from counterturn.envs.hosting.plugins import ENVIRONMENTS, find_class

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "reference" / "keys.md"
LONGEST_DEFAULT = 60
HEAD = """\
# Recipe keys

<!-- Written by `make keys` from the docstrings of the options' fields. Edit those, and not this page. -->

This page lists every key of a [recipe](recipes.md), with the default that applies if no recipe sets it. On the command
line, write a list as `a,b`. A [resumed run](../operations/runs.md#resuming) may change only the keys that are marked †.
"""
INTRODUCTIONS = {
    "model": "See [models](../operations/models.md) and [images](../guides/images.md).",
    "sampling": "These apply to training. See [why most of them are refused](recipes.md#sampling).",
    "rollout": "See [concepts](../start/concepts.md), [the pools](../operations/clusters.md#size), "
    "[GPUs](../operations/gpus.md) and [branches](../methods/branches.md).",
    "loss": "See [losses](../methods/losses.md).",
    "learner": "See [how to save memory](../operations/gpus.md#memory).",
    "eval": "See [evaluation](recipes.md#evaluation).",
    "checkpoint": "See [checkpoints](../operations/runs.md#checkpoints).",
    "cluster": "See [clusters](../operations/clusters.md).",
    "metrics": "See [metrics](metrics.md).",
    "sft": "See [warm starts](recipes.md#warm-starts). Setting any key of `sft.scratch` trains a new model.",
}
PAGES = {
    **dict.fromkeys(("returns", "twenty-questions"), "benchmarks/long-tasks.md"),
    **{name: f"methods/information-gain.md#{name}" for name in ("belief", "igpo", "infopo")},
    **{name: f"methods/baselines.md#{name}" for name in ("gae", "gigpo", "grpo", "length_penalty", "ragen")},
    **dict.fromkeys(("dr_grpo", "rloo"), "methods/baselines.md#dr_grpo-and-rloo"),
    **dict.fromkeys(("gymnasium", "openenv", "verifiers"), "guides/adapters.md"),
    "tree": "methods/branches.md#tree",
    "fork": "methods/branches.md#fork",
    "self_guide": "methods/self-guide.md",
    "constraints": "methods/rewards.md#constraints",
    "agent": "guides/agents.md",
    "prompts": "guides/prompts.md",
    "support": "guides/support.md",
}
"""The page of each method and environment that has none under its own name in methods/ or benchmarks/."""


class Key(typing.NamedTuple):
    name: str
    default: str
    description: str
    choices: tuple = ()


# These keys choose the dataclass that reads the other keys, so no dataclass holds them.
CREDIT = [
    Key(
        "credit.method",
        "`grpo`",
        "The advantage estimator: one of the methods below, or `file.py:Class`. Combine several as `a,b`.",
    )
]
ENV = [
    Key("env.name", "required", "One of the environments below, `mixture`, `file.py:Class` or `module:Class`."),
    Key("env.split", "`train`", "The split that is trained on.", ("train", "test")),
    Key(
        "env.python",
        "",
        "[Another Python interpreter](../guides/environments.md#another-interpreter) to run the environment under.",
    ),
    Key(
        "env.parts.NAME.weight",
        "`1`",
        "This part's share of the groups in [a mixture](../guides/environments.md#mixtures).",
    ),
]


@functools.cache
def descriptions(kind):
    """Returns each field's docstring. Python discards those, so they are read from the source."""
    found = {}
    for owner in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(ast.literal_eval(after.value).split())
    return found


def keys_of(kind, prefix=""):
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        hint, name = hints[field.name], prefix + field.name
        if section := next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None):
            yield from keys_of(section, f"{name}.")
        elif field.init:
            yield Key(name, default_of(field), descriptions(kind).get(field.name, ""), choices_of(hint))


def default_of(field):
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    if value in (None, "", (), [], {}):
        return ""
    if isinstance(value, list | tuple):
        return ", ".join(f"`{item}`" for item in value)
    text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0").replace("e-0", "e-")
    return f"`{text}`" if len(text) <= LONGEST_DEFAULT else f"`{text[:LONGEST_DEFAULT].rpartition(' ')[0]} …`"


def choices_of(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return tuple(choice for inner in typing.get_args(hint) for choice in choices_of(inner))


def sections():
    """Yields each section's heading, its introduction and its keys."""
    general = list(keys_of(Settings))
    yield "## The run", "", [key for key in general if "." not in key.name]
    for section in dict.fromkeys(key.name.partition(".")[0] for key in general if "." in key.name):
        yield f"## `{section}`", INTRODUCTIONS[section], [key for key in general if key.name.startswith(f"{section}.")]
    llm = "See [helper LLMs](../guides/simulated-users.md). `eval.llm.ROLE` has the same keys."
    yield "## `llm`", llm, list(keys_of(Role, "llm.ROLE."))
    url = "Only `eval` takes these. See [a model behind a URL](../guides/comparing.md#a-model-behind-a-url)."
    yield "## `model.url`", url, list(keys_of(UrlOptions, "model."))
    yield "## `credit`", "", CREDIT
    for name in METHODS:
        yield _of_class(name, find_class(name, METHODS, Method), f"credit.{name}.", "methods")
    yield "## `env`", "The other `env` keys are the environment's own.", ENV
    environments = ENVIRONMENTS | {"support": "counterturn.envs.support:Support"}
    for name in sorted(environments):
        yield _of_class(name, find_class(name, environments, Environment), "env.", "benchmarks")


def _of_class(name, kind, prefix, folder):
    keys = list(keys_of(kind, prefix))
    link = PAGES.get(name, f"{folder}/{name}.md")
    return f"### `{name}`", f"See [its page](../{link}).{'' if keys else ' It has no keys.'}", keys


def row(key):
    mark = " †" if any(fnmatchcase(key.name, pattern) for pattern in MAY_CHANGE) else ""
    choices = f" Choices: {', '.join(f'`{choice}`' for choice in key.choices)}." if key.choices else ""
    cells = (f"`{key.name}`{mark}", key.default, key.description + choices)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page():
    blocks = [HEAD.strip()]
    for heading, line, keys in sections():
        table = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *map(row, keys)]) if keys else ""
        blocks += filter(None, (heading, line, table))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

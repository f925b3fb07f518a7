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
from counterturn.cluster.store.run_folder import MAY_CHANGE
from counterturn.credit.combine import METHODS
from counterturn.credit.core.protocol import Method
from counterturn.envs.core.protocol import Environment
from counterturn.envs.hosting.plugins import ENVIRONMENTS, find_class

DOCS = Path(__file__).parents[2] / "docs"
LONGEST_DEFAULT = 60
HEAD = """\
# Recipe keys

<!-- Written by `make keys` from the docstrings of the options' fields. Edit those, and not this page. -->

Every key of a [recipe](recipes.md), with the default that applies where no recipe sets it. As an argument, a list is
written `a,b`. A [resumed run](runs.md#resuming) may change the keys that are marked †, and no others.
"""
INTRODUCTIONS = {
    "model": "See [models](models.md) and [images](images.md).",
    "sampling": "For training. See [why most of these are refused](recipes.md#sampling).",
    "rollout": "See [clusters](clusters.md#size) for the pools, [GPUs](gpus.md) and [branches](branches.md).",
    "loss": "See [losses](baselines.md#losses).",
    "learner": "See [GPUs](gpus.md) for saving memory.",
    "eval": "See [evaluation](recipes.md#evaluation).",
    "checkpoint": "See [checkpoints](runs.md#checkpoints).",
    "cluster": "See [clusters](clusters.md).",
    "metrics": "See [metrics](metrics.md).",
    "sft": "See [warm starts](recipes.md#warm-starts). Any key of `sft.scratch` asks for a new model.",
}
PAGES = {
    **{name: f"credit.md#{name}" for name in ("fork", "grpo", "ica", "igpo", "infopo", "self_guide")},
    **{name: f"baselines.md#{name}" for name in ("gigpo", "length_penalty")},
    **dict.fromkeys(("dr_grpo", "rloo"), "baselines.md#dr_grpo-and-rloo"),
    **dict.fromkeys(("gymnasium", "openenv", "verifiers"), "adapters.md"),
    "constraints": "rewards.md#constraints",
    "agent": "agents.md",
}
"""Of the methods and environments whose page does not bear their name."""


class Key(typing.NamedTuple):
    name: str
    default: str
    description: str
    choices: tuple = ()


# These say which dataclass reads the other keys, so none holds them.
CREDIT = [Key("credit.method", "`grpo`", "One of those below, or `file.py:Class`. Several combine as `a,b`.")]
ENV = [
    Key("env.name", "required", "One of those below, `mixture`, `file.py:Class` or `module:Class`."),
    Key("env.split", "`train`", "The split that is trained on.", ("train", "test")),
    Key("env.python", "", "[Another interpreter](environments.md#another-interpreter) to run the environment under."),
    Key("env.parts.NAME.weight", "`1`", "A part's share of the groups of [a mixture](environments.md#mixtures)."),
]


@functools.cache
def descriptions(kind):
    """Python drops a field's docstring, so it is read from the source."""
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
    """Each heading, with the line and the keys below it."""
    general = list(keys_of(Settings))
    yield "## The run", "", [key for key in general if "." not in key.name]
    for section in dict.fromkeys(key.name.partition(".")[0] for key in general if "." in key.name):
        yield f"## `{section}`", INTRODUCTIONS[section], [key for key in general if key.name.startswith(f"{section}.")]
    yield "## `llm`", "See [helper LLMs](llms.md). `eval.llm.ROLE` has the same keys.", list(keys_of(Role, "llm.ROLE."))
    url = "For `eval` alone: see [a model behind a URL](comparing.md#a-model-behind-a-url)."
    yield "## `model.url`", url, list(keys_of(UrlOptions, "model."))
    yield "## `credit`", "", CREDIT
    for name in METHODS:
        yield _of_class(name, find_class(name, METHODS, Method), f"credit.{name}.")
    yield "## `env`", "The other `env` keys are the environment's own.", ENV
    environments = ENVIRONMENTS | {"support": "counterturn.envs.support:Support"}
    for name in sorted(environments):
        yield _of_class(name, find_class(name, environments, Environment), "env.")


def _of_class(name, kind, prefix):
    keys = list(keys_of(kind, prefix))
    return (
        f"### `{name}`",
        f"See [its page]({PAGES.get(name, f'{name}.md')}).{'' if keys else ' It has no keys.'}",
        keys,
    )


def row(key):
    mark = " †" if any(fnmatchcase(key.name, pattern) for pattern in MAY_CHANGE) else ""
    choices = f" Choices: {', '.join(f'`{own}`' for own in key.choices)}." if key.choices else ""
    cells = (f"`{key.name}`{mark}", key.default, key.description + choices)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page():
    blocks = [HEAD.strip()]
    for heading, line, keys in sections():
        table = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *map(row, keys)]) if keys else ""
        blocks += filter(None, (heading, line, table))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    (DOCS / "keys.md").write_text(page(), encoding="utf-8")

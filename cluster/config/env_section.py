"""Parses the `env` section of a recipe, which names one environment or a mixture of several."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Container
from contextlib import closing, suppress
from types import GenericAlias
from typing import Any

from counterturn.cluster.config.agent_keys import anchored_agent_keys
from counterturn.cluster.config.loader import Located, Table, reward_names
from counterturn.cluster.config.schema import Part
from counterturn.cluster.config.validation import validate
from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment
from counterturn.envs.core.reads import Reads, recording_reads
from counterturn.envs.hosting.child import PLAIN
from counterturn.envs.hosting.plugins import AGENT, ENVIRONMENTS, PROMPTS, Plugin, find_class
from counterturn.envs.hosting.remote import Remote
from counterturn.envs.hosting.signatures import require_protocol

MIXTURE = "mixture"
READ_AT_IMPORT: defaultdict[str, Reads] = defaultdict(Reads)
"""The files that each environment's module read when this process imported it, which happens only once."""


@dataclasses.dataclass
class _Weight:
    """The one key that a mixture's part has beyond its environment's, as a dataclass for `validate`."""

    weight: float = 1.0


def parse_env(table: Table) -> tuple[Plugin, dict[str, Part]]:
    """Returns the environment and, for a mixture, its parts. `table` is the section without its `split` key."""
    if table.get("name") != MIXTURE:
        return _plugin(table, "env."), {}
    tables = table.get("parts")
    common = {key: value for key, value in table.items() if key == "python"}
    for key in table.keys() - {"name", "parts", "python"}:
        require(False, f"A mixture has no key env.{key}. Give it to a part, as env.parts.NAME.{key}.")
    require(isinstance(tables, dict) and tables, "A mixture needs parts, as in env.parts.NAME.name=akinator.")
    parts = {}
    for label, section in table["parts"].items():
        prefix = f"env.parts.{label}."
        require(re.fullmatch(r"[a-z][a-z0-9_]*", label), f"A part's name is of a to z, digits and _, unlike {label!r}.")
        require(not label.startswith(("env_", "eval_", "credit_")), f"The part {label} would be taken for a metric.")
        require(isinstance(section, dict) and section.get("name"), f"The mixture has no {prefix}name.")
        keys = common | section
        weight = validate(_Weight, {"weight": keys.pop("weight", 1)}, prefix)["weight"]
        require(weight >= 0, f"{prefix}weight must be at least 0.")
        parts[label] = Part(_plugin(keys, prefix), weight)
    require(any(part.weight for part in parts.values()), "A mixture needs a part whose weight is above 0.")
    return Plugin(MIXTURE), parts


def env_table(env: Plugin, parts: dict[str, Part]) -> Table:
    """Returns the section that `parse_env` would read as this environment and these parts."""
    tables = {label: env_table(part.plugin, {}) | {"weight": part.weight} for label, part in parts.items()}
    return {"name": env.name, "python": env.python or None, "parts": tables or None, **env.options}


def _plugin(table: Table, prefix: str) -> Plugin:
    """Validates one environment's keys against the fields of its class, and returns it as a plugin."""
    keys = dict(table)
    name = str(keys.pop("name", ""))
    require(name or not keys, "The recipe has env keys, but no env.name.")
    python = "" if "python" not in keys or _has_own_python(name) else _interpreter(keys.pop("python"))
    if name == AGENT:
        keys = anchored_agent_keys(keys)
    if name == PROMPTS and isinstance(keys.get("reward"), str | list):
        keys["reward"] = reward_names(keys["reward"])
    others = ("name", "python", "split" if prefix == "env." else "weight")
    if python and name not in ENVIRONMENTS:  # Its file may import what only that interpreter has.
        with closing(Remote(python, name, {})) as remote:
            fields = [(key, _hint(*kinds), None) for key, kinds in remote.key_types().items()]
        values = validate(dataclasses.make_dataclass("Keys", fields), keys, prefix, others)
        _require_own_keys(values, prefix)
        return Plugin(name, {key: values[key] for key in keys}, python)
    kind = _import(name) if name else Environment
    if name:
        require_protocol(kind, Environment)
    _require_own_keys(getattr(kind, "__dataclass_fields__", ()), prefix)
    return Plugin(name, validate(kind, keys, prefix, others), python)


def _import(name: str) -> type:
    """Imports an environment's class, and records the files that the import reads."""
    with recording_reads() as reads:
        kind = find_class(name, ENVIRONMENTS, Environment)
    READ_AT_IMPORT[kind.__module__].add(reads)
    READ_AT_IMPORT[name] = READ_AT_IMPORT[kind.__module__]
    return kind


def _require_own_keys(fields: Container[str], prefix: str) -> None:
    """Refuses an environment with a field `split`, which `env.split` never reaches and would silently not set."""
    require(
        prefix != "env." or "split" not in fields,
        "env.split is Counterturn's own key, and goes to tasks(split). Give the environment's field another name.",
    )


def _hint(kind: str, items: str) -> Any:
    """Returns the type hint for a field that another interpreter has described by the names of its types."""
    item = PLAIN.get(items, Any)
    return {"list": GenericAlias(list, item), "tuple": GenericAlias(tuple, (item, ...))}.get(kind, PLAIN.get(kind, Any))


def _has_own_python(name: str) -> bool:
    """Returns whether the environment has a field `python`, in which case `env.python` goes to that field."""
    with suppress(Exception):
        return "python" in getattr(_import(name), "__dataclass_fields__", ())
    return False


def _interpreter(value: object) -> str:
    """Returns the interpreter that `env.python` names. A bare name stays as it is, to be looked up on the PATH.

    Symbolic links are not resolved, because a virtual environment's python is one.
    """
    if isinstance(value, Located) and "/" in value:
        return str(value.absolute())
    return str(value)

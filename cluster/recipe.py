"""From a recipe's table to its checked options, and back."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter

from counterturn.cluster.options import Recipe, Settings
from counterturn.cluster.recipe_files import Table, method_sections, read_recipe, with_overrides
from counterturn.cluster.validation import flatten, validate
from counterturn.credit.combine import METHODS, Combination
from counterturn.credit.protocol import Method
from counterturn.envs.errors import InputError, require, suggest
from counterturn.envs.plugins import ENVIRONMENTS, Plugin, find_class
from counterturn.envs.protocol import Environment, Split

MODELS = Path(__file__).parent / "models"
BUILT_IN_MODEL = "builtin:"


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    return parse_recipe(with_overrides(read_recipe(name), overrides))


def parse_recipe(table: Table) -> Recipe:
    rest = dict(table)
    env, credit = rest.pop("env", {}), rest.pop("credit", {})
    require(isinstance(env, dict), "env is a section. Name the environment with env.name=NAME.")
    require(isinstance(credit, dict), "credit is a section. Name the method with credit.method=NAME.")
    settings = validate(Settings, rest, "", others=("env.name", "env.data", "env.split", "credit.method"))
    model = settings["model"]
    if model.path.startswith(BUILT_IN_MODEL):
        settings["model"] = dataclasses.replace(model, path=str(MODELS / model.path.removeprefix(BUILT_IN_MODEL)))

    keys = dict(env)
    name, split = str(keys.pop("name", "")), str(keys.pop("split", "train"))
    require(split in ("train", "test"), f"env.split={split!r} is not valid. Choose train or test.")
    require(name or not keys, "The recipe has env keys, but no env.name.")
    kind = find_class(name, ENVIRONMENTS, Environment) if name else Environment
    environment = Plugin(name, validate(kind, keys, "env.", others=("name", "split")))
    return Recipe(**settings, env=environment, split=cast(Split, split), methods=_methods(credit))


def _methods(credit: Table) -> dict[str, Plugin]:
    tables = dict(credit)
    names = str(tables.pop("method", "grpo"))
    chosen = method_sections(names)
    require(len(chosen) == len(names.split(",")), f"credit.method names a method twice: {names}.")
    plugins = {}
    for section, name in ({own: own for own in METHODS} | chosen).items():
        kind = find_class(name, METHODS, Method)
        plugins[section] = Plugin(name, validate(kind, tables.pop(section, {}), f"credit.{section}."))
    known = ["credit.method", *(f"credit.{section}.{key}" for section, own in plugins.items() for key in own.options)]
    for key in flatten(tables, "credit."):
        raise InputError(f"Unknown key {key}. {suggest(key, known)}")
    methods = {section: plugins[section] for section in chosen}
    Combination.build(methods)
    return methods


def recipe_table(recipe: Recipe) -> Table:
    """Every key with its value, in the form that `parse_recipe` reads."""
    table = {own.name: getattr(recipe, own.name) for own in dataclasses.fields(Settings)}
    if Path(recipe.model.path).parent == MODELS:  # The folder differs from one installation to the next.
        table["model"] = dataclasses.replace(recipe.model, path=BUILT_IN_MODEL + Path(recipe.model.path).name)
    table["env"] = {"name": recipe.env.name, "split": recipe.split, **recipe.env.options}
    table["credit"] = {"method": ",".join(plugin.name for plugin in recipe.methods.values())}
    table["credit"] |= {section: plugin.options for section, plugin in recipe.methods.items() if plugin.options}
    plain: Table = _without_none(TypeAdapter(Any).dump_python(table, mode="json"))
    return plain


def _without_none(value: Any) -> Any:
    """TOML has no null, and a key that is left out takes its default."""
    return (
        {key: _without_none(own) for key, own in value.items() if own is not None} if isinstance(value, dict) else value
    )

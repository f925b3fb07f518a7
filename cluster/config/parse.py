"""From a recipe's table to its checked options, and back."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter

from counterturn.cluster.config.env_section import env_table, parse_env
from counterturn.cluster.config.llm_section import parse_roles
from counterturn.cluster.config.loader import (
    BUILT_IN_MODEL,
    MODELS,
    Table,
    located_model,
    method_sections,
    read_recipe,
    with_overrides,
)
from counterturn.cluster.config.schema import Recipe, Settings
from counterturn.cluster.config.validation import flatten, validate
from counterturn.credit.combine import METHODS, CreditPipeline
from counterturn.credit.core.protocol import Method
from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.protocol import Split
from counterturn.envs.hosting.plugins import Plugin, find_class
from counterturn.envs.hosting.signatures import require_protocol


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    return parse_recipe(with_overrides(read_recipe(name), overrides))


def names_url(table: Table) -> bool:
    return isinstance(table.get("model"), dict) and "url" in table["model"]


def parse_recipe(table: Table) -> Recipe:
    require(
        not names_url(table),
        "model.url is for `counterturn eval` alone: a server gives no weights to train, and no token ids to score. "
        "Name a model's folder in model.path.",
    )
    rest = dict(table)
    env, credit = rest.pop("env", {}), rest.pop("credit", {})
    require(isinstance(env, dict), "env is a section. Name the environment with env.name=NAME.")
    require(isinstance(credit, dict), "credit is a section. Name the method with credit.method=NAME.")
    llm, evaluation = rest.pop("llm", {}), rest.get("eval")
    if isinstance(evaluation, dict):
        rest["eval"] = {key: own for key, own in evaluation.items() if key != "llm"}
    others = ("env.name", "env.data", "env.split", "credit.method", "llm.user.model")
    settings = validate(Settings, rest, "", others)
    settings["model"] = dataclasses.replace(settings["model"], path=located_model(settings["model"].path))
    if (learner := settings["learner"]).tiny_lr is not None:
        change = {"tiny_lr": None} if "lr" in rest["learner"] else {"lr": learner.tiny_lr}
        settings["learner"] = dataclasses.replace(learner, **change)
    roles = parse_roles(llm, (evaluation or {}).get("llm", {}))
    roles = {name: dataclasses.replace(role, model=located_model(role.model)) for name, role in roles.items()}

    split = str(env.get("split", "train"))
    require(split in ("train", "test"), f"env.split={split!r} is not valid. Choose train or test.")
    environment, parts = parse_env({key: own for key, own in env.items() if key != "split"})
    if settings["eval"].data:
        require(not parts, "A mixture takes no eval.data. Give each part a folder with a train and a test file.")
        require("data" in environment.options, "eval.data takes the place of env.data, and there is no such key here.")
        require(not environment.options.get("test_data"), "Set either eval.data or env.test_data.")
    methods = _methods(credit)
    if any(own.name == "dr_grpo" for own in methods.values()) and settings["loss"].normalizer is None:
        settings["loss"] = dataclasses.replace(settings["loss"], normalizer=settings["sampling"].max_tokens)
    return Recipe(**settings, env=environment, parts=parts, split=cast(Split, split), methods=methods, roles=roles)


def _portable(model: str) -> str:
    """A built-in model's folder differs from one installation to the next."""
    return BUILT_IN_MODEL + Path(model).name if Path(model).parent == MODELS else model


def _methods(credit: Table) -> dict[str, Plugin]:
    tables = dict(credit)
    names = str(tables.pop("method", "grpo"))
    chosen = method_sections(names)
    require(len(chosen) == len(names.split(",")), f"credit.method names a method twice: {names}.")
    require(
        not {"cvt", "constraints"} <= set(chosen.values()),
        "credit.method: cvt has the constraints in it, so each cost would be charged twice. "
        "Leave out constraints, and set credit.cvt.constraints.*.",
    )
    plugins = {}
    for section, name in ({own: own for own in METHODS} | chosen).items():
        require_protocol(kind := find_class(name, METHODS, Method), Method)
        require(
            any(getattr(kind, hook) is not own for hook, own in vars(Method).items() if not hook.startswith("_")),
            f"{kind.__name__} defines none of a method's steps, such as credit(self, scored), so it would do nothing.",
        )
        plugins[section] = Plugin(name, validate(kind, tables.pop(section, {}), f"credit.{section}."))
    known = ["credit.method", *(f"credit.{section}.{key}" for section, own in plugins.items() for key in own.options)]
    for key in flatten(tables, "credit."):
        raise InputError(f"Unknown key {key}. {suggest(key, known)}")
    methods = {section: plugins[section] for section in chosen}
    CreditPipeline.build(methods)
    return methods


def recipe_table(recipe: Recipe) -> Table:
    """Every key with its value, in the form that `parse_recipe` reads."""
    table = {own.name: getattr(recipe, own.name) for own in dataclasses.fields(Settings)}
    table["model"] = dataclasses.replace(recipe.model, path=_portable(recipe.model.path))
    table["learner"] = dataclasses.replace(recipe.learner, tiny_lr=None)  # `lr` holds the rate that was chosen.
    table["eval"] = dataclasses.asdict(recipe.eval)
    for name, role in recipe.roles.items():
        section = (table["eval"] if name.startswith("eval.") else table).setdefault("llm", {})
        section[name.rpartition(".")[2]] = dataclasses.replace(role, model=_portable(role.model))
    table["env"] = {"name": recipe.env.name, "split": recipe.split} | env_table(recipe.env, recipe.parts)
    table["credit"] = {"method": ",".join(plugin.name for plugin in recipe.methods.values())}
    table["credit"] |= {section: plugin.options for section, plugin in recipe.methods.items() if plugin.options}
    plain: Table = _without_none(TypeAdapter(Any).dump_python(table, mode="json"))
    return plain


def _without_none(value: Any) -> Any:
    """TOML has no null, and a key that is left out takes its default."""
    return (
        {key: _without_none(own) for key, own in value.items() if own is not None} if isinstance(value, dict) else value
    )

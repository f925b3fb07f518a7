"""Converts a recipe's table into a validated `Recipe`, and back."""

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
    """Reads a built-in recipe or a file, applies `key=value` overrides, and returns the validated recipe."""
    return parse_recipe(with_overrides(read_recipe(name), overrides))


def names_url(table: Table) -> bool:
    """Returns whether a recipe's policy is a server at `model.url`, and not a model's files."""
    return isinstance(table.get("model"), dict) and "url" in table["model"]


def parse_recipe(table: Table) -> Recipe:
    """Validates a recipe's table and returns it as a `Recipe`, or raises `InputError`."""
    require(
        not names_url(table),
        "model.url is for `counterturn eval` alone: a server gives no weights to train, and no token ids to score. "
        "Name a model's folder in model.path.",
    )
    rest = dict(table)
    env = rest.pop("env", {})
    credit = rest.pop("credit", {})
    require(isinstance(env, dict), "env is a section. Name the environment with env.name=NAME.")
    require(isinstance(credit, dict), "credit is a section. Name the method with credit.method=NAME.")
    llm = rest.pop("llm", {})
    evaluation = rest.get("eval")
    if isinstance(evaluation, dict):
        rest["eval"] = {key: value for key, value in evaluation.items() if key != "llm"}
    others = ("env.name", "env.data", "env.split", "credit.method", "llm.user.model")
    settings = validate(Settings, rest, "", others)
    settings["model"] = dataclasses.replace(settings["model"], path=located_model(settings["model"].path))
    require(
        not (settings["sft"].scratch and settings["model"].chat_template),
        "sft.scratch makes a tokenizer with a template of its own, and takes no model.chat_template.",
    )
    if (learner := settings["learner"]).tiny_lr is not None:
        change = {"tiny_lr": None} if "lr" in rest["learner"] else {"lr": learner.tiny_lr}
        settings["learner"] = dataclasses.replace(learner, **change)
    roles = parse_roles(llm, (evaluation or {}).get("llm", {}))
    roles = {name: dataclasses.replace(role, model=located_model(role.model)) for name, role in roles.items()}

    split = str(env.get("split", "train"))
    require(split in ("train", "test"), f"env.split={split!r} is not valid. Choose train or test.")
    environment, parts = parse_env({key: value for key, value in env.items() if key != "split"})
    if settings["eval"].data:
        require(not parts, "A mixture takes no eval.data. Give each part a folder with a train and a test file.")
        require("data" in environment.options, "eval.data takes the place of env.data, and there is no such key here.")
        require(not environment.options.get("test_data"), "Set either eval.data or env.test_data.")
    methods = _methods(credit)
    if any(method.name == "dr_grpo" for method in methods.values()) and settings["loss"].normalizer is None:
        settings["loss"] = dataclasses.replace(settings["loss"], normalizer=settings["sampling"].max_tokens)
    return Recipe(**settings, env=environment, parts=parts, split=cast(Split, split), methods=methods, roles=roles)


def _portable(model: str) -> str:
    """Returns a built-in model's folder as `builtin:NAME`, since the folder differs between installations."""
    return BUILT_IN_MODEL + Path(model).name if Path(model).parent == MODELS else model


def _methods(credit: Table) -> dict[str, Plugin]:
    """Returns the chosen credit methods by section.

    The keys of built-in methods that are not chosen are checked too.
    """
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
    for section, name in ({built_in: built_in for built_in in METHODS} | chosen).items():
        require_protocol(kind := find_class(name, METHODS, Method), Method)
        require(
            any(getattr(kind, hook) is not base for hook, base in vars(Method).items() if not hook.startswith("_")),
            f"{kind.__name__} defines none of a method's steps, such as credit(self, scored), so it would do nothing.",
        )
        keys = tables.pop(section, {})
        if section in METHODS and isinstance(keys, dict):
            # A user's class may take the section of a built-in method, for which a built-in recipe sets keys.
            others = _key_names(find_class(section, METHODS, Method)) - _key_names(kind)
            keys = {key: value for key, value in keys.items() if key not in others}
        plugins[section] = Plugin(name, validate(kind, keys, f"credit.{section}."))
    known = ["credit.method", *(f"credit.{section}.{key}" for section in plugins for key in plugins[section].options)]
    for key in flatten(tables, "credit."):
        raise InputError(f"Unknown key {key}. {suggest(key, known)}")
    methods = {section: plugins[section] for section in chosen}
    CreditPipeline.build(methods)
    return methods


def _key_names(kind: type) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()


def recipe_table(recipe: Recipe) -> Table:
    """Returns every key of a recipe with its value, in the form that `parse_recipe` reads."""
    table = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(Settings)}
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
    """Removes the keys whose value is None. TOML has no null, and a key that is left out takes its default."""
    return (
        {key: _without_none(item) for key, item in value.items() if item is not None}
        if isinstance(value, dict)
        else value
    )

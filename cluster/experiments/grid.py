"""Expands a sweep's `--over` arguments into a recipe and a folder name for each combination."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from urllib.parse import quote

from counterturn.cluster.config.loader import Table, method_sections, read_recipe, with_overrides
from counterturn.cluster.config.parse import parse_recipe, recipe_table
from counterturn.cluster.config.schema import Recipe
from counterturn.envs.core.errors import InputError, require

MOST_RUNS = 1000
LONGEST_NAME = 200
"""The most characters in a folder name. File systems allow 255 bytes."""
QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""


def split_values(text: str) -> list[str]:
    """Splits a list of values at the commas that are outside quotes and brackets."""
    values = [""]
    depth = 0
    for piece in re.findall(rf"(?<!\w)(?:{QUOTED})|.", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    require(not depth, f"The brackets in {text!r} do not match.")
    return [value.strip() for value in values]


def folder_name(chosen: Mapping[str, str]) -> str:
    """Returns a safe folder name for a combination, whatever the order of its keys. A long name ends in a hash."""

    def safe(text: str) -> str:
        return quote(text[1:-1] if re.fullmatch(QUOTED, text) else text, safe="+", errors="surrogateescape")

    name = ",".join(f"{safe(key)}={safe(value)}" for key, value in sorted(chosen.items()))
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 17]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


@contextmanager
def naming(run: str) -> Iterator[None]:
    """Adds the combination's name to any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"No run was started. With {run}: {error}") from error


def combinations(name: str, overrides: Sequence[str], over: Sequence[str]) -> dict[str, Recipe]:
    """Returns each combination's recipe by its folder name, in the order of training.

    A credit method's keys go only to the runs that use that method, so the other runs are not repeated for them.
    """
    base = read_recipe(name)
    axes = _axes(over, overrides)
    choices = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    methods = [_methods(with_overrides(base, [*overrides, *_arguments(chosen)])) for chosen in choices]
    swept = set().union(*methods)

    recipes: dict[str, Recipe] = {}
    folders: dict[str, str] = {}
    for chosen, used in zip(choices, methods, strict=True):
        unused = tuple(f"credit.{section}." for section in swept - used)
        applicable = {key: value for key, value in chosen.items() if not key.startswith(unused)}
        fixed = [argument for argument in overrides if not argument.strip().startswith(unused)]
        folder = folder_name(applicable)
        if folder not in recipes:
            with naming(folder):
                recipes[folder] = parse_recipe(with_overrides(base, [*fixed, *_arguments(applicable)]))
            twin = folders.setdefault(json.dumps(recipe_table(recipes[folder]), sort_keys=True), folder)
            require(twin == folder, f"{twin} and {folder} would be the same run. Leave one out.")
    return recipes


def _axes(over: Sequence[str], overrides: Sequence[str]) -> dict[str, list[str]]:
    """Parses the `--over` arguments into each key's values. The seed comes first, so that it varies slowest."""
    axes: dict[str, list[str]] = {}
    fixed = {argument.partition("=")[0].strip() for argument in overrides}
    for argument in over:
        key, equals, text = (part.strip() for part in argument.partition("="))
        require(key and equals, f"--over {argument!r} is not of the form KEY=VALUE,VALUE.")
        require(key not in axes, f"--over names {key} twice. Give all its values at once.")
        require(key not in fixed, f"{key} is both set and swept. Leave out one of the two.")
        axes[key] = values = split_values(text)
        require(all(values), f'--over {argument} has an empty value. Write an empty text as "".')
        require(len(set(values)) == len(values), f"--over {argument} has a value twice.")
    count = math.prod(map(len, axes.values()))
    require(count <= MOST_RUNS, f"That is {count} combinations, and a sweep takes at most {MOST_RUNS}.")
    return dict(sorted(axes.items(), key=lambda axis: axis[0] != "seed"))


def _arguments(chosen: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in chosen.items()]


def _methods(table: Table) -> set[str]:
    """Returns the section names of the credit methods that a recipe's table uses."""
    credit = table.get("credit")
    return set(method_sections(credit.get("method", "grpo") if isinstance(credit, dict) else "grpo"))

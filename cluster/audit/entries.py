"""Chooses the methods to audit, gives each a recipe, and works out which of them can share episodes."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from counterturn.cluster.config.loader import Table, method_sections, read_recipe, with_overrides
from counterturn.cluster.config.parse import parse_recipe
from counterturn.cluster.config.schema import Recipe
from counterturn.credit.combine import METHODS
from counterturn.envs.core.errors import require
from counterturn.envs.core.seeds import derive_seed

CONTROLS = ("random", "independent_forks")
PLAIN = "plain"
"""The name of the episode set that is shared by all methods that do not affect rollouts."""


@dataclass(frozen=True)
class Entry:
    """One row of the audit: a credit method, or a combination of them, with the recipe that configures it."""

    recipe: Recipe
    asked: bool
    """Whether the user or the recipe named it. If so, being unable to score it is an error, and not a skip."""

    @cached_property
    def rollout_methods(self) -> list[str]:
        """Returns the names of the methods that affect rollouts, by guidance, by forks or by an examination."""
        methods = self.recipe.credit_pipeline
        guiding = [name for name, method in methods.methods.items() if method.way_of_acting()]
        return list(dict.fromkeys([*guiding, *methods.requiring("fork"), *methods.examining]))

    @cached_property
    def play(self) -> str:
        """Returns the name of the episode set that this entry is scored on, which is also that set's folder.

        The name holds a hash of the options and code that can change the episodes, so stale ones are not reused.
        """
        if not self.rollout_methods:
            return PLAIN
        methods = self.recipe.credit_pipeline
        causes = []
        for name in dict.fromkeys([*methods.requiring("fork"), *methods.examining]):
            method = methods.methods[name]
            code = [inspect.getsource(step) for step in (method.branches, method.examine)]
            causes.append((self.recipe.methods[name].options, code, self.recipe.rollout.branch_tokens))
        return f"{'+'.join(self.rollout_methods)}-{derive_seed(repr((methods.guidance, causes))) % 16**8:08x}"

    def rollout_recipe(self) -> Recipe:
        """Returns the recipe with only the methods that affect rollouts."""
        return replace(self.recipe, methods={name: self.recipe.methods[name] for name in self.rollout_methods})


def choose(name: str, overrides: Sequence[str], chosen: Sequence[str]) -> dict[str, Entry]:
    """Returns the entries to audit for a recipe, by their labels.

    `chosen` holds lists such as "grpo,gigpo+infopo". If it is empty, the entries are every built-in method and the
    recipe's. A user's class takes the place of a built-in method of the same name.
    """
    table = with_overrides(read_recipe(name), overrides)
    credit = table.get("credit", {})
    require(isinstance(credit, dict), "credit is a section. Name the method with credit.method=NAME.")
    in_recipe = str(credit.get("method", "grpo"))
    asked = [each.strip().replace("+", ",") for names in chosen for each in names.split(",")] or [in_recipe]
    named = (pair for names in (in_recipe, *asked) for pair in method_sections(names).items())
    user_sections = {section for section, method in named if method not in METHODS}
    built_in = [method for method in METHODS if method not in user_sections]

    entries: dict[str, Entry] = {}
    for names in dict.fromkeys(asked if chosen else [*built_in, in_recipe]):
        sections = method_sections(names)
        keys: Table = {key: value for key, value in credit.items() if key in sections or key not in user_sections}
        keys["method"] = with_overrides({}, [f"credit.method={names}"])["credit"]["method"]  # Resolves paths.
        label = "+".join(sections)
        entry = Entry(parse_recipe(table | {"credit": keys}), asked=names in asked)
        entries[names.replace(",", "+") if label in (*entries, *CONTROLS) else label] = entry
    return entries

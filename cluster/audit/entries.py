"""Which methods are audited, each with its own recipe, and which of them can share their episodes."""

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
"""The play of the methods that ask nothing of the rollout workers."""


@dataclass(frozen=True)
class Entry:
    """A line of the audit: one method, or a combination."""

    recipe: Recipe
    asked: bool
    """By the user or the recipe, so that it is refused where another would be skipped."""

    @cached_property
    def players(self) -> list[str]:
        """Its methods that take part in playing."""
        methods = self.recipe.credit_pipeline
        guiding = [name for name, own in methods.methods.items() if own.way_of_acting()]
        return list(dict.fromkeys([*guiding, *methods.requiring("fork"), *methods.examining]))

    @cached_property
    def play(self) -> str:
        """The name of the episodes that it is scored on. It changes with whatever may change them."""
        if not self.players:
            return PLAIN
        methods, causes = self.recipe.credit_pipeline, []
        for name in dict.fromkeys([*methods.requiring("fork"), *methods.examining]):
            own = methods.methods[name]
            code = [inspect.getsource(step) for step in (own.branches, own.examine)]
            causes.append((self.recipe.methods[name].options, code, self.recipe.rollout.branch_tokens))
        return f"{'+'.join(self.players)}-{derive_seed(repr((methods.guidance, causes))) % 16**8:08x}"

    def for_playing(self) -> Recipe:
        return replace(self.recipe, methods={name: self.recipe.methods[name] for name in self.players})


def choose(name: str, overrides: Sequence[str], chosen: Sequence[str]) -> dict[str, Entry]:
    """`chosen` holds lists such as "grpo,gigpo+infopo". Without any: the recipe's own, and every built-in method."""
    table = with_overrides(read_recipe(name), overrides)
    credit = table.get("credit", {})
    require(isinstance(credit, dict), "credit is a section. Name the method with credit.method=NAME.")
    own = str(credit.get("method", "grpo"))
    asked = [each.strip().replace("+", ",") for names in chosen for each in names.split(",")] or [own]
    of_users = {key for names in (own, *asked) for key in method_sections(names) if key not in METHODS}

    entries: dict[str, Entry] = {}
    for names in dict.fromkeys(asked if chosen else [*METHODS, own]):
        sections = method_sections(names)
        keys: Table = {key: value for key, value in credit.items() if key in sections or key not in of_users}
        keys["method"] = with_overrides({}, [f"credit.method={names}"])["credit"]["method"]  # With whole paths.
        label = "+".join(sections)
        entry = Entry(parse_recipe(table | {"credit": keys}), asked=names in asked)
        entries[names.replace(",", "+") if label in (*entries, *CONTROLS) else label] = entry
    return entries

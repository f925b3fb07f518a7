"""Pins the Hub data sets that a recipe names to commits, and finds their files on this machine."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.config.validation import flatten
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.envs.data.hub import DATA_KEYS, HubData, is_hub_name, local_data
from counterturn.envs.hosting.plugins import Plugin


def with_pinned_data(recipe: Recipe, run: RunFolder | None = None, supervised: bool = False) -> Recipe:
    """Returns the recipe with each Hub data set that it reads named by a commit, so that all read the same rows.

    A name without a revision gets the commit that `run` began with. `eval.data` and `sft.data` get their split too,
    since they need only one.
    """
    stored = flatten(run.recipe()) if run and run.has_begun() else {}

    def pinned(key: str, value: Any) -> Any:
        if (key == "sft.data") != bool(supervised and recipe.sft.data):
            return value
        data = HubData.of(value)
        if is_hub_name(stored.get(key)) and (begun := HubData.of(stored[key])).repository == data.repository:
            data = replace(data, revision=data.revision or begun.revision)
        data = data.pinned()
        data = data.for_evaluation() if key == "eval.data" else data.for_training() if key == "sft.data" else data
        return Path(str(data)) if isinstance(value, Path) else str(data)

    return _with_data(recipe, pinned)


def with_local_files(recipe: Recipe) -> Recipe:
    """Returns the recipe with this machine's paths in place of the Hub data sets that its environments read."""
    return _with_data(recipe, lambda key, value: value if key == "sft.data" else local_data(value))


def _with_data(recipe: Recipe, change: Callable[[str, Any], Any]) -> Recipe:
    """Returns the recipe with `change(key, value)` for each value that names a Hub data set."""

    def changed(key: str, value: Any) -> Any:
        return change(key, value) if is_hub_name(value) else value

    def of_plugin(plugin: Plugin, prefix: str) -> Plugin:
        keys = {key: changed(prefix + key, value) for key, value in plugin.options.items() if key in DATA_KEYS}
        return replace(plugin, options=plugin.options | keys)

    parts = recipe.parts.items()
    return replace(
        recipe,
        env=of_plugin(recipe.env, "env."),
        parts={name: replace(part, plugin=of_plugin(part.plugin, f"env.parts.{name}.")) for name, part in parts},
        eval=replace(recipe.eval, data=changed("eval.data", recipe.eval.data)),
        sft=replace(recipe.sft, data=changed("sft.data", recipe.sft.data)),
    )

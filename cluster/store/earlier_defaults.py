"""Lists the defaults that have changed, so that a run which an earlier release began can go on as it began."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from counterturn.cluster.config.loader import method_sections
from counterturn.cluster.config.validation import flatten

DEFAULTS = 2
"""The version of today's defaults, which `run.json` records. A run that records none has version 1."""


class Change(NamedTuple):
    """Describes a key whose default, or whose value in a built-in recipe, has changed."""

    earlier: Any
    """The value that gives the earlier behaviour. A stored recipe that lacks the key ran with it."""
    now: Any
    """Today's value."""
    since: int = 2
    """The first version of the defaults that has the new value."""


CHANGES = {
    "credit.self_guide.bounded": Change(False, True),
    "credit.gigpo.standardize": Change("outcome", "both"),
    "credit.igpo.form": Change("joint", "by_turn"),
    "credit.ica.keep": Change(0.1, 1.0),
    "credit.ica.skip_common": Change(False, True),
    "credit.ica.idle_relief": Change(True, False),
    "credit.cvt.pccc.thin": Change(True, False),
    "credit.cvt.rewards.scale": Change(1.0, None),
    "credit.cvt.detector.speech": Change(True, False),
    "credit.constraints.detector.speech": Change(True, False),
    "env.allow_lists": Change(True, False),
    "env.train_on_variants": Change(True, False),
    "env.checks": Change(["string_match", "url_match", "program_html"], ["string_match", "url_match"]),
}


def completed(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns a stored recipe with the values that its methods ran with, for the keys that it was written without."""
    credit = stored.get("credit")
    present = flatten(stored)
    sections = method_sections(credit.get("method")) if isinstance(credit, dict) else {}
    prefixes = tuple(f"credit.{section}." for section in sections)
    absent = {key: change for key, change in CHANGES.items() if key.startswith(prefixes) and key not in present}
    return with_values(stored, {key: change.earlier for key, change in absent.items() if version < change.since})


def earlier_values(version: int, stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that a run has had at their earlier default, with those values.

    `stored` is the run's completed recipe and `now` the one that resumes it, both with dotted keys. A key that `now`
    sets to a third value is left out. A key of `env` counts in each part of a mixture too.
    """
    parts = {".".join(key.split(".")[:3]) for key in now if key.startswith("env.parts.")}
    values = {}
    for name, change in CHANGES.items():
        for key in (name, *(part + name.removeprefix("env") for part in parts if name.startswith("env."))):
            had_earlier = version < change.since and stored.get(key, change.earlier) == change.earlier
            if had_earlier and (key in now or key in stored) and now.get(key) in (change.earlier, change.now):
                values[key] = change.earlier
    return values


def with_values(table: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a recipe's table in which the dotted keys have these values."""
    changed = copy.deepcopy(dict(table))
    for key, value in values.items():
        *sections, name = key.split(".")
        functools.reduce(lambda outer, section: outer.setdefault(section, {}), sections, changed)[name] = value
    return changed

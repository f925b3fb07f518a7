"""Sorts runs into groups and strata by what differs in their recipes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from counterturn.cluster.config.loader import method_sections
from counterturn.cluster.config.validation import matches
from counterturn.cluster.experiments.load_runs import read_settings
from counterturn.cluster.experiments.paths import short_settings
from counterturn.envs.core.errors import require, suggest

Settings = Mapping[str, Any]
Groups = dict[str, dict[str, list[Path]]]
"""Run folders by group label, and then by stratum label."""

INCIDENTAL = ("steps", "deadline", "eval.every", "checkpoint.*", "cluster.*", "metrics.*")
"""These keys separate groups only if two runs would otherwise be the same, including their seed."""
STRATA = ("env.*",)
NAMING = ("credit.method", "env.name")
"""These keys come first in a label, and their values say enough without them."""
LONGEST_VALUE = 32


def group_runs(folders: Sequence[Path], strata: Sequence[str] = STRATA) -> Groups:
    """Sorts run folders into groups, which are compared, and strata, which are averaged over.

    The keys that match `strata`, and the keys that they determine, define the strata. The other keys that differ define
    the groups. If there are no others, the strata become the groups.
    """
    runs = _with_unset([read_settings(folder) for folder in folders])
    keys = sorted(set().union(*runs) - {"seed"}, key=lambda key: (key not in NAMING, key))
    for pattern in strata:
        known = pattern in ("none", *STRATA) or any(matches(key, [pattern]) for key in keys)
        require(known, f"--strata {pattern} names no key of these runs, the seed apart. {suggest(pattern, keys)}")
    keys = [key for key in keys if len({_shown(run, key) for run in runs if key in run}) > 1]
    essential = [key for key in keys if not matches(key, INCIDENTAL)]
    keys = [key for key in keys if key in essential or not _follows(key, [*essential, "seed"], runs)]

    named = [key for key in keys if matches(key, strata)]
    free = [key for key in keys if not _follows(key, named, runs)]
    groups: Groups = {}
    for folder, run in zip(folders, runs, strict=True):
        label = _label(run, free or keys) or "all runs"
        groups.setdefault(label, {}).setdefault(_label(run, named) if free else "", []).append(folder)
    return groups


def choose_baseline(labels: Iterable[str], wanted: str | None) -> str:
    """Returns the label that `wanted` names, either in full or by enough of its settings or values.

    The default is GRPO's group, or else the first.
    """
    labels = list(labels)

    def named(text: str) -> list[str]:
        exact = [label for label in labels if label == text]
        words = {
            label: {word for part in label.split(" ") for word in (part, part.partition("=")[2])} for label in labels
        }
        pieces = ({*text.split()}, {*text.split(",")})
        return exact or [label for label in labels if any(piece <= words[label] for piece in pieces)]

    if wanted is None:
        return (named("grpo") or labels)[0]
    found = named(wanted)
    require(
        len(found) == 1,
        f"The baseline {wanted!r} names {len(found)} groups. Choose from: {', '.join(map(repr, found or labels))}.",
    )
    return found[0]


def short_names(labels: Iterable[str]) -> dict[str, str]:
    """Returns a short, distinct name for each label, from as few of its settings as tell it from the others.

    >>> short_names(["credit.method=grpo learner.lr=0.1 loss.kl=0", "credit.method=rloo learner.lr=0.2 loss.kl=1"])
    {'credit.method=grpo learner.lr=0.1 loss.kl=0': 'grpo', 'credit.method=rloo learner.lr=0.2 loss.kl=1': 'rloo'}
    """
    settings = {label: settings_in(label) for label in labels}
    keys = list(dict.fromkeys(key for own in settings.values() for key in own))
    values = {key: _brief([own[key] for own in settings.values() if key in own]) for key in keys}

    chosen = {label: {key for key in NAMING if key in own} for label, own in settings.items()}

    def tell_apart(alike: Sequence[str], key: str) -> None:
        """Adds the key to the names of labels that are alike so far, and then further keys to those that still are."""
        for label in alike:
            chosen[label].add(key)
        by_name: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for label in alike:
            by_name.setdefault(tuple(item for item in settings[label].items() if item[0] in chosen[label]), []).append(
                label
            )
        for same in by_name.values():
            found = {key: {settings[label].get(key) for label in same} for key in keys}
            # The best key has the most values, is set in all, and is short.
            merits = {
                key: (len(own), None not in own, -max(map(len, values[key].values())))
                for key, own in found.items()
                if len(own) > 1
            }
            if merits:
                tell_apart(same, max(merits, key=merits.__getitem__))

    tell_apart(list(settings), NAMING[0])
    lasts = {key: key.rpartition(".")[2] for key in set().union(*chosen.values()) - set(NAMING)}
    clear = {key: last for key, last in lasts.items() if [*lasts.values(), "name", "path"].count(last) == 1}
    prefixes = {key: f"{clear.get(key, key)}=" for key in lasts} | dict.fromkeys(NAMING, "")
    names = {
        label: " ".join(prefixes[key] + values[key][own[key]] for key in own if key in chosen[label]) or label
        for label, own in settings.items()
    }
    return {label: name if list(names.values()).count(name) == 1 else label for label, name in names.items()}


def settings_in(label: str) -> dict[str, str]:
    """Returns the keys and values that a label of `group_runs` is made of. Any other text has none."""
    return dict(re.findall(r"(?s)(?:^| )([\w.-]+)=(.*?)(?= [\w.-]+=|\Z)", label))


def _brief(values: Sequence[str]) -> dict[str, str]:
    """Returns one key's values without the folders that do not tell them apart, and cut in the middle."""
    short = short_settings(values)
    paths = [short[value].split("/") for value in values]
    start = min(_shared_start(paths), min(map(len, paths)) - 1)
    end = min(_shared_start([path[::-1] for path in paths]), min(map(len, paths)) - start - 1)
    half = LONGEST_VALUE // 2
    texts = ("/".join(path[start : len(path) - end]) for path in paths)
    briefs = (text if len(text) <= LONGEST_VALUE else f"{text[:half]}…{text[1 - half :]}" for text in texts)
    return dict(zip(values, briefs, strict=True))


def _shared_start(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _with_unset(runs: Sequence[Settings]) -> list[Settings]:
    """Fills in "unset" for keys that only other runs set, unless they belong to another method or environment."""
    keys = {(key, run.get("env.name") if key.startswith("env.") else None) for run in runs for key in run}

    def applies(key: str, environment: str | None, run: Settings) -> bool:
        if key.startswith("credit.") and key.count(".") > 1:
            return key.split(".")[1] in method_sections(run.get("credit.method"))
        return environment in (None, run.get("env.name"))

    return [{key: "unset" for key, environment in keys if applies(key, environment, run)} | dict(run) for run in runs]


def _follows(key: str, others: Sequence[str], runs: Sequence[Settings]) -> bool:
    """Returns whether the other keys determine `key`: runs that agree in all of them also agree in it."""
    seen: dict[tuple[str, ...], str] = {}
    return all(
        seen.setdefault(tuple(_shown(run, other) for other in others), _shown(run, key)) == _shown(run, key)
        for run in runs
        if key in run
    )


def _shown(run: Settings, key: str) -> str:
    value = run.get(key)
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))


def _label(run: Settings, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={_shown(run, key)}" for key in keys if key in run)

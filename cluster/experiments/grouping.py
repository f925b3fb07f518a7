"""Sorts runs into groups and strata by what differs in their recipes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from counterturn.cluster.config.loader import method_sections
from counterturn.cluster.config.validation import matches
from counterturn.cluster.experiments.load_runs import read_settings
from counterturn.envs.core.errors import require, suggest

Settings = Mapping[str, Any]
Groups = dict[str, dict[str, list[Path]]]
"""Run folders by group label, and then by stratum label."""

INCIDENTAL = ("steps", "deadline", "eval.every", "checkpoint.*", "cluster.*", "metrics.*")
"""These keys separate groups only if two runs would otherwise be the same, including their seed."""
STRATA = ("env.*",)


def group_runs(folders: Sequence[Path], strata: Sequence[str] = STRATA) -> Groups:
    """Sorts run folders into groups, which are compared, and strata, which are averaged over.

    The keys that match `strata`, and the keys that they determine, define the strata. The other keys that differ define
    the groups. If there are no others, the strata become the groups.
    """
    runs = _with_unset([read_settings(folder) for folder in folders])
    keys = sorted(set().union(*runs) - {"seed"}, key=lambda key: (key not in ("credit.method", "env.name"), key))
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

"""Runs an audit from its rollouts to its scores."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from counterturn.cluster.audit.entries import Entry
from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.audit.playing import play_missing
from counterturn.cluster.audit.scoring import score
from counterturn.cluster.evaluation.offline_credit import needs_training
from counterturn.envs.core.errors import require
from counterturn.learner.training.teacher import require_teacher


def audit(
    entries: Mapping[str, Entry],
    *,
    out: Path | None = None,
    groups: int | None = None,
    forks: int | None = None,
    gradient: bool = True,
    address: str | None = None,
    debug: bool = False,
) -> dict[str, Any]:
    """Rolls out the episodes that `out` lacks, scores the entries on them, and returns what `audit --json` prints.

    An entry that needs separate episodes is skipped unless it was asked for. Without `out`, nothing is kept.
    """
    skipped = {
        name: f"The method {name} needs episodes of its own. Ask for it with --methods {name}."
        for name, entry in entries.items()
        if entry.rollout_methods and not entry.asked
    }
    for name, entry in entries.items():
        methods = entry.recipe.credit_pipeline
        if reason := needs_training(methods):
            require(not entry.asked, f"{reason} Choose other methods to audit with --methods.")
            skipped[name] = reason
        elif methods.teacher:
            require_teacher(methods.teacher, entry.recipe.model.path)
    # Entries that share the plain episodes come first, since the counts and the controls come from the first entry.
    names = sorted(
        (name for name in entries if name not in skipped), key=lambda name: bool(entries[name].rollout_methods)
    )
    chosen = {name: entries[name] for name in names}
    recipe = entries[names[0]].recipe
    with tempfile.TemporaryDirectory(prefix="counterturn-") as scratch:
        folder = AuditFolder(out or Path(scratch), recipe, groups, forks)
        play_missing(chosen, folder, address, debug)
        # Methods are scored as if halfway through training, since a schedule may give no credit at the first step.
        result = score(chosen, folder, step=-(-recipe.steps // 2), gradient=gradient)
    return result | {"skipped": result["skipped"] | skipped}

"""An audit from start to end."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from counterturn.cluster.audit.entries import Entry
from counterturn.cluster.audit.folder import AuditFolder
from counterturn.cluster.audit.playing import play_missing
from counterturn.cluster.audit.scoring import score


def audit(
    entries: Mapping[str, Entry],
    *,
    out: Path | None = None,
    groups: int | None = None,
    forks: int | None = None,
    address: str | None = None,
    debug: bool = False,
) -> dict[str, Any]:
    costly = {
        name: f"The method {name} needs episodes of its own. Ask for it with --methods {name}."
        for name, entry in entries.items()
        if entry.players and not entry.asked
    }
    # Those that share the plain episodes come first.
    names = sorted((name for name in entries if name not in costly), key=lambda name: bool(entries[name].players))
    chosen, recipe = {name: entries[name] for name in names}, entries[names[0]].recipe
    with tempfile.TemporaryDirectory(prefix="counterturn-") as scratch:
        folder = AuditFolder(out or Path(scratch), recipe, groups, forks)
        play_missing(chosen, folder, address, debug)
        result = score(chosen, folder, step=-(-recipe.steps // 2))  # At its first step, a schedule may give nothing.
    return result | {"skipped": result["skipped"] | costly}

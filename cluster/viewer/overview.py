"""Summarises a whole run for the page."""

from contextlib import suppress
from typing import Any

from counterturn.cluster.experiments.paths import short_setting
from counterturn.cluster.store.control_files import ControlFiles
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.curves import curves
from counterturn.cluster.viewer.held_out import evaluations


def overview(run: RunFolder) -> dict[str, Any]:
    """Returns a run's name, settings, progress, episode counts, evaluations and curves."""
    marked = stamp(run)  # Taken first, so that a step that arrives during the reading makes the page reload.
    recipe = run.recipe()
    lines = run.lines()
    env = recipe.get("env", {})
    command = run.command()
    methods = {"train": recipe.get("credit", {}).get("method", "grpo"), "sft": "sft"}
    return {
        "stamp": marked,
        "name": run.path.resolve().name,
        "command": command,
        "live": ControlFiles(run.path).is_held(),
        "env": short_setting(str(env.get("name", ""))),
        "parts": list(env.get("parts", ())),
        "method": short_setting(str(methods.get(command) or run.header().get("player", ""))),
        "step": lines[-1]["step"] if lines else 0,
        "steps": 0 if command == "eval" else recipe.get("steps", 0),
        "episodes": sum(line.get("episodes", 0) for line in lines),
        "failed": sum(line.get("failed_episodes", 0) for line in lines),
        "forfeited": sum(line.get("forfeited_episodes", 0) for line in lines),
        "evaluations": evaluations(run, lines),
        "curves": curves(lines),
    }


def stamp(run: RunFolder) -> str:
    """Returns a string that changes when a step is added or dropped, and when training starts or ends.

    It reads no file's content, so the page can poll it.
    """
    marks = [int(ControlFiles(run.path).is_held())]
    for name in ("metrics.jsonl", "episodes", "recipe.toml"):
        with suppress(FileNotFoundError):
            found = (run.path / name).stat()
            marks += [found.st_mtime_ns, found.st_size]
    return "-".join(map(str, marks))

"""Reads a run's evaluations for the page: how each held-out task went, and the episodes of one."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from counterturn.cluster.store.run_folder import MetricsRow, RunFolder
from counterturn.cluster.viewer.groups import Shown, groups_in
from counterturn.cluster.viewer.listing import PREVIEW, Filter, reading, rows_of
from counterturn.cluster.viewer.messages import words
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.splits import EVAL_PART
from counterturn.envs.data.store import read_columns

EXPORTED_EVALUATIONS, EXPORTED_OUTCOMES = 20, 100_000
"""An export says how each task went in at most so many evaluations, and in fewer if they have more episodes."""


def evaluations(run: RunFolder, lines: list[MetricsRow]) -> list[Shown]:
    """Returns the step and size of each evaluation. `kept` is the time of its file, or empty if there is none."""
    found = []
    for line in lines:
        if "eval_success" in line or "eval_episodes" in line:
            kept = ""
            with suppress(FileNotFoundError):
                kept = str(run.evaluation_file(line["step"]).stat().st_mtime_ns)
            found.append({"step": line["step"], "episodes": line.get("eval_episodes"), "kept": kept})
    return found


def outcomes(run: RunFolder, step: int, only: Collection[int] | None = None) -> list[Shown]:
    """Returns an evaluation's groups in the order of their tasks, with how each episode ended. It reads no text."""
    groups: dict[int, Shown] = {}
    columns = ("group", "task", "seed", "part", "success", "end", "reward")
    for row in read_columns(_file(run, step), columns, ["cut"], only):
        place = {"group": str(row["group"]), "task": row["task"], "seed": str(row["seed"]), "part": _part(row["part"])}
        ended = {"success": row["success"] and row["end"] != "failed", "end": row["end"], "reward": row["reward"]}
        groups.setdefault(row["group"], place | {"episodes": []})["episodes"].append(
            ended | {"turns": len(row["turns"])}
        )
    return sorted(groups.values(), key=lambda group: (group["task"], int(group["group"])))


def previews(run: RunFolder, step: int, identities: Collection[int]) -> list[Shown]:
    """Returns each group's prompt, from where it differs from the others', and its first episode's last action."""
    rows = read_columns(_file(run, step), ("group", "episode", "part", "prompt"), ["message"], identities)
    rows = [row for row in rows if row["episode"] == 0]
    with reading(run.evaluation_file(step)):
        prompts = ["\n".join(map(words, json.loads(row["prompt"]))) for row in rows]
        actions = [words(json.loads(row["turns"][-1]["message"])) if row["turns"] else "" for row in rows]
    by_part: dict[str, list[str]] = defaultdict(list)
    for row, prompt in zip(rows, prompts, strict=True):
        by_part[row["part"]] += [prompt] * bool(prompt)
    shared = {part: os.path.commonprefix(texts) for part, texts in by_part.items()}  # noqa: RUF071 (They are no paths.)
    return [
        {"group": str(row["group"]), "prompt": _after(shared[row["part"]], prompt), "action": action[:PREVIEW]}
        for row, prompt, action in zip(rows, prompts, actions, strict=True)
    ]


def history(run: RunFolder, identity: int) -> list[Shown]:
    """Returns how one group went in each evaluation. A file that cannot be read gives its `fault` instead."""
    found = []
    for step in map(run.step_of, run.evaluation_files()):
        try:
            found += [group | {"step": step} for group in outcomes(run, step, [identity])]
        except InputError as error:
            found.append({"step": step, "fault": str(error)})
    return found


def attempts(run: RunFolder, tokens: Tokens, step: int, identity: int) -> Shown:
    """Returns one group of an evaluation, with the whole of its episodes."""
    for group in groups_in(_file(run, step), [identity], tokens):
        return group
    raise InputError(f"The evaluation of step {step} has no group {identity}.")


def exported_outcomes(run: RunFolder, about: list[Shown]) -> list[Shown]:
    """Returns the outcomes of evenly spread evaluations, with the first and the last, or the `fault` of a file."""
    steps = [evaluation["step"] for evaluation in about if evaluation["kept"]]
    largest = max((evaluation["episodes"] or 1 for evaluation in about), default=1)
    if len(steps) > (most := max(2, min(EXPORTED_EVALUATIONS, EXPORTED_OUTCOMES // largest))):
        steps = [steps[index * (len(steps) - 1) // (most - 1)] for index in range(most)]
    found: list[Shown] = []
    for step in steps:
        try:
            found.append({"step": step, "groups": outcomes(run, step)})
        except InputError as error:
            found.append({"step": step, "fault": str(error)})
    return found


def exported_groups(
    run: RunFolder, evaluated: list[Shown], wanted: Filter, most: int, skipped: dict[str, str]
) -> Iterator[Shown]:
    """Yields the episodes of up to `most` groups that match, each from the last evaluation and from the first.

    `evaluated` is what `exported_outcomes` returns. Tasks that were lost or won between the two come first.
    A damaged file is noted in `skipped`.
    """
    files = {one["step"]: run.evaluation_file(one["step"]) for one in evaluated}

    def skip(step: int, fault: object) -> None:
        skipped[files[step].relative_to(run.path).as_posix()] = str(fault)

    for one in evaluated:
        if "fault" in one:
            skip(one["step"], one["fault"])
    readable = [one for one in evaluated if "groups" in one and one["step"] in wanted.steps()]
    if not readable:
        return
    tokens = Tokens(run)
    identities = _telling_first(readable[0]["groups"], readable[-1]["groups"])
    matching = {one["step"]: set(identities) for one in (readable[-1], readable[0])}
    for step in list(matching) if wanted != Filter() else ():
        try:
            matching[step] = {int(row["group"]) for row in rows_of(files[step], wanted)}
        except InputError as error:
            skip(step, error)
            del matching[step]
    chosen = [identity for identity in identities if any(identity in found for found in matching.values())]
    for identity in chosen[:most]:
        for step in [step for step, found in matching.items() if identity in found]:
            try:
                yield from groups_in(files[step], [identity], tokens)
            except InputError as error:
                skip(step, error)
                del matching[step]


def _telling_first(before: list[Shown], after: list[Shown]) -> list[int]:
    """Returns the ids of the groups in `after`: a lost one and a won one in turn, and then the unchanged ones."""

    def shares(groups: list[Shown]) -> dict[int, float]:
        return {int(group["group"]): fmean(episode["success"] for episode in group["episodes"]) for group in groups}

    then, now = shares(before), shares(after)
    lost = [identity for identity, share in now.items() if share < then.get(identity, share)]
    won = [identity for identity, share in now.items() if share > then.get(identity, share)]
    changed = [identity for pair in zip_longest(lost, won) for identity in pair if identity is not None]
    return list(dict.fromkeys([*changed, *now]))


def _after(shared: str, prompt: str) -> str:
    """Returns the start of what follows the shared text, with a few words before it, or nothing if nothing does."""
    if prompt == shared:
        return ""
    line = shared.rfind("\n") + 1
    start = line if len(shared) - line <= PREVIEW // 8 else len(shared) - PREVIEW // 8
    return "…" * (start > line) + prompt[start : start + PREVIEW]


def _part(name: Any) -> str:
    return "" if name == EVAL_PART else str(name)


def _file(run: RunFolder, step: int) -> Path:
    path = run.evaluation_file(step)
    require(path.exists(), f"The folder holds no held-out episodes of step {step}.")
    return path

"""Finds the files of a data set and the split of each, in the layouts of verl and the Hugging Face Hub."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.reads import note_data
from counterturn.envs.data.splits import SPLIT_NAMES, held_out_split, split_named

TABLES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
"""The endings of tables. Where a folder has a split in several formats, the first of these is read."""
NOT_DATA = re.compile(r"(dataset_(info|infos|dict)|state|config)\.json|cache-\w+\.arrow")
"""The files that the `datasets` library keeps beside a data set's rows."""
SHARD = re.compile(r"-\d+-of-\d+.*")
NAME_ONE = "Name one of them, or choose files by a pattern such as 'data/*_sft-*'."

DataFiles = dict[Path, str]
"""Files in the order in which they are read, each with its split: `train`, `validation`, `test` or empty text."""


def format_of(path: PurePath) -> str:
    """Returns a file's ending in lower case, without any `.gz` after it."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def files_under(folder: Path, formats: Collection[str]) -> Iterator[Path]:
    """Yields the files of these formats at any depth, except hidden ones and those in a run's folder."""
    for parent, folders, names in os.walk(folder):
        if "run.json" in names and "recipe.toml" in names:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if format_of(path) in formats)


def find_data_files(path: Path) -> DataFiles:
    """Returns the files that a path stands for: itself, the tables in a folder, or those that match a pattern.

    Of a data set with splits, these are the training split and then the held-out one. Several configurations in one
    folder are refused.
    """
    is_pattern = "*" in path.name and not path.exists()
    if not (is_pattern or path.exists()):
        raise InputError(f"Cannot read {path}: No such file or directory.{_hub_advice(path)}")
    if not (is_pattern or path.is_dir()):
        return {path: ""}
    folder = path.parent if is_pattern else path
    note_data(folder)
    names = sorted(
        file.relative_to(folder) for file in files_under(folder, TABLES) if not NOT_DATA.fullmatch(file.name)
    )
    if is_pattern:
        names = [name for name in names if fnmatchcase(name.parts[0], path.name)]
    require(names, f"{path} holds no table: no Parquet, Arrow, JSON Lines, JSON or CSV file.")
    for parent in {name.parent for name in names}:  # A cache sees a new shard by its folder's change.
        note_data(folder / parent)

    declared = {} if is_pattern else _declared_splits(folder, names)
    splits = declared or {name: split_of(name) for name in names}
    held_out = held_out_split(splits.values())
    present = set(splits.values())
    chosen: dict[Path, str] = {}
    for split in filter(present.__contains__, ["train", held_out] if held_out else [max(present)]):
        in_split = [name for name in splits if splits[name] == split]
        best = min(map(format_of, in_split), key=TABLES.index)
        chosen |= {name: split for name in in_split if format_of(name) == best}
    if held_out and "train" not in present:
        formats = set(map(format_of, chosen))
        for name in (name for name in splits if not splits[name] and format_of(name) in formats):
            raise InputError(
                f"{path} has a {held_out} split, no train split, and {name}, whose name gives no split. "
                "Put train in the names of the training files, or name the files by env.data and eval.data."
            )
    if not (is_pattern or declared):
        _require_one_configuration(path, chosen)
    return {folder / name: split for name, split in chosen.items()}


def _hub_advice(path: Path) -> str:
    """Returns a sentence on how to name a Hub data set, if a missing path ends as `OWNER/NAME` would have."""
    if format_of(path) in TABLES or path.parent.exists():
        return ""
    name = "/".join(path.parts[-2:]) if path.parent.parent.exists() or "hf:" in path.parts else "OWNER/NAME"
    return f" For a data set on the Hugging Face Hub, write hf:{name}, or in full hf:{name}/CONFIG:SPLIT@REVISION."


def split_of(name: PurePath) -> str:
    """Returns the split that a path inside a data set's folder names, or empty text."""
    folders = name.parts[:-1]
    candidates = (*filter(_is_split_folder, folders), SHARD.sub("", name.name), *reversed(folders))
    return next(filter(None, map(split_named, candidates)), "")


def _is_split_folder(name: str) -> bool:
    return re.sub(r"^(partial-|split=)|(-part)?[-_]?\d+$", "", name.lower()) in SPLIT_NAMES


def _require_one_configuration(path: Path, splits: dict[Path, str]) -> None:
    """Refuses files whose folders, or whose names within a split, differ by more than the split and shard numbers."""
    _require_alike(path, {_configuration_folder(name): name for name in splits})
    for split in set(splits.values()):
        names = [name for name in splits if splits[name] == split and _is_named_as_a_whole(name)]
        _require_alike(path, {re.sub(r"[\W\d_]", "", SHARD.sub("", name.stem)): name for name in names})


def _configuration_folder(name: Path) -> tuple[str, ...]:
    """Leaves out `data`, the split, and the partitions that Spark writes, such as `year=2024`."""
    folders = (
        folder for folder in name.parts[:-1] if folder != "data" and "=" not in folder and not _is_split_folder(folder)
    )
    words = (word for folder in folders for word in re.split(r"[\W_]+", folder.lower()))
    return tuple(word for word in words if word not in SPLIT_NAMES)


def _is_named_as_a_whole(name: Path) -> bool:
    """Returns whether a file's name says what it holds. Parquet shards, or those in a split's folder, may have any."""
    if split_named(SHARD.sub("", name.name)) or SHARD.search(name.name):
        return True
    return format_of(name) != ".parquet" and not split_of(name)


def _require_alike(path: Path, examples: dict[Any, Path]) -> None:
    listed = ", ".join(map(str, list(examples.values())[:5]))
    require(len(examples) < 2, f"{path} has several tables or configurations, such as {listed}. {NAME_ONE}")


def _declared_splits(folder: Path, names: list[Path]) -> dict[Path, str]:
    """Returns the files that the `configs` of a Hub data set's card put in a split. It is empty without any."""
    if not (card := folder / "README.md").is_file():
        return {}
    import yaml  # Here, since an environment's own interpreter may lack it.
    from huggingface_hub import metadata_load

    try:
        configs = [(config, _splits_in(config, names)) for config in (metadata_load(card) or {}).get("configs") or []]
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"Cannot read the data set's splits from the head of {card}: {error!r}") from error
    present = [(config, splits) for config, splits in configs if splits]
    default = [pair for pair in present if pair[0].get("default") or pair[0].get("config_name") == "default"] or present
    _require_alike(folder, {number: min(splits) for number, (_, splits) in enumerate(default)})
    if not default:
        return {}
    note_data(card)
    splits = default[0][1]
    for split in set(map(split_named, splits.values())):
        _require_alike(folder, {spelling: name for name, spelling in splits.items() if split_named(spelling) == split})
    return {name: split_named(spelling) for name, spelling in splits.items()}


def _splits_in(config: dict[str, Any], names: Iterable[Path]) -> dict[Path, str]:
    """Returns the files of one configuration of a card, each with its split's name as the card spells it."""
    entries = config.get("data_files") or []
    splits: dict[Path, str] = {}
    if isinstance(entries, dict):
        entries = [{"split": split, "path": paths} for split, paths in entries.items()]
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
        for pattern in [paths] if isinstance(paths, str) else paths:
            whole = PurePath(config.get("data_dir") or "", pattern).as_posix().replace("**/", "*")
            splits |= {name: split or split_of(name) for name in names if fnmatchcase(name.as_posix(), whole)}
    return dict(sorted(splits.items()))

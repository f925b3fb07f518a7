"""Finds a data set of the Hugging Face Hub by its name, and keeps its splits as Parquet files in the Hub's cache.

The `datasets` library resolves configurations and splits, and reads the rows, so they are those of its `load_dataset`.
It runs no code of a data set. What has been converted once is used with no network and without that library.
"""

import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.reads import RECORDING
from counterturn.envs.data.data_sets import split_of
from counterturn.envs.data.records import MOST_PARQUET_ROWS
from counterturn.envs.data.splits import split_named

logger = logging.getLogger(__name__)

SPELLING = "hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION]"
NAME = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(?:/(\w[^/\\:@]*))?(?::(\w[\w.]*))?(?:@(\w[\w./-]*))?")
DATA_KEYS = ("data", "test_data")
"""The last parts of the keys that may name a data set of the Hub."""
HELD_OUT = ("test", "validation")


def is_hub_name(value: object) -> bool:
    """Says whether a key's value names a data set of the Hub. A URL that begins with `hf://` does not."""
    return isinstance(value, str | Path) and bool(re.match("hf:(?!/)", str(value)))


@dataclass(frozen=True)
class HubData:
    """Names a data set of the Hub. Any field but `repository` may be empty, for the default."""

    repository: str
    config: str = ""
    split: str = ""
    revision: str = ""

    @classmethod
    def of(cls, name: str | Path) -> "HubData":
        """Reads a name that is spelled as `SPELLING` says."""
        if not (found := NAME.fullmatch(str(name))) or ".." in str(name):
            raise InputError(f"{name} is not of the form {SPELLING}, as in hf:openai/gsm8k/main:train.")
        return cls(*found.groups(""))

    def __str__(self) -> str:
        parts = (("/", self.config), (":", self.split), ("@", self.revision))
        return f"hf:{self.repository}" + "".join(mark + part for mark, part in parts if part)

    def pinned(self) -> "HubData":
        """Returns the name with a commit as its revision. Offline, that is the commit which was seen last."""
        from huggingface_hub import HfApi  # Here, since an environment's own interpreter may lack it.

        with _reaching(self):
            revision = HfApi().resolve_revision(self.repository, repo_type="dataset", revision=self.revision or None)
        return replace(self, revision=revision.resolved)

    def for_training(self) -> "HubData":
        """Returns a pinned name with its split, which by default is the training split."""
        split = self.split or self._training_split()
        require(split, f"{self} has no train split. {self._advice()}")
        return replace(self, split=split)

    def for_evaluation(self) -> "HubData":
        """Returns a pinned name with its split, which by default is the held-out split, or else the only one."""
        return replace(self, split=self.split or self._split_for(HELD_OUT) or self.for_training().split)

    def local_path(self) -> Path:
        """Returns the file of the named split, or else a folder with the training and the held-out split."""
        data = self.pinned()
        if data.split:
            return data._rows(data.split)
        splits = {"train": data._training_split(), "test": data._split_for(HELD_OUT)}
        require(any(splits.values()), f"{self} has no train split. {data._advice()}")
        files = {name: data._rows(split) for name, split in splits.items() if split}
        with data._making("splits") as new:
            if new:
                new.mkdir()
                for name, file in files.items():
                    (new / f"{name}.parquet").symlink_to(Path("..", file.name))
        return data._folder() / "splits"

    def _advice(self) -> str:
        splits = list(self._files())
        return f"Its splits are {', '.join(splits)}. Name the one to read, as in {replace(self, split=splits[0])}."

    def _split_for(self, kinds: Sequence[str]) -> str:
        """Returns the split that is of the first of these kinds that the data set has, or else empty text."""
        for kind in kinds:
            if splits := [split for split in self._files() if split_named(split) == kind]:
                require(kind in splits or len(splits) == 1, f"{self} has several {kind} splits. {self._advice()}")
                return kind if kind in splits else splits[0]
        return ""

    def _training_split(self) -> str:
        """Returns the train split, or else the only split unless that is held out, or else empty text."""
        files = self._files()
        only = next(iter(files)) if len(files) == 1 else ""
        split = self._split_for(["train"]) or ("" if split_named(only) else only)
        for file in files.get(split, ()):  # `datasets` calls every file `train` if it knows no split in their names.
            require(
                split_of(PurePosixPath(file)) not in HELD_OUT,
                f"The split {split} of {self} holds {file}, which by its name is held out. "
                f"To train on it all the same, write {replace(self, split=split)}.",
            )
        return split

    def _files(self) -> dict[str, list[str]]:
        """Returns the paths of each split's files within the repository."""
        with self._making("files.json") as new:
            if new:
                with _reaching(self):
                    splits = self._builder(new.parent).config.data_files
                inside = f"hf://datasets/{self.repository}@{self.revision}/"
                for url in (url for urls in splits.values() for url in urls):
                    require(
                        url.startswith(inside) and ".." not in url.split("/"),
                        f"{self} takes rows from outside its repository, which no commit pins.",
                    )
                listed = {str(split): [url.removeprefix(inside) for url in urls] for split, urls in splits.items()}
                new.write_text(json.dumps(listed))
        files: dict[str, list[str]] = json.loads((self._folder() / "files.json").read_text())
        return files

    def _rows(self, split: str) -> Path:
        """Returns the Parquet file of a split, for which it downloads that split's files alone."""
        files = self._files()
        require(split in files, f"{self} has no split {split}. {suggest(split, files)}")
        with self._making(f"{split}.parquet") as new:
            if new:
                logger.info(f"Downloading {replace(self, split=split)}.")
                with _reaching(self):
                    whole = self._builder(new.parent)
                    rows = getattr((whole.info.splits or {}).get(split), "num_examples", 0)
                    require(
                        rows <= MOST_PARQUET_ROWS, f"{self} has {rows:,} rows, over the limit of {MOST_PARQUET_ROWS:,}."
                    )
                    urls = {split: whole.config.data_files[split]}
                    builder = self._builder(new.parent, data_files=urls, features=whole.info.features)
                    builder.download_and_prepare(verification_mode="no_checks")
                    builder.as_dataset(split).to_parquet(new)
        return self._folder() / f"{split}.parquet"

    def _builder(self, cache: Path, **arguments: Any) -> Any:
        """Returns the builder of `datasets`. With an empty cache, it cannot fall back on another commit's rows."""
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report to a host other than the Hub.
        datasets.disable_progress_bars()
        path = f"hf://datasets/{self.repository}"
        keys = {"revision": self.revision, "cache_dir": str(cache)}
        try:
            return datasets.load_dataset_builder(path, self.config or None, **keys, **arguments)
        except ValueError as error:
            if listed := re.search(r"(?:available configs|Available): \[(.*?)\]", str(error)):
                configs = re.findall("'(.*?)'", listed[1])
                example = replace(self, config=configs[0], revision="")
                raise InputError(
                    f"Name a configuration of hf:{self.repository}, as in {example}. {suggest(self.config, configs)}"
                ) from error
            raise

    def _folder(self) -> Path:
        config = f"config={self.config}" if self.config else "default"
        return cache_folder() / self.repository.replace("/", "--") / self.revision / config

    @contextmanager
    def _making(self, name: str) -> Iterator[Path | None]:
        """Yields a path to fill, which then becomes the cache's entry of that name, or None if the cache has it."""
        from filelock import FileLock

        if (path := self._folder() / name).exists():
            yield None
            return
        token = RECORDING.set(None)  # The library's files are not an environment's data.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{name}.lock")), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                if path.exists():
                    yield None
                else:
                    yield Path(scratch, name)
                    Path(scratch, name).rename(path)
        except OSError as error:
            raise InputError(f"Cannot keep {self} in {path.parent}: {error.strerror}.") from error
        finally:
            RECORDING.reset(token)


def cache_folder() -> Path:
    """Returns the folder that holds the converted splits, which is under `HF_HOME`."""
    from huggingface_hub import constants

    return Path(os.path.abspath(constants.HF_ASSETS_CACHE), "counterturn")  # noqa: PTH100


def local_data(value: Any) -> Any:
    """Returns a key's value with a local path, of the same type, in place of a Hub data set's name."""
    if not is_hub_name(value):
        return value
    path = HubData.of(value).local_path()
    return path if isinstance(value, Path) else str(path)


@contextmanager
def _reaching(data: HubData) -> Iterator[None]:
    """Turns whatever the Hub's libraries raise, which has no common base class, into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise InputError(f"Cannot get {data} from the Hugging Face Hub or its cache: {reason:.600}") from error

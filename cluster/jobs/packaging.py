"""Gathers what a job needs from this machine: the recipe, the user's code, and the files that the recipe names.

The user's code is never imported, so the types of its options are unknown. Any string option that names an existing
file is therefore treated as a path, and the file is copied to where the same string finds it in the job. That is
harmless if the string was only a word.
"""

import logging
import os
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from counterturn.cluster.config.agent_keys import command_folder
from counterturn.cluster.config.destinations import require_experiment, require_s3_url
from counterturn.cluster.config.loader import BUILT_IN, Located, read_recipe, reward_names, with_overrides
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.files import open_text
from counterturn.envs.hosting.plugins import AGENT, PROMPTS
from counterturn.envs.toolkit.command_line import command_words
from counterturn.envs.toolkit.credentials import require_plain_url, require_variable

logger = logging.getLogger(__name__)

RECIPE = "recipe.toml"
MAX_BYTES = 64 * 2**20
"""Ray's job server takes no request above 100 MiB."""
MAX_FILES = 10_000
PATH_KEYS = ("model.path", "model.chat_template", "sft.data", "eval.data")
"""Counterturn's own keys that hold paths. They are listed because the module that defines them imports torch."""
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".pl")
"""A file with one of these endings is sent if it lies beside a file that a command names."""
SKIP_MARKERS = ("pyvenv.cfg", "metrics.jsonl")
"""A folder that holds one of these is a virtual environment or a run, and is not sent."""


def package_job(recipe: str, overrides: Sequence[str], folder: Path) -> None:
    """Fills an empty folder with `RECIPE` and the files it needs, in a layout that does not depend on their origin."""
    table = with_overrides(read_recipe(recipe), overrides)
    require("extends" not in table, "extends belongs in a recipe's file, not among the arguments.")
    model = table.get("model")
    for key in ("path", "chat_template"):
        if isinstance(model, dict) and isinstance(model.get(key), Located):
            written = Located(_model_as_written(recipe, overrides, key))
            written.folder, model[key] = model[key].folder, written
    job_files = _JobFiles()
    try:
        text = tomli_w.dumps(job_files.pack(table, ())).encode()
        for place, source in job_files.files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / place)
    except OSError as error:
        raise InputError(f"Cannot send {error.filename}: {error.strerror}.") from error
    except UnicodeEncodeError as error:
        raise InputError("An argument or a file's name is not UTF-8 text.") from error
    (folder / RECIPE).write_bytes(text)


def _model_as_written(recipe: str, overrides: Sequence[str], key: str) -> str:
    """Returns a path in the `model` section as the user wrote it.

    Reading a recipe makes the path absolute, which hides whether it refers to this machine or to the cluster.
    """
    table = with_overrides({}, [f"written.{text.lstrip()}" for text in overrides]).get("written", {})
    folder, name = Path(), recipe
    while not (isinstance(table.get("model"), dict) and key in table["model"]):
        path = next((file for file in BUILT_IN.glob("*.toml") if file.stem == name), folder / name).resolve()
        with open_text(path) as file:
            table = tomllib.loads(file.read())
        folder, name = path.parent, str(table.get("extends"))
    return str(table["model"][key])


class _JobFiles:
    """The files that a job will be sent, collected from a recipe's values and kept within the size limits."""

    def __init__(self) -> None:
        self.files: dict[Path, Path] = {}
        """Maps each file's path in the job's folder to its source on this machine."""
        self._bytes = 0

    def pack(self, value: Any, key: tuple[str, ...]) -> Any:
        """Adds the files that a recipe's value names, and returns the value as the job must read it."""
        if isinstance(value, dict) and key[:1] == ("env",) and value.get("name") == PROMPTS and value.get("reward"):
            others = {name: self.pack(item, (*key, name)) for name, item in value.items() if name != "reward"}
            return others | {"reward": list(map(self._code, reward_names(value["reward"])))}
        if isinstance(value, dict) and key[:1] == ("env",) and value.get("name") == AGENT and "command" in value:
            others = {name: item for name, item in value.items() if name != "command"}
            return self.pack(others, key) | {"command": self._command(value["command"], "folder" in value)}
        if isinstance(value, dict):
            return {name: self.pack(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.pack(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if key == ("env", "name") or (key[:2], key[3:]) == (("env", "parts"), ("name",)):
            return self._code(value)
        if key[0] == "env" and key[-1] == "function" and isinstance(value, Located) and ".py:" in value:
            return value if value.startswith(("/", "~")) else self._code(str(value.folder / value))
        if key == ("credit", "method"):
            return ",".join(map(self._code, value.split(",")))
        name = ".".join(key)
        if key[-1] == "search_key" or ("llm" in key[:2] and key[-1] == "key"):
            require_variable(name, value)
        if key[-1] == "search_url" or ("llm" in key[:2] and key[-1] == "url"):
            require_plain_url(name, value)
        if name == "checkpoint.mirror":
            require_s3_url(name, value)
        if name == "metrics.mlflow":
            require_experiment(name, value)
        if key[0] == "env" and key[-1] == "python" and "/" in value:
            require(value.startswith(("/", "~")), f"{name} is not sent. Give the interpreter's path on the cluster.")
        plugin_option = key[0] in ("env", "credit") and name != "env.split"
        llm_model = "llm" in key[:2] and key[-1] == "model"
        return self._data(value, name) if plugin_option or llm_model or name in PATH_KEYS else value

    def _code(self, name: str) -> str:
        """Adds the local code behind `file.py:Name` or `module:Name`, and returns the name that the job must use."""
        source, _, attribute = name.rpartition(":")
        if source.endswith(".py"):
            path = Path(source)
            if not path.is_file():  # It may exist only on the cluster.
                return name
            self._importable(path.parent, name)
            self._add(path, Path(path.name), name)
            return f"{path.name}:{attribute}"
        parts = source.split(".")
        if all(map(str.isidentifier, parts)) and parts[0] != "counterturn":
            module = Path.cwd().joinpath(*parts)
            if module.with_suffix(".py").is_file() or (module / "__init__.py").is_file():
                self._importable(Path.cwd(), name)
                if len(parts) > 1:  # Its package may have no __init__.py.
                    self._add(Path.cwd() / parts[0], Path(parts[0]), name)
        return name

    def _command(self, command: Any, has_folder: bool) -> Any:
        """Adds the files that an agent's command names and the scripts beside them, and returns it for the job.

        A command with an `env.folder` needs nothing more than that folder.
        """
        if has_folder or not isinstance(command, str | list):
            return command
        folder = command_folder(command)
        words = command_words(command if isinstance(command, str) else list(map(str, command)), "env.command")
        packed = []
        for word in words:
            located = Located(word)
            located.folder = folder
            packed.append(self._data(located, "env.command"))
            if word.startswith(("/", "~")) or not os.path.isfile(folder / word):  # noqa: PTH113
                continue
            for path in _entries((folder / word).parent):
                is_package = word.endswith(".py") and os.access(path / "__init__.py", os.F_OK)
                if is_package or path.name == "package.json" or (path.suffix in SCRIPTS and path.is_file()):
                    self._add(path, Path(os.path.normpath(packed[-1])).with_name(path.name), "env.command")
        return command if packed == words else packed

    def _importable(self, folder: Path, reason: str) -> None:
        """Adds the modules and packages in a folder, since the user's code may import any of them."""
        for path in _entries(folder):
            if (path.suffix == ".py" and path.is_file()) or os.access(path / "__init__.py", os.F_OK):
                self._add(path, Path(path.name), reason)

    def _data(self, text: str, key: str) -> str:
        """Adds the file or folder that a relative path names, and returns the path that the job must use."""
        folder = text.folder if isinstance(text, Located) else Path.cwd()
        if not text or text.startswith(("/", "~")) or "\0" in text:
            return text
        source = Path(os.path.normpath(folder / text))
        if not os.access(source, os.F_OK):
            return text
        if any(base.resolve().is_relative_to(source.resolve()) for base in (folder, Path.cwd())):
            logger.warning(
                f"{key}={text} is not sent, as that would be your whole folder. If it is a path, name what it needs."
            )
            return text
        # Nothing can lie above the job's folder.
        place = Path(*("_up" if part == ".." else part for part in Path(os.path.normpath(text)).parts))
        if key == "model.chat_template" and source.is_dir():  # Of that model, only the tokenizer is read.
            for path in _entries(source):
                if not (path.name.endswith(WEIGHTS) or (path.is_dir() and "template" not in path.name)):
                    self._add(path, place / path.name, f"{key}={text}")
        else:
            self._add(source, place, f"{key}={text}")
        return str(place) if ".." in Path(text).parts else text

    def _add(self, source: Path, place: Path, reason: str, above: tuple[Path, ...] = ()) -> None:
        """Adds a file, or a folder's files, at `place` in the job. `reason` names the cause in an error message."""
        if source.is_dir() and source.resolve() not in above:  # A symbolic link may lead to a parent.
            for path in _entries(source):
                self._add(path, place / path.name, reason, (*above, source.resolve()))
        elif source.is_file() and place in self.files:
            other = self.files[place]
            require(source.samefile(other), f"{other} and {source} would both be {place} in the job. Rename one.")
        elif source.is_file():
            # Ray would drop a name with a backslash when it unpacks the job.
            require(place != Path(RECIPE) and "\\" not in str(place), f"{source} cannot be sent under that name.")
            self.files[place] = source
            self._bytes += source.stat().st_size
            require(
                self._bytes <= MAX_BYTES and len(self.files) <= MAX_FILES,
                f"A job takes at most {MAX_BYTES // 2**20} MiB in {MAX_FILES:,} files, and {reason} passes that at "
                f"{source}. Put large things on the cluster's shared file system, and name them by absolute paths.",
            )


def _entries(folder: Path) -> list[Path]:
    """Lists a folder without its hidden files, caches, virtual environments and runs."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".")
        and path.name != "__pycache__"
        and not any(os.access(path / marker, os.F_OK) for marker in SKIP_MARKERS)
    ]

"""Finds a model's files, whether `model.path` is a folder, a name on the Hub, `NAME@REVISION` or a peft adapter."""

import os
from contextlib import suppress
from pathlib import Path

from transformers.utils.hub import cached_file

from counterturn.envs.core.errors import require
from counterturn.envs.data.files import read_json

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tokenizer.model", "tekken.json", "chat_template.jinja", "chat_template.json"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TEMPLATES = "additional_chat_templates"


def split_revision(path: str) -> tuple[str, str | None]:
    """Splits `NAME@REVISION` in two. A folder, or a name alone, has no revision."""
    name, _, revision = str(path).partition("@")
    return (name, revision) if revision and not os.path.exists(path) else (str(path), None)  # noqa: PTH110


def pinned(path: str) -> str:
    """Returns a Hub model as `NAME@COMMIT`, which always means the same files. Any other path is returned as it is."""
    if not Path(path).exists() and (found := _find(path, CONFIG) or _find(path, ADAPTER_CONFIG)):
        return f"{split_revision(path)[0]}@{found.parent.name}"  # The Hub's cache names each folder for its commit.
    return path


def is_template_file(source: str) -> bool:
    """Says whether `model.chat_template` names a file, which may be missing, and not a model."""
    return os.path.isfile(source) or source.endswith((".jinja", ".jinja2", ".j2"))  # noqa: PTH113


def adapter_base(path: str) -> str | None:
    """Returns the model that the peft adapter at `path` applies to, or None if `path` is no adapter."""
    if _find(path, CONFIG) or not (file := _find(path, ADAPTER_CONFIG)):
        return None
    config = read_json(file)
    base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
    require(base and isinstance(base, str), f"{file} does not name the adapter's model in base_model_name_or_path.")
    return f"{base}@{config['revision']}" if config.get("revision") else base


def layers_of(path: str) -> list[str]:
    """Returns the plain model beneath `path`, followed by the adapters that are merged into it, in order."""
    layers = [path]
    while base := adapter_base(layers[0]):
        require(base not in layers, f"The adapter {base} names itself as its base model.")
        layers.insert(0, base)
    return layers


def settings_files(path: str) -> dict[str, Path]:
    """Returns a model's configuration, tokenizer and image processor files by name, and downloads them if need be.

    An adapter's own files take the place of its base model's.
    """
    files: dict[str, Path] = {}
    for layer in map(pinned, layers_of(path)):
        names = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES)
        found = {name: file for name in names if (file := _find(layer, name))}
        if tokenizer := found.get(TOKENIZER_FILES[0]):
            files = {name: file for name, file in files.items() if not name.startswith((*TOKENIZER_FILES, TEMPLATES))}
            found |= {f"{TEMPLATES}/{file.name}": file for file in (tokenizer.parent / TEMPLATES).glob("*.jinja")}
        files |= found
    return files


def holder_of(path: str, *names: str) -> str:
    """Returns the last of the layers of `path` that has one of these files, or else the plain model."""
    base, *adapters = layers_of(path)
    return next((adapter for adapter in reversed(adapters) if any(_find(adapter, name) for name in names)), base)


def _find(path: str, file: str) -> Path | None:
    """Returns the local path of one of a model's files, or None if there is no such file or no such model.

    A missing model is left for its loader to report.
    """
    name, revision = split_revision(path)
    with suppress(OSError, ValueError):
        if path and (found := cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)):
            return Path(found)
    return None

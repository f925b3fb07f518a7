"""Ties a run to the content of its starting model or its teacher, where that is a folder.

A Hub model is tied by its commit.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from counterturn.cluster.store.atomic import file_checksum

WEIGHTS = ("*.safetensors", "*.index.json", "pytorch_model*.bin", "adapter_model.bin", "adapter_config.json")


class ModelRecord:
    """Holds the SHA-256 of each file that a model is loaded from, and finds the files that have changed since."""

    def __init__(self, checksums: dict[str, str] | None = None) -> None:
        self.checksums = checksums
        """The checksums by file name, or None until the model has first been read."""
        self._stamps: dict[str, tuple[int, ...]] = {}

    def change(self, model: str, template: str | None = None) -> str:
        """Returns a sentence that names a file that has changed, or empty text. The first call records the files.

        `template` is `model.chat_template`. A file is read again only if its size or its times have changed.
        """
        files = _local_files(model) | (_template_files(template) if template else {})
        stamps = {name: _stamp(file) for name, file in files.items()}
        unread = [name for name in files if stamps[name] != self._stamps.get(name)]
        with ThreadPoolExecutor() as threads:
            found = dict(zip(unread, threads.map(file_checksum, map(files.__getitem__, unread)), strict=True))
        known = self.checksums = found if self.checksums is None else self.checksums
        changes = [f"{name} is gone" for name in known if name not in files]
        changes += [
            f"{files[name]} {'differs' if name in known else 'is new'}"
            for name in found
            if found[name] != known.get(name)
        ]
        if changes:
            return f"The model {model} has changed since the run began: {changes[0]}."
        self._stamps = stamps
        return ""


def _local_files(model: str) -> dict[str, Path]:
    """Returns the files in the model's folder by name. Those of an adapter's base model have `base/` in front."""
    from counterturn.learner.model.files import layers_of, settings_files  # Here, since reading a run needs no torch.

    files = {}
    for depth, layer in enumerate(reversed(layers_of(model))):
        if (folder := Path(layer)).is_dir():
            weights = (file for pattern in WEIGHTS for file in folder.glob(pattern))
            for file in sorted({*weights, *settings_files(layer).values()}):
                if file.is_relative_to(folder) and file.is_file():
                    files["base/" * depth + file.relative_to(folder).as_posix()] = file
    return files


def _template_files(source: str) -> dict[str, Path]:
    """Returns the local files that `model.chat_template` is read from, by names that do not depend on their place."""
    if (path := Path(source)).is_file():
        return {"model.chat_template": path}
    files = _local_files(source).items()
    return {f"model.chat_template/{name}": file for name, file in files if re.search("template|tokenizer_config", name)}


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

"""Decodes an action's tokens one by one with the run's tokenizer, without loading its model."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from tokenizers import Tokenizer

from counterturn.cluster.config.loader import located_model
from counterturn.cluster.store.run_folder import RunFolder

FILE = "tokenizer.json"
LONGEST_CHARACTER = 4
"""The most bytes of one UTF-8 character, and so the most tokens that it can span."""


class Tokens:
    """A run's tokenizer, which is loaded at the first use that finds one on disk."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tokenizer: Tokenizer | None = None

    def pieces(self, ids: Sequence[int]) -> list[str] | None:
        """Returns the text of each token, or None if there is no tokenizer.

        A character that spans several tokens goes to the last of them, and the others get empty strings.
        """
        self._tokenizer = self._tokenizer or self._load()
        if not self._tokenizer:
            return None
        pieces = []
        start = done = 0
        for end in range(1, len(ids) + 1):
            # Some tokenizers drop a text's first space, so each piece is decoded behind the one before it.
            before, text = (self._tokenizer.decode(ids[start:stop], skip_special_tokens=False) for stop in (done, end))
            if text.endswith("\ufffd") and end - done < LONGEST_CHARACTER and end < len(ids):
                pieces.append("")
            else:
                pieces.append(text[len(before) :])
                start, done = done, end
        return pieces

    def _load(self) -> Tokenizer | None:
        """Loads the exported model's tokenizer, or the starting model's until the run ends. It downloads nothing."""
        model = located_model(str(self._run.recipe().get("model", {}).get("path", "")))
        paths = [self._run.model / FILE, self._run.path / model / FILE]
        with suppress(HFValidationError):  # It is a folder, and no name on the Hub.
            name, _, revision = model.partition("@")
            if isinstance(cached := try_to_load_from_cache(name, FILE, revision=revision or None), str):
                paths.append(Path(cached))
        for path in paths:
            try:
                return Tokenizer.from_file(str(path))
            except Exception:  # The library raises nothing narrower, for a file that is missing or cut short.
                continue
        return None

"""Keeps text that spells a control token, such as `<|im_end|>` in a web page, from being tokenised as that token.

Outside text is escaped before the chat template sees it: `BREAK` goes after the first character of each control token
that it spells. Neither the template nor the tokenizer's search for added tokens then finds one. `BREAK` is deleted
before the text is split into ordinary tokens, so the model reads exactly the characters that were written.
"""

import re
import secrets
import unicodedata
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

BREAK = str(10**30 + secrets.randbelow(10**30))
"""The marker that escapes a control token. It is all digits, which pass unchanged through a template's filters.

It is random and never leaves this process, so no outside text can hold it.
"""
THINK, THOUGHT = "<think>", "</think>"
BRACKETED = re.compile(r"\s*[<\[].*[>\]]\s*", re.DOTALL)


def unescaped(text: str) -> str:
    """Returns the text as it was before it was escaped."""
    return text.replace(BREAK, "")


class ControlTokens:
    """Escapes and encodes text for one tokenizer.

    A control token is an added token that is flagged as special, is in brackets like `<tool_call>`, or is markup of the
    chat template. Words and runs of spaces that were added to the vocabulary are ordinary tokens.
    """

    def __init__(self, tokenizer: Any, template: str = "") -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        self.ids: dict[str, int] = {
            token.content: index for index, token in self._added.items() if _is_control(token, template)
        }
        # The unknown token is also what a tokenizer gives for a character that it lacks.
        self._names = {index: name for name, index in self.ids.items() if index != tokenizer.unk_token_id}
        # Templates split messages at the reasoning tags, even where those are no tokens.
        reserved = {name for name in (*self.ids, THINK, THOUGHT) if len(name) > 1}
        starts = {name[:2] for name in reserved}
        self._by_start = {start: tuple(name for name in reserved if name.startswith(start)) for start in starts}
        self._start = re.compile(
            "|".join(f"{re.escape(first)}(?={re.escape(second)})" for first, second in map(tuple, starts))
        )
        self._prefixes = {name[:end] for name in reserved if not name[0].isalnum() for end in range(1, len(name))}
        self._first = re.compile(f"[{re.escape(''.join({prefix[0] for prefix in self._prefixes}))}]")
        self._longest = max(map(len, reserved))

    def spelled_in(self, text: str) -> set[str]:
        """Returns the control tokens and reasoning tags that a text spells."""
        return {name for _, name in self._find(text)}

    def escape(self, text: str, keep: Collection[str] = ()) -> str:
        """Escapes each control token in the text, except those in `keep`.

        A text that ends in the first part of one is escaped too, since the template might write the rest.
        """
        text = text if text.isascii() else text.encode(errors="replace").decode()  # No tokenizer takes a surrogate.
        if not (self._start.search(text) or self._first.search(text)):
            return text
        cuts = {at + 1 for at, name in self._find(text) if name not in keep}
        end = len(text.rstrip())
        tail = self._first.finditer(text, max(0, end - self._longest), end)
        if not (
            edges := sorted(cuts.union(match.end() for match in tail if text[match.start() : end] in self._prefixes))
        ):
            return text
        return BREAK.join(text[start:stop] for start, stop in zip([0, *edges], [*edges, None], strict=True))

    def escape_data(self, value: Any) -> Any:
        """Escapes every key and string of JSON data."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_data(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def encode(self, text: str) -> list[int]:
        """Tokenises a text in which only the control tokens that are not escaped count as such."""
        ids: list[int] = self._plain.encode_batch_fast([unescaped(text)], add_special_tokens=False)[0].ids
        if all(ids.count(index) <= text.count(self._names[index]) for index in self._names.keys() & ids):
            return ids
        encoding = self._literal.encode(text)
        ids = []
        for token, (start, end) in zip(map(self._literal.id_to_token, encoding.ids), encoding.offsets, strict=True):
            index = self._tokenizer.backend_tokenizer.token_to_id(token)
            if index in self._names and self._names[index] not in text[start:end]:
                # SentencePiece vocabularies hold control tokens among their ordinary pieces.
                ids += [
                    piece.id for character in self._names[index] for piece in self._literal.model.tokenize(character)
                ]
            else:
                ids.append(index)
        return ids

    def spaced(self, text: str) -> str:
        """Puts a space inside any control token that a text would yield, for callers of the tokenizer itself."""
        normal = unicodedata.normalize("NFKC", text)
        if not self.spelled_in(normal):
            return text
        ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return self.escape(normal).replace(BREAK, " ") if self._names.keys() & ids else text

    def _find(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields the position and the name of each control token or reasoning tag that the text spells."""
        for found in self._start.finditer(text):
            if text.startswith(names := self._by_start[text[(at := found.start()) : at + 2]], at):
                yield at, max((name for name in names if text.startswith(name, at)), key=len)

    @cached_property
    def _plain(self) -> Tokenizer:
        """The tokenizer's own back end, which is faster, without the padding and truncation that its file may set."""
        backend: Tokenizer = self._tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def _literal(self) -> Tokenizer:
        """A tokenizer that looks for control tokens first and deletes `BREAK` afterwards. It shares the vocabulary."""
        source = self._tokenizer.backend_tokenizer
        literal = Tokenizer(source.model)
        steps = [normalizers.Replace(BREAK, ""), *([] if source.normalizer is None else [source.normalizer])]
        literal.normalizer, literal.pre_tokenizer = normalizers.Sequence(steps), source.pre_tokenizer
        literal.add_tokens(
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                if token.content in self.ids
                else token
                for token in self._added.values()
            ]
        )
        return literal


def _is_control(token: AddedToken, template: str) -> bool:
    name = token.content.strip()
    return bool(name and (token.special or BRACKETED.fullmatch(name) or (not name[0].isalnum() and name in template)))

"""Copies the ordinary values that an environment returns into JSON data that can be sent and stored."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
import numbers
import pathlib
import uuid
from collections import deque
from collections.abc import Mapping, MappingView, Set
from typing import Any

MOST_CHARACTERS = 2**24
"""The size limit of one result without its images. It is several times what any model's context holds."""
CHARACTERS_OF_A_VALUE = 8
"""What each number, text, list and dict counts for, besides the characters of a text."""
MOST_DEPTH = 100
AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, pathlib.PurePath, uuid.UUID, complex)


def whole_text(text: str) -> str:
    """Replaces each lone surrogate, which UTF-8 cannot hold and a tokenizer refuses, with U+FFFD."""
    if text.isascii():
        return str.__str__(text)  # `str` would give the name of an enum's member.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Copier:
    """Copies the parts of one result, and raises as soon as they pass `MOST_CHARACTERS` together."""

    def __init__(self) -> None:
        self._room = MOST_CHARACTERS

    def copy(self, value: Any, depth: int = 0) -> Any:
        """Returns the value as JSON data, in which a float may be NaN or infinite and an int has any size."""
        if depth > MOST_DEPTH:
            raise ValueError(f"it holds itself, or is nested more than {MOST_DEPTH} levels deep.")
        self._room -= CHARACTERS_OF_A_VALUE + (len(value) if isinstance(value, str) else 0)
        self._require_room(0)
        if isinstance(value, str):
            return whole_text(value)
        if value is None or type(value) in (bool, float):
            return value
        if type(value) is int:
            return value if value.bit_length() <= 64 else self._long(value)
        if isinstance(value, Mapping):
            return {self._key(key, depth): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        return self.copy(self._simpler(value), depth + 1)

    def _simpler(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, bytes | bytearray):
            self._require_room(len(value))
            return value.decode(errors="backslashreplace")
        if isinstance(value, AS_TEXT):
            return str(value)
        if isinstance(value, range | deque | Set | MappingView):
            self._require_room(len(value) * CHARACTERS_OF_A_VALUE)
            # The order of a set differs between processes.
            return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)  # type: ignore[arg-type]
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if hasattr(value, "model_dump"):  # pydantic
            return value.model_dump()
        if hasattr(value, "tolist"):  # numpy, torch and pandas
            self._require_room(math.prod(getattr(value, "shape", ())) * CHARACTERS_OF_A_VALUE)
            return value.tolist()
        raise TypeError(f"{value!r:.80} is a {type(value).__name__}, which is not JSON serializable.")

    def _key(self, key: Any, depth: int) -> str:
        plain = self.copy(key, depth + 1)
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)

    def _long(self, number: int) -> Any:
        """Returns a long integer, as hexadecimal text beyond the 4,300 digits that Python prints and parses."""
        self._room -= number.bit_length() // 4
        self._require_room(0)
        return number if abs(number) < 10**4300 else hex(number)

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise ValueError(f"it is larger than {MOST_CHARACTERS:,} characters.")

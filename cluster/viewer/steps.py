"""Reads a choice of steps, such as `5`, `3-7` or `3,5,10-12`."""

import re
from dataclasses import dataclass

from counterturn.envs.core.errors import InputError, require

SPAN = re.compile(r"\s*([0-9]{1,9})\s*(?:[-\u2013]\s*([0-9]{1,9})\s*)?")


@dataclass(frozen=True)
class Steps:
    """The steps in any of some ranges. With no range, it holds every step."""

    ranges: tuple[range, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Steps":
        """Returns the steps that a text names, or raises `InputError`."""
        return cls(tuple(_span(item) for item in text.split(",") if item.strip()))

    def __contains__(self, step: object) -> bool:
        return not self.ranges or any(step in span for span in self.ranges)


def _span(text: str) -> range:
    if not (found := SPAN.fullmatch(text)):
        raise InputError(
            f"A step is a number or a range such as 3-7, and {text.strip()!r} is neither. Put commas between several."
        )
    first, last = int(found[1]), int(found[2] or found[1])
    require(first <= last, f"The steps {first}-{last} run backwards. Write {last}-{first}.")
    return range(first, last + 1)

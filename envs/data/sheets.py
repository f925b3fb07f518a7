"""Finds the rows of a spreadsheet's export that may be no data: a title, a row of units, and totals."""

import re
from collections.abc import Sequence

from counterturn.envs.core.errors import InputError

Row = tuple[str, list[str]]
"""A row's location for error messages, and its cells."""

NO_TITLE = " The first line must name the columns, with no title above it and no notes below the rows."
NUMBER = re.compile(r"[-+(]?[$€£¥]? ?\d[\d.,' \u00a0\u202f]*[)%$€£¥]?")
DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}([-/.]\d{1,4})?([ T]\d\d:\d\d.*)?|(Q[1-4]|FY|[A-Z][a-z]{2,8}) ?\d{4}")
NAME = re.compile(r"[^\W\d][\w()/%-]*( [\w()/%-]+){0,2}")
MISSING = re.compile(r"|-+|\?|n/?a|nan|null|none|unknown", re.IGNORECASE)
UNIT = re.compile(r"|-+|[%$€£¥]|[(\[].*[)\]]|units?:?|text|string", re.IGNORECASE)
TOTAL = re.compile(r"(totals?|sum|average|mean|summe|gesamt|合計|合计)( ?\(.*\))?:?", re.IGNORECASE)
SUBTOTAL = re.compile(r"(sub-? ?|grand )totals?:?", re.IGNORECASE)
IF_DATA = "Delete the line, or if it is data, save the table as JSON Lines."


def require_plain_head(header: Row, rows: Sequence[Row], names_known: bool) -> None:
    """Refuses a header that may be a title, and a first row that may be units or totals.

    `rows` are the first few below the header. With `names_known`, the header has the columns that were asked for.
    """
    if not rows:
        return
    (where, names) = header
    first = rows[0][1]
    later = [cells for _, cells in rows[1:]]
    numeric = [place for place in range(len(names)) if later and all(_is_figure(cells[place]) for cells in later)]
    worded = [place for place in numeric if not (MISSING.fullmatch(first[place]) or _is_figure(first[place]))]
    if not names_known and later and all(NAME.fullmatch(cell) for cell in first[: len(names)]):
        numbered = names == [str(place) for place in range(len(names))]  # As pandas names columns that have no names.
        if (any(map(_is_figure, names)) and not numbered) or (worded and any(" " in name for name in names)):
            raise InputError(f"{where} may be a title, and the line below it the header: {_shown(names)}.{NO_TITLE}")
    others = (cell for place, cell in enumerate(first) if place not in numeric or not NAME.fullmatch(cell))
    if numeric and len(names) > 1 and not any(map(_is_figure, first)) and all(map(UNIT.fullmatch, others)):
        raise InputError(f"{rows[0][0]} may be a row of units: {_shown(first)}. {IF_DATA}")
    require_no_total(rows[0])


def require_no_total(row: Row, label: re.Pattern[str] = TOTAL) -> None:
    """Refuses a row that begins with a word such as Total, and has only numbers after it."""
    where, cells = row
    first, *rest = [cell for cell in cells if cell]
    if (
        label.fullmatch(first)
        and len(cells) > 1
        and all(NUMBER.fullmatch(cell) or MISSING.fullmatch(cell) for cell in rest)
    ):
        raise InputError(f"{where} may be a row of totals: {_shown(cells)}. {IF_DATA}")


def _is_figure(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or DATE.fullmatch(cell))


def _shown(cells: list[str]) -> str:
    return f"{','.join(cells)!r:.80}"

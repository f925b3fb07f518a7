"""Opens users' text files within limits, and says what is wrong with one that cannot be read."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.reads import note_data

Record = dict[str, Any]

MOST_BYTES = 16 * 2**30
MOST_JSON_BYTES = 2**30
"""The size limit of a file that is parsed whole, which takes several times its size in memory."""
LONGEST_LINE = 2**26
"""The most characters in a line."""
MOST_DEPTH = 200
"""The deepest nesting of lists and objects. Copying or storing much deeper data would overflow Python's stack."""
ONE_A_LINE = " The file must hold one whole object on each line, or a JSON list of objects."


@contextmanager
def open_text(path: Path, most_bytes: int = MOST_BYTES) -> Iterator[TextIO]:
    """Opens a UTF-8 file, through gzip if its name ends in `.gz`. Any failure to read it becomes an `InputError`."""
    try:
        packed = path.suffix.lower() == ".gz"
        with gzip.open(path, "rt", encoding="utf-8-sig") if packed else path.open(encoding="utf-8-sig") as file:
            _require_size(path, most_bytes)
            note_data(path)
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def lines_of(file: TextIO) -> Iterator[str]:
    """Yields a file's lines, and raises `InputError` at one over `LONGEST_LINE`."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise InputError(f"{file.name}, line {number} is over the limit of {LONGEST_LINE:,} characters.")
        yield line


def parse_json(text: str, where: str, advice: str = "") -> Any:
    """Parses JSON, or raises an `InputError` that names `where`. `advice` is added to that of a syntax error."""
    try:
        data = json.loads(text)
    except RecursionError:
        raise too_deep(where) from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * ("\n" in text.rstrip())
        reason = f"{error.msg.removesuffix(' at')} at {line}character {error.colno if line else error.pos + 1}"
        raise InputError(f"{where} is not valid JSON: {reason}.{advice}") from error
    except ValueError as error:
        raise InputError(f"{where} holds a number with too many digits.") from error
    if text.count("[") + text.count("{") > MOST_DEPTH:  # Walking every small record would take longer than parsing it.
        require_shallow(data, where)
    return data


def require_shallow(data: Any, where: str) -> None:
    """Raises `InputError` if the data is nested deeper than `MOST_DEPTH`."""
    level = [[data]]
    for _ in range(MOST_DEPTH + 1):
        inner = (
            value for container in level for value in (container.values() if isinstance(container, dict) else container)
        )
        if not (level := [value for value in inner if type(value) in (dict, list)]):
            return
    raise too_deep(where)


def require_whole_characters(data: Any, where: str) -> None:
    """Raises `InputError` unless the data is JSON with no lone surrogate, which cannot be tokenised or stored."""
    try:
        json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half a Unicode character.") from None
    except TypeError as error:
        raise InputError(f"{where} holds a value that is not JSON data: {error}.") from None


def too_deep(where: str) -> InputError:
    """Returns the error for data that is nested too deeply."""
    return InputError(f"{where} is nested deeper than the limit of {MOST_DEPTH} levels.")


def read_json(path: Path, most_bytes: int = MOST_JSON_BYTES) -> Any:
    """Returns the JSON value of a whole file of at most `most_bytes`."""
    with open_text(path, most_bytes) as file:
        return parse_json(_whole(file, path, most_bytes), str(path))


def json_objects(path: Path) -> Iterator[tuple[str, Record]]:
    """Yields each object of JSON Lines or of a JSON list, after its location for error messages."""
    with open_text(path) as file:
        for where, record in _json_values(file, path):
            if not isinstance(record, dict):
                raise InputError(f"{where} is not a JSON object.{ONE_A_LINE}")
            yield where, record


def _json_values(file: Any, path: Path) -> Iterator[tuple[str, Any]]:
    if file.buffer.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        for number, value in enumerate(parse_json(_whole(file, path, MOST_JSON_BYTES), str(path), ONE_A_LINE), 1):
            yield f"{path}, item {number}", value
        return
    for number, line in enumerate(lines_of(file), 1):
        if not line.isspace():
            yield (where := f"{path}, line {number}"), parse_json(line, where, ONE_A_LINE)


def _whole(file: TextIO, path: Path, most: int) -> str:
    """Reads a whole file, and checks the size as it goes, since a compressed file's size says little."""
    _require_size(path, most)
    pieces = []
    size = 0
    while piece := file.read(2**20):
        pieces.append(piece)
        _require_size(path, most, size := size + len(piece))
    return "".join(pieces)


def _require_size(path: Path, most: int, read: int = 0) -> None:
    limit = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
    require((read or path.stat().st_size) <= most, f"{path} is over {limit}, the limit for such a file.")

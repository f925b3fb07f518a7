"""Shortens absolute paths, whose folders would tell the reader of an export or a plot who ran it and where."""

import re
from collections import Counter
from collections.abc import Iterable

IN_SETTING = re.compile(r'(?<![^,"])/[^/",]+/(?:(?!,/)[^"])+')
"""A path that is a setting's value or an item of it. A sweep's folders have commas, so only `,/` begins another."""
IN_MESSAGE = re.compile(r"""(?<=["'])/[^"'\n]*/(?=[^/"'\n]*["'])|(?<![^\s(=])/(?:[^\s/"']+/)+""")
"""The folders of a path in a message. They may hold spaces if it is quoted."""
OF_A_RUN = re.compile(r"/checkpoints/step-\d+$|/model$")


def tails(paths: Iterable[str]) -> dict[str, str]:
    """Returns the shortest end of each path that no other has. A checkpoint or a run's model keeps its run's name."""
    parts = {path: path.strip("/").split("/") for path in paths}
    ends = Counter(tuple(own[start:]) for own in parts.values() for start in range(len(own)))
    found = {}
    for path, own in parts.items():
        least = 1 + (within[0].count("/") if (within := OF_A_RUN.search(path)) else 0)
        length = next((length for length in range(least, len(own)) if ends[tuple(own[-length:])] == 1), len(own))
        found[path] = "/".join(own[-length:])
    return found


def short_settings(values: Iterable[str]) -> dict[str, str]:
    """Returns each value of a recipe's key with its paths cut to their `tails`."""
    values = list(values)
    short = tails(path for value in values for path in IN_SETTING.findall(value))
    return {value: IN_SETTING.sub(lambda path: short[path[0]], value) for value in values}


def short_setting(value: str) -> str:
    """Returns a value of a recipe's key with its paths cut to their `tails`."""
    return short_settings([value])[value]


def without_folders(message: str) -> str:
    """Returns an error's message or a traceback with only the last name of each path."""
    return IN_MESSAGE.sub("…/", message)

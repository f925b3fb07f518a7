"""Imports the upstream packages, and caches work that they would repeat at each reset and step."""

import copy
import functools
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from counterturn.envs.core.errors import require

TRANSLATIONS = 16
"""The translations of this many games are cached. Each takes some megabytes."""


def require_installed() -> None:
    """Raises `InputError` with the install command unless ALFWorld's packages are installed."""
    require(
        all(map(importlib.util.find_spec, ("alfworld", "textworld", "fast_downward"))),
        "env.name=alfworld needs its engine, which compiles for some minutes with make and a C++ compiler. "
        "Install it: pip install 'counterturn[alfworld]'",
    )


@functools.cache
def load() -> SimpleNamespace:
    """Imports and patches the packages once, and returns the functions `environment`, `release` and `forget_facts`."""
    os.environ.setdefault("ALFWORLD_DATA", tempfile.gettempdir())  # Or the import makes a folder in the user's home.
    import fast_downward
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from mementos.core import _memento_cache
    from textworld.envs.pddl import textgen
    from textworld.envs.pddl.pddl import PddlEnv
    from textworld.logic import Rule

    fast_downward.pddl2sas = _for_playing(fast_downward.pddl2sas)
    Rule.parse_conjunctive_query = staticmethod(functools.lru_cache(1024)(Rule.parse_conjunctive_query))
    symbols = functools.lru_cache(1024)(textgen._parse_and_convert)
    textgen._parse_and_convert = lambda *given, **named: copy.deepcopy(symbols(*given, **named))  # Its callers edit it.

    # Each environment needs a copy of the planner's library. The copies share one registry that points into them all,
    # so unloading any makes a later load, or the exit, crash. They are used again instead.
    spare: list[Any] = []
    load_copy = fast_downward.load_lib
    fast_downward.load_lib = lambda: spare.pop() if spare else load_copy()

    def release(environment: Any) -> None:
        environment.downward_lib.cleanup()
        spare.append(environment.downward_lib)

    return SimpleNamespace(
        environment=lambda: AlfredDemangler(PddlEnv()), release=release, forget_facts=_memento_cache.clear
    )


def _for_playing(translate: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the PDDL translator with a cache, and skips the optimised translation, which only the planner reads."""

    @functools.lru_cache(TRANSLATIONS)
    def translated(domain: str, problem: str) -> Any:
        argv = sys.argv  # The translator takes its options from sys.argv, and overwrites it.
        try:
            return translate(domain, problem)
        finally:
            sys.argv = argv

    return lambda domain, problem, verbose=False, optimize=False: (
        (None, "") if optimize else translated(domain, problem)
    )

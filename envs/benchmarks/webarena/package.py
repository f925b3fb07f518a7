"""Finds and imports the upstream packages, without the parts that reach outside or run text as code."""

import importlib
import importlib.util
import os
import sys
import threading
import warnings
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from counterturn.envs.benchmarks.webarena import scoring
from counterturn.envs.benchmarks.webarena.sites import NAMES, Sites
from counterturn.envs.core.errors import InputError, require

INSTALL = (
    "Install it with: python3.11 -m venv webarena-venv && webarena-venv/bin/pip install browsergym-webarena==0.14.3. "
    "Then set env.python=webarena-venv/bin/python."
)
MEMBERS = {
    "browsergym.core.env": "BrowserEnv",
    "browsergym.core.task": "AbstractBrowserTask",
    "browsergym.core.action": "functions",
    "browsergym.utils.obs": "flatten_axtree_to_str",
    "browsergym.webarena.task": "GenericWebArenaTask",
    "browsergym.webarena.instance": "WebArenaInstance",
    "playwright.sync_api": "sync_playwright",
}

driver: ContextVar[Any] = ContextVar("driver")
"""Holds this thread's Playwright. BrowserGym keeps one for the process, which only its first thread can use."""
_lock = threading.Lock()
_loaded: list[tuple[Sites, SimpleNamespace]] = []


class Transcript:
    """Replaces BrowserGym's chat window, which is a second browser that would render the policy's answer as HTML."""

    def __init__(self, **_: Any) -> None:
        self.messages: list[dict[str, str]] = []

    def add_message(self, role: str, msg: str) -> None:
        """Records a message in the form that BrowserGym's task reads."""
        self.messages.append({"role": role, "message": msg})

    def close(self) -> None:
        """Forgets the messages."""
        self.messages.clear()


def source() -> Path:
    """Returns the folder of the `webarena` package, which holds the tasks, without importing it."""
    found = importlib.util.find_spec("browsergym") and importlib.util.find_spec("browsergym.webarena")
    spec = importlib.util.find_spec("webarena") if found else None
    if not (spec and spec.submodule_search_locations):
        raise InputError(f"{sys.executable} does not have BrowserGym's WebArena. {INSTALL}")
    return Path(next(iter(spec.submodule_search_locations)))


def require_tokenizer() -> None:
    """Raises `InputError` with the download command unless NLTK's tokenizer data is installed."""
    try:
        importlib.import_module("nltk").data.find("tokenizers/punkt_tab")
    except LookupError:
        raise InputError(
            f"Some of the tasks are scored with NLTK's tokenizer. Get it with: {sys.executable} -m nltk.downloader "
            "punkt_tab"
        ) from None


def load(sites: Sites) -> SimpleNamespace:
    """Imports the packages, and returns their members that `MEMBERS` lists.

    They fix the sites' URLs at import, so a process can have only one set. Another raises `InputError`.
    """
    with _lock:
        if not _loaded:
            _loaded.append((sites, _import(sites)))
    require(_loaded[0][0].urls == sites.urls, "This process has WebArena with other sites. Set env.python.")
    return _loaded[0][1]


def _import(sites: Sites) -> SimpleNamespace:
    require("webarena" not in sys.modules, "Something else in this process has imported webarena. Set env.python.")
    for name in (*NAMES, "homepage"):
        os.environ[name.upper()] = os.environ[f"WA_{name.upper()}"] = sites.urls.get(name, "about:blank")
    warnings.filterwarnings("ignore", "PEP 484 type hint .* deprecated by PEP 585")
    # This package's `__init__`, which downloads NLTK's data, is not run.
    spec = importlib.util.find_spec("browsergym.webarena")
    assert spec is not None
    client = ModuleType("webarena.llms.providers.openai_utils")
    vars(client).update(generate_from_openai_chat_completion=scoring.ask_judge)
    sys.modules.update({spec.name: importlib.util.module_from_spec(spec), client.__name__: client})
    members = {name: getattr(importlib.import_module(path), name) for path, name in MEMBERS.items()}
    vars(sys.modules["browsergym.core.env"]).update(Chat=Transcript, _get_global_playwright=driver.get)
    scoring.guard(importlib.import_module("webarena.evaluation_harness.evaluators"))
    return SimpleNamespace(**members)

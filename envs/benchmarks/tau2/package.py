"""Finds and imports the upstream package, with a function of ours in place of its LLM client.

The client, litellm, is never imported. It is most of the package's start time and memory, and what reaches outside.
"""

import importlib
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from counterturn.envs.core.errors import InputError, require

INSTALL = (
    "Install it with: git clone --branch v1.0.1 https://github.com/sierra-research/tau2-bench && "
    "python3.12 -m venv tau2-venv && tau2-venv/bin/pip install -e tau2-bench. "
    "Then set env.python=tau2-venv/bin/python. PyPI's tau2 is another package."
)
NAMES = {
    "agent.llm_agent": ["LLMAgent"],
    "data_model.message": ["AssistantMessage", "ToolCall"],
    "data_model.simulation": ["SimulationRun"],
    "data_model.tasks": ["Task"],
    "evaluator.evaluator": ["EvaluationType", "evaluate_simulation"],
    "evaluator.evaluator_nl_assertions": ["NLAssertionsEvaluator"],
    "orchestrator.orchestrator": ["Orchestrator"],
    "registry": ["registry"],
    "user.user_simulator": ["UserSimulator"],
}

Generate = Callable[[list[Any]], Any]
"""Maps the package's messages to its `AssistantMessage`."""

_generate: ContextVar[Generate] = ContextVar("generate")
_lock = threading.Lock()
_loaded: dict[Path, SimpleNamespace] = {}


def source() -> Path:
    """Returns the package's folder without importing it, or raises `InputError` if it is not installed."""
    spec = importlib.util.find_spec("tau2")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder is None or not (folder / "orchestrator" / "modes.py").exists():
        raise InputError(f"{sys.executable} does not have τ²-bench 1.0. {INSTALL}")
    return folder


def default_data() -> Path:
    """Returns the data folder that the package itself would use."""
    return Path(os.environ.get("TAU2_DATA_DIR") or source().parents[1] / "data")


def load(data: Path) -> SimpleNamespace:
    """Imports the package, and returns its members that `NAMES` lists.

    The package fixes its data folder at import, so a process can have only one. Another `data` raises `InputError`.
    """
    with _lock:
        if not _loaded:
            _loaded[data] = _import(data)
    require(
        data in _loaded, f"This process has τ²-bench's data from {next(iter(_loaded))}. For {data}, set env.python."
    )
    return _loaded[data]


@contextmanager
def answered_by(generate: Generate) -> Iterator[None]:
    """Sends the LLM calls that the package makes in this block, on this thread, to `generate`.

    Outside one, a call raises.
    """
    token = _generate.set(generate)
    try:
        yield
    finally:
        _generate.reset(token)


def _import(data: Path) -> SimpleNamespace:
    spec = importlib.util.find_spec("tau2")
    assert spec is not None
    require(
        "tau2" not in sys.modules or _CLIENT is sys.modules.get(_CLIENT.__name__),
        "Something else in this process has imported tau2, with its own LLM client. Set env.python.",
    )
    importlib.import_module("loguru").logger.disable("tau2")
    # A policy's arguments of the wrong type reach the databases.
    warnings.filterwarnings("ignore", "Pydantic serializer warnings")
    # The package's `__init__`, which imports its batch runner and a web server, is not run.
    sys.modules.update({"tau2": importlib.util.module_from_spec(spec), _CLIENT.__name__: _CLIENT})
    with _data_folder(data), _without_pandas():
        modules = {path: importlib.import_module(f"tau2.{path}") for path in NAMES}
    return SimpleNamespace(**{name: getattr(modules[path], name) for path, names in NAMES.items() for name in names})


@contextmanager
def _data_folder(data: Path) -> Iterator[None]:
    before, os.environ["TAU2_DATA_DIR"] = os.environ.get("TAU2_DATA_DIR"), str(data)
    try:
        yield
    finally:
        del os.environ["TAU2_DATA_DIR"]
        os.environ.update({} if before is None else {"TAU2_DATA_DIR": before})


@contextmanager
def _without_pandas() -> Iterator[None]:
    """Replaces pandas with a stub during the import, since only the package's tables of results need it.

    If numpy is already loaded, other code in the process might need pandas, and nothing is replaced.
    """
    if "numpy" in sys.modules:
        yield
        return
    sys.modules["pandas"] = _module("pandas", DataFrame=object)
    try:
        yield
    finally:
        del sys.modules["pandas"]


def _module(name: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members)
    return module


def _route(model: str, messages: list[Any], **_: Any) -> Any:
    return _generate.get()(messages)


_CLIENT = _module("tau2.utils.llm_utils", generate=_route, get_cost=lambda _: (None, None))

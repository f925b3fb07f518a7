"""Finds the class that a recipe names: a built-in, `module:Class` or `file.py:Class`."""

import copy
import importlib
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.hosting.user_code import call_from, current_folder, import_file, import_module

AGENT = "agent"
PROMPTS = "prompts"
ENVIRONMENTS = {
    AGENT: "counterturn.envs.agent.game:Agent",
    "akinator": "counterturn.envs.benchmarks.akinator.game:Akinator",
    "alfworld": "counterturn.envs.benchmarks.alfworld.game:AlfWorld",
    "colbench": "counterturn.envs.benchmarks.colbench.game:ColBench",
    "gymnasium": "counterturn.envs.adapters.gymnasium:Gymnasium",
    "interview": "counterturn.envs.benchmarks.interview.game:Interview",
    "longqa": "counterturn.envs.benchmarks.longqa.game:LongQA",
    "openenv": "counterturn.envs.adapters.openenv:OpenEnv",
    PROMPTS: "counterturn.envs.prompts.game:Prompts",
    "research": "counterturn.envs.benchmarks.research.game:Research",
    "returns": "counterturn.envs.benchmarks.returns.game:Returns",
    "scienceworld": "counterturn.envs.benchmarks.scienceworld.game:ScienceWorld",
    "tau2": "counterturn.envs.benchmarks.tau2.adapter:Tau2",
    "toolbench": "counterturn.envs.benchmarks.toolbench.game:ToolBench",
    "twenty-questions": "counterturn.envs.benchmarks.twenty_questions.game:TwentyQuestions",
    "usergym": "counterturn.envs.benchmarks.usergym.adapter:UserGym",
    "verifiers": "counterturn.envs.adapters.verifiers:Verifiers",
    "webarena": "counterturn.envs.benchmarks.webarena.game:WebArena",
    "webshop": "counterturn.envs.benchmarks.webshop.game:WebShop",
}


@dataclass(frozen=True)
class Plugin:
    """Names a class and holds its keys. It can travel between processes, which a class from a user's file cannot."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    python: str = ""
    """The interpreter of an environment that lives in a subprocess."""

    def build(self, built_in: Mapping[str, str], kind: type) -> Any:
        """Returns a new instance of the class, which must be a subclass of `kind`, with a copy of the keys."""
        return find_class(self.name, built_in, kind)(**copy.deepcopy(self.options))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the keys apart, since one may be of a class in the user's file, which must be imported first."""
        return _unpickle, (self.name, pickle.dumps(self.options), self.python)


def _unpickle(name: str, options: bytes, python: str) -> Plugin:
    source = name.rpartition(":")[0]
    if python or not source:
        return Plugin(name, pickle.loads(options), python)
    folder = current_folder()
    if source.endswith(".py"):
        import_file(path := Path(source).resolve())
        folder = path.parent
    return Plugin(name, call_from(folder, pickle.loads, options), python)


def find_class(name: str, built_in: Mapping[str, str], kind: type) -> type[Any]:
    """Returns the subclass of `kind` that a recipe names, and imports the user's file for it if needed."""
    source, _, attribute = built_in.get(name, name).rpartition(":")
    noun = kind.__name__.lower()
    require(source, f"Unknown {noun} {name!r}. {suggest(name, built_in)} Your own is named FILE.py:Class.")
    try:
        module = _import(source)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise InputError(f"Cannot load the {noun} {name}: {error}") from error
    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, kind)):
        raise InputError(f"{source} has no subclass of {kind.__name__} named {attribute}.")
    return found


def _import(source: str) -> ModuleType:
    if source.endswith(".py"):
        return import_file(Path(source).resolve())
    return (
        importlib.import_module(source)
        if source.startswith("counterturn.")
        else import_module(source, current_folder())
    )

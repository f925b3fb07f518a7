"""Finds the class that a recipe names: a built-in, `module:Class` or `file.py:Class`."""

import copy
import importlib
import importlib.util
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from counterturn.envs.errors import InputError, require, suggest
from counterturn.envs.protocol import Environment
from counterturn.envs.seeds import derive_seed

AGENT = "agent"
ENVIRONMENTS = {
    AGENT: "counterturn.envs.agent.game:Agent",
    "akinator": "counterturn.envs.akinator.game:Akinator",
    "alfworld": "counterturn.envs.alfworld.game:AlfWorld",
    "colbench": "counterturn.envs.colbench.game:ColBench",
    "gymnasium": "counterturn.envs.adapters.gymnasium:Gymnasium",
    "longqa": "counterturn.envs.longqa.game:LongQA",
    "openenv": "counterturn.envs.adapters.openenv:OpenEnv",
    "research": "counterturn.envs.research.game:Research",
    "scienceworld": "counterturn.envs.scienceworld.game:ScienceWorld",
    "tau2": "counterturn.envs.tau2.adapter:Tau2",
    "toolbench": "counterturn.envs.toolbench.game:ToolBench",
    "usergym": "counterturn.envs.usergym.adapter:UserGym",
    "verifiers": "counterturn.envs.adapters.verifiers:Verifiers",
    "webarena": "counterturn.envs.webarena.game:WebArena",
    "webshop": "counterturn.envs.webshop.game:WebShop",
}


@dataclass(frozen=True)
class Plugin:
    """A class by name, with its keys. It travels between processes, as a class from a user's file could not."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    python: str = ""
    """The interpreter of an environment that lives in a subprocess."""

    def build(self, built_in: Mapping[str, str], kind: type) -> Any:
        return find_class(self.name, built_in, kind)(**copy.deepcopy(self.options))

    def __reduce__(self) -> tuple[Any, ...]:
        """A key's value may be of a class in the user's file, which the other process must import first."""
        return _arrived, (self.name, pickle.dumps(self.options), self.python)


def _arrived(name: str, options: bytes, python: str) -> Plugin:
    if not python and (source := name.rpartition(":")[0]).endswith(".py"):
        import_file(Path(source).resolve())
    return Plugin(name, pickle.loads(options), python)


def build_environment(plugin: Plugin) -> Environment:
    require(plugin.name, f"The recipe has no env.name. Choose from: {', '.join(ENVIRONMENTS)}, or FILE.py:Class.")
    if plugin.python:
        from counterturn.envs.remote import Remote  # Here, since the other interpreter may lack what it imports.

        return Remote(plugin.python, plugin.name, plugin.options)
    environment: Environment = plugin.build(ENVIRONMENTS, Environment)
    return environment


def find_class(name: str, built_in: Mapping[str, str], kind: type) -> type[Any]:
    source, _, attribute = built_in.get(name, name).rpartition(":")
    noun = kind.__name__.lower()
    require(source, f"Unknown {noun} {name!r}. {suggest(name, built_in)} Your own is named FILE.py:Class.")
    if not source.endswith(".py") and not source.startswith("counterturn."):
        _import_from(Path.cwd())
    try:
        module = import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise InputError(f"Cannot load the {noun} {name}: {error}") from error
    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, kind)):
        raise InputError(f"{source} has no subclass of {kind.__name__} named {attribute}.")
    return found


def import_file(path: Path) -> ModuleType:
    name = f"counterturn_user_{derive_seed(str(path)):x}"
    if name not in sys.modules:
        _import_from(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_from(folder: Path) -> None:
    """A user's code finds the modules beside it. They come last, so that none hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

"""Imports a user's files, and lets each of them import the modules in its own folder.

The folder never goes on `sys.path`, where its `alfworld.py` or `datasets.py` would pass for an installed package, and
its `helpers.py` for that of another folder. Each folder is a package of its own under `counterturn_user_code`, and the
`import` statements in its files are redirected into that package.
"""

import builtins
import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TypeVar

from counterturn.envs.core.seeds import derive_seed

T = TypeVar("T")

ROOT = "counterturn_user_code"
CURRENT = "counterturn_current_folder="
"""Begins the entry of a Ray actor's `sys.path` that names the driver's current folder, without making it importable."""


def current_folder() -> Path:
    """Returns the folder in which the user gave the command. An actor on another node has a different one itself."""
    named = (Path(entry.removeprefix(CURRENT)) for entry in map(str, sys.path) if entry.startswith(CURRENT))
    return next(named, None) or Path.cwd()


def import_file(path: Path) -> ModuleType:
    """Imports the file at an absolute path, once in each process."""
    package = _package(path.parent)
    by_stem = "." not in path.stem and PathFinder.find_spec(path.stem, [str(path.parent)])
    stem = path.stem if by_stem and by_stem.origin == str(path) else f"file_{derive_seed(path.name):x}"
    if (name := f"{package}.{stem}") not in sys.modules:
        loader = _Loader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_module(name: str, folder: Path) -> ModuleType:
    """Imports a module as a user's file in `folder` would: an installed one, or else the folder's own."""
    package = _package(folder)
    return _import_local(package, name) if _is_local(package, name) else importlib.import_module(name)


def call_from(folder: Path, function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """Calls a function that imports by name, such as `pickle.loads`, as a user's file in `folder` would."""
    package = _package(folder)  # noqa: F841  # `_requester` reads it from this frame.
    return function(*arguments, **options)


def _package(folder: Path) -> str:
    """Returns the name of the package that stands for a folder, which is the same in every process."""
    package = f"{ROOT}.folder_{derive_seed(str(folder)):x}"
    if package not in sys.modules:
        for name, module in list(sys.modules.items()):
            if isinstance(getattr(module, "__dict__", {}).get("__loader__"), _Loader) and not name.startswith(ROOT):
                del sys.modules[name]  # `_Alias` put it under its plain name, which the new folder may use too.
    for name, locations in ((ROOT, []), (package, [str(folder)])):
        if name not in sys.modules:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = locations
            sys.modules[name] = importlib.util.module_from_spec(spec)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # `multiprocessing` hands `sys.path` to the processes that it spawns, which rebuild the package from these entries.
    sys.path += [
        entry for entry in (str(Path(__file__).with_name("spawned")), f"{package}={folder}") if entry not in sys.path
    ]
    return package


def _package_of(name: str) -> str:
    """Returns the folder's package for the full name of a user's module, and an empty string for any other name."""
    return ".".join(name.split(".")[:2]) if name.startswith(f"{ROOT}.") else ""


def _is_local(package: str, name: str) -> bool:
    """Says whether a plain name means a module in the package's folder, and not one that Python finds by itself."""
    top = name.partition(".")[0]
    local = PathFinder.find_spec(top, sys.modules[package].__path__)
    if not local or top in sys.stdlib_module_names or top in ("__main__", "counterturn"):
        return False
    if top in sys.modules:
        other = getattr(sys.modules[top], "__spec__", None)
    else:
        found = (finder.find_spec(top, None) for finder in sys.meta_path if finder is not _FINDER)
        other = next(filter(None, found), None)
    if not other or _package_of(other.name):
        return True
    if _location(other) == _location(local):  # The user has put the folder on `sys.path`.
        return False
    return not ({"site-packages", "dist-packages"} & set(_location(other).parts) or top in _installed_names())


def _location(spec: ModuleSpec) -> Path:
    return Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()


@functools.cache
def _installed_names() -> set[str]:
    return set(importlib.metadata.packages_distributions())


def _import_local(package: str, name: str, members: Sequence[str] = ()) -> ModuleType:
    try:
        builtins.__import__(f"{package}.{name}", fromlist=members)
    except ModuleNotFoundError as error:
        error.msg = error.msg.replace(f"{package}.", "")
        raise
    return sys.modules[f"{package}.{name}"]


def _redirected_import(
    importer: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """Serves as `__import__` in the user's module `importer`.

    A file that is named after a package gets that package, and not itself.
    """
    package = _package_of(importer)
    top = name.partition(".")[0]
    itself = importer == f"{package}.{top}" and not hasattr(sys.modules.get(importer), "__path__")
    if level or itself or package not in sys.modules or not _is_local(package, name):
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = _import_local(package, name, fromlist or ())
    if fromlist == []:  # Only C code, such as `pickle`, passes this. It then reads `sys.modules` for the result.
        sys.modules[name] = module
    return module if fromlist else sys.modules[f"{package}.{top}"]


class _Loader(SourceFileLoader):
    """Runs a user's source file with its own `__import__`."""

    def exec_module(self, module: ModuleType) -> None:
        # A module at the top of its folder is in no package, as far as the user's code can tell.
        module.__package__ = "" if module.__package__ == _package_of(self.name) else module.__package__
        redirected = functools.partial(_redirected_import, self.name)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected}
        super().exec_module(module)


class _Alias(importlib.abc.Loader):
    """Answers a request for a plain name with the module that an `import` statement in the folder would give."""

    def __init__(self, package: str, name: str) -> None:
        self._package = package
        self._name = name

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = _import_local(self._package, self._name)


class _Finder(importlib.abc.MetaPathFinder):
    """Gives the users' modules their loader, and serves imports by name, such as `importlib.import_module`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if _package_of(name):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.origin)
            return spec
        package, wanted = _requester(sys._getframe(1))
        if (
            package not in sys.modules
            or not _is_local(package, name)
            or not PathFinder.find_spec(name, path or sys.modules[package].__path__)
        ):
            return None
        if name == wanted and not path:  # `import_module` returns it, so `sys.modules` need not hold the plain name.
            return ModuleSpec(f"{package}.{name} (alias)", _Alias(package, name))
        if wanted and any(_is_local(other, name) for other in _packages() if other != package):
            raise ImportError(f"Two of your folders hold {name}, so {wanted} needs an import statement.", name=name)
        return ModuleSpec(name, _Alias(package, name))


def _packages() -> list[str]:
    return [name for name in list(sys.modules) if name == _package_of(name)]


def _requester(frame: FrameType | None) -> tuple[str, str]:
    """Returns the package of the user's code that asks for a module, and the name that it gave `import_module`.

    A library that imports a name for the user, as `gymnasium.make` and `torch.load` do, counts as the user's code.
    One that looks for its own optional packages does not, and nor does Counterturn. The package is then empty.
    """
    wanted = ""
    by_name = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        code = frame.f_code
        if code is call_from.__code__:
            return frame.f_locals["package"], wanted
        if package := _package_of(module):
            return package, wanted
        if code is importlib.import_module.__code__:
            wanted = wanted or frame.f_locals["name"]
        by_name = by_name or bool(wanted) or code.co_name == "find_class"  # That of `pickle.Unpickler`.
        passes_on = by_name and code.co_name != "<module>" and not module.startswith("counterturn.")
        if not (passes_on or module.partition(".")[0] == "importlib"):
            break
        frame = frame.f_back
    return "", ""


_FINDER = _Finder()

"""Rebuilds the packages of `counterturn.envs.hosting.user_code` in a process that a user's code has spawned.

`multiprocessing` sends a function by the name of its module, and sends `sys.path` ahead of it. The process is the
user's own, and its interpreter may lack Counterturn, so the folders go on its `sys.path` as a script's folder does.
"""

import sys
from types import ModuleType

__path__: list[str] = []

for entry in list(sys.path):
    package, _, folder = entry.partition("=")
    if package.startswith(f"{__name__}."):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [folder]
        sys.path.append(folder)

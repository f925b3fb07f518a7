"""Importing this makes `counterturn` importable where it is not installed, as on a bare GPU image."""

import importlib.util
import sys
import types
from pathlib import Path

if "counterturn" not in sys.modules and not importlib.util.find_spec("counterturn"):
    sys.modules["counterturn"] = types.ModuleType("counterturn")
    sys.modules["counterturn"].__path__ = [str(Path(__file__).parents[2])]

"""Finds and imports the upstream packages."""

import importlib
import importlib.util
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

from counterturn.envs.benchmarks.usergym.client import client
from counterturn.envs.core.errors import InputError

IMPORTING = threading.Lock()
"""Serialises imports. Threads that import a package's modules in different orders can see them half initialised."""


def folder_of(gym: str) -> Path:
    """Returns the folder of the gym's package without importing it, or raises `InputError` if it is not installed."""
    spec = importlib.util.find_spec(f"{gym}gym")
    if spec is None or spec.origin is None:
        raise InputError(_missing(gym, f"{gym}gym"))
    return Path(spec.origin).parent


def load(gym: str, name: str) -> ModuleType:
    """Imports a module that a gym needs, or raises `InputError` with the gym's install command."""
    try:
        with IMPORTING:
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(_missing(gym, error.name or name)) from error


def reroute(prompts: ModuleType) -> None:
    """Gives the module that calls the LLM our client, under both names that gyms use, and a `print` that is silent."""
    vars(prompts).update(OpenAI=client, openai=SimpleNamespace(OpenAI=client), print=lambda *_, **__: None)


def _missing(gym: str, module: str) -> str:
    needs = {"search": " openai", "tau": " -e tau-bench"}.get(gym, "")
    clones = ["SalesforceAIResearch/UserRL", *(["sierra-research/tau-bench"] if gym == "tau" else [])]
    commands = [f"git clone https://github.com/{repository}" for repository in clones]
    commands.append(f"pip install -e UserRL/gyms/{gym.title()}Gym{needs}")
    return (
        f"The {gym} gym needs the package {module}. Install it with: {' && '.join(commands)}. "
        "If it is installed for another interpreter, set env.python."
    )

"""Holds the environment protocol, the episode record and the built-in environments. Start at `Environment`."""

from counterturn.envs.core.episode import Episode, Group, Turn
from counterturn.envs.core.errors import InputError, RunError
from counterturn.envs.core.llm import HelperLLM
from counterturn.envs.core.protocol import Constraint, Environment, Message, Split, Start, Step
from counterturn.envs.data.task_file import read_tasks

__all__ = [
    "Constraint",
    "Environment",
    "Episode",
    "Group",
    "HelperLLM",
    "InputError",
    "Message",
    "RunError",
    "Split",
    "Start",
    "Step",
    "Turn",
    "read_tasks",
]

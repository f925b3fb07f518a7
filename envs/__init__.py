"""The environment protocol, the episode record and the built-in environments."""

from counterturn.envs.episode import Episode, Group, Turn
from counterturn.envs.errors import InputError, RunError
from counterturn.envs.llm import HelperLLM
from counterturn.envs.protocol import Environment, Message, Split, Start, Step
from counterturn.envs.task_file import read_tasks

__all__ = [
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

"""Reads the prompt and the ground truth from a row, in the layouts of TRL and verl."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Message
from counterturn.envs.data.chat_formats import with_openai_role
from counterturn.envs.data.files import Record, parse_json
from counterturn.envs.data.records import is_empty
from counterturn.envs.data.task_file import Task, TaskFile
from counterturn.envs.data.transcripts import ROLES, TEXT_PARTS

ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
"""Where the ground truth is looked for, unless `env.answer` says."""
MEDIA = ("image", "images", "video", "videos", "audio")
AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
"""Matches a list of messages that a file holds as text, as CSV must."""
AS_JSON = " Write lists and objects as JSON, or save the table as JSON Lines or Parquet."
NO_MEDIA = "env.name=prompts shows text only, so this task needs an environment of your own."


def prompt_of(row: Record, column: str, where: str) -> str | list[Message]:
    """Returns a row's prompt, which is plain text or a list of messages with text contents."""
    for name in MEDIA:
        require(not row.get(name), f"{where} has something in its column {name}. {NO_MEDIA}")
    prompt = row[column]
    if isinstance(prompt, str) and AS_TEXT.match(prompt):
        prompt = parse_json(prompt, f"{where}: {column}", AS_JSON)
    if isinstance(prompt, str):
        return prompt
    require(
        prompt and isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt),
        f'{where}: {column} must be text, or a list of objects with "role" and "content", and is {prompt!r:.80}.',
    )
    messages = [_message(message, where) for message in prompt]
    require(
        messages[-1]["role"] != "assistant",
        f"{where}: {column} ends with an assistant's message. The policy writes a whole reply of its own, so remove "
        "that message, or name another column in env.prompt.",
    )
    return messages


def _message(found: Record, where: str) -> Message:
    message = with_openai_role({key: value for key, value in found.items() if value is not None}, where)
    role, content = message.get("role"), message.get("content", "" if "tool_calls" in message else None)
    require(role in ROLES, f"{where} has a message whose role is {role!r:.40}, and none of {', '.join(ROLES)}.")
    if isinstance(content, list):
        are_text = all(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content)
        require(are_text, f"{where} has a message with a part that is not text. {NO_MEDIA}")
        content = "".join(part.get("text") or "" for part in content)
    require(isinstance(content, str), f"{where} has a message whose content is not text.")
    return message | {"content": content}


def object_in(row: Record, column: str) -> Record:
    """Returns a column that holds an object, perhaps as JSON text. It is empty if the row has none."""
    value = row.get(column)
    if isinstance(value, str) and not is_empty(value):
        value = parse_json(value, f"The column {column}", AS_JSON)
    if not (is_empty(value) or isinstance(value, dict)):
        raise InputError(f"The column {column} must hold objects, and holds {value!r:.80}.")
    return value if isinstance(value, dict) else {}


def value_in(row: Record, name: str) -> Any:
    """Returns a column's value, or with `COLUMN.FIELD` a field of its object. It is None if the row has none."""
    column, dot, field = name.partition(".")
    return row.get(name) if name in row or not dot else value_in(Task(object_in(row, column)), field)


def answer_column(rows: TaskFile, names: Iterable[str]) -> str:
    """Returns the first of these names that any row fills, or empty text."""
    return next((name for name in names if any(map(partial(_is_filled, rows, name), range(len(rows))))), "")


def _is_filled(rows: TaskFile, name: str, task: int) -> bool:
    return value_in(rows[task], name) is not None

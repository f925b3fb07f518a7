"""Reads conversations that were held elsewhere, from JSON Lines or a JSON list."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.episode import Episode, Turn
from counterturn.envs.errors import InputError, require
from counterturn.envs.files import Record, json_objects, parse_json, require_whole_characters
from counterturn.envs.protocol import Message
from counterturn.envs.records import column_key, is_empty

ROLES = ("system", "developer", "user", "assistant", "tool")
FIELDS = ("messages", "tools", "group", "reward", "gold_answer")
MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "name")
TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Transcript:
    where: str
    """The file and line, for messages."""
    group: str
    episode: Episode
    """Its turns have messages, and no token ids yet."""


def read_transcripts(path: Path, *, scored: bool, for_policy: bool = True) -> list[Transcript]:
    """Each line in order. With `scored` it needs `group` and `reward`, and `for_policy` a prompt and a turn."""
    transcripts = []
    for where, found in json_objects(path):
        if all(map(is_empty, found.values())):
            continue
        record = _filled(found, FIELDS)
        episode = _episode(record, where)
        if for_policy:
            require(episode.turns, f"{where} has no assistant message.")
            require(episode.prompt, f"{where} starts with an assistant message. Put a system or user one before it.")
        if scored:
            group, reward = record.get("group"), record.get("reward")
            named = isinstance(group, str | int) and not is_empty(group)
            require(named, f'{where} needs a "group": a name that episodes of one task share.')
            if not (isinstance(reward, int | float) and abs(reward) < 1e30):
                raise InputError(f'{where} needs a "reward" that is a finite number, and has {reward!r:.60}.')
            episode.reward = float(reward)
        transcripts.append(Transcript(where, str(record.get("group")).strip(), episode))
    require(transcripts, f"{path} holds no transcripts.")
    return transcripts


def _filled(record: Record, names: tuple[str, ...]) -> Record:
    """A table's export gives each record the fields of all, with nulls, which a chat template would write out."""
    ours = {column_key(name): name for name in names}
    return {ours.get(column_key(name), name): value for name, value in record.items() if value is not None}


def _episode(record: Record, where: str) -> Episode:
    messages, tools = record.get("messages"), record.get("tools") or []
    if not isinstance(messages, list):
        raise InputError(f'{where} needs "messages", a list of objects with "role" and "content".')
    require(_is_list_of_objects(tools), f'{where}: "tools" must be a list of JSON schemas.')
    require(isinstance(gold := record.get("gold_answer") or "", str), f'{where}: "gold_answer" must be text.')
    require_whole_characters([tools, gold, record.get("group")], where)
    episode = Episode(prompt=[], tools=tools, rerendered=True, gold_answer=gold)
    for number, raw in enumerate(messages, 1):
        message = _message(raw, f"{where}, message {number}")
        if message["role"] == "assistant":
            episode.turns.append(Turn(message=message))
        else:
            (episode.turns[-1].observation if episode.turns else episode.prompt).append(message)
    return episode


def _message(raw: Any, where: str) -> Message:
    require(isinstance(raw, dict), f'{where} must be an object with "role" and "content".')
    message = _filled(raw, MESSAGE_FIELDS)
    role, content, calls = message.get("role"), message.get("content"), message.pop("tool_calls", None)
    role = role.strip().lower() if isinstance(role, str) else role
    require(role in ROLES, f'{where} has the "role" {role!r:.60}. Choose from: {", ".join(ROLES)}.')
    require("function_call" not in message, f'{where} has the older "function_call". Write it as "tool_calls".')
    if isinstance(content, list):
        content = "".join(_text_of(part, where) for part in content)
    require(isinstance(content, str) or (content is None and calls), f'{where} needs "content" that is text.')
    # Open models' templates know no "developer", and some drop such a message without a word.
    message |= {"role": "system" if role == "developer" else role, "content": content or ""}
    if calls:
        require(_is_list_of_objects(calls), f'{where}: "tool_calls" must be a list of objects.')
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    require_whole_characters(message, where)
    return message


def _text_of(part: Any, where: str) -> str:
    kind, text = (part.get("type", "text"), part.get("text")) if isinstance(part, dict) else ("text", part)
    require(kind in TEXT_PARTS and isinstance(text, str), f"{where} has a part that is not text: {part!r:.60}.")
    return str(text)


def _tool_call(call: Record, where: str) -> Record:
    """OpenAI's logs hold the arguments as JSON text, and chat templates expect them as an object."""
    if "function" not in call and "arguments" in call:
        flat = {"name": call.get("name"), "arguments": call["arguments"]}
        call = ({"id": call["id"]} if "id" in call else {}) | {"type": "function", "function": flat}
    function = call.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f'{where}: a tool call needs a "function" with "name" and "arguments".')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"{where}: a tool call's arguments field")
    return call | {"function": function | {"arguments": arguments}}


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)

"""Reads conversations that were held elsewhere, from any table or data set."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterturn.envs.core.episode import Episode, Turn
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.protocol import Message
from counterturn.envs.data.chat_formats import decoded, filled, messages_of, with_openai_role
from counterturn.envs.data.data_sets import format_of
from counterturn.envs.data.files import Record, parse_json, require_whole_characters
from counterturn.envs.data.null_padding import are_padded, unpadded_arguments, unpadded_schemas, without_nulls
from counterturn.envs.data.records import SEPARATED, DataSet, is_empty
from counterturn.envs.data.splits import held_out_split

ROLES = ("system", "user", "assistant", "tool")
FIELDS = ("tools", "functions", "group", "reward", "gold_answer")
REASONING = ("reasoning_content", "reasoning", "thinking", "reasoning_text", "thought")
"""The names under which servers and data sets keep a message's reasoning."""
WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_weight")
"""The fields that are 0 or false on a message that must not be learned. torchtune's `masked` is true there."""
MESSAGE_FIELDS = (
    *("role", "content", "from", "value", "name", "tool_calls", "tool_call_id", "function_call"),
    *(*REASONING, "reasoning_details", *WEIGHTS, "masked"),
)
TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Transcript:
    """Holds one conversation of a file."""

    where: str
    """The file and line, for error messages."""
    group: str
    episode: Episode
    """The conversation. Its turns have messages, and no token ids yet."""


def read_transcripts(path: Path, *, scored: bool, for_policy: bool = True) -> list[Transcript]:
    """Returns a file's conversations in order. With `scored` each needs `group` and `reward`, and `for_policy` a turn.

    Without `scored` they are for learning from, so a data set's held-out split is left out, and `for_policy` so is a
    conversation in which no message is to be trained.
    """
    data = DataSet(path, default_format=".jsonl")
    is_csv = all(format_of(file) in SEPARATED for file in data.files)
    records = ((where, _with_number(record) if is_csv else record) for where, record in data)
    transcripts = [_transcript(record, where, scored, for_policy) for where, record in records]
    require(transcripts, f"{path} holds no transcripts.")
    if not scored and (held_out := held_out_split(data.splits)):
        transcripts = [
            transcript for transcript, split in zip(transcripts, data.splits, strict=True) if split == "train"
        ]
        require(transcripts, f"{path} has a {held_out} split and no train split. To learn from it, name its file.")
    if for_policy and not scored:
        transcripts = [transcript for transcript in transcripts if any(map(is_trained, transcript.episode.turns))]
        require(transcripts, f"Every assistant message of {path} has the weight 0, so there is nothing to learn.")
    return transcripts


def is_trained(turn: Turn) -> bool:
    """Returns whether a turn is in the loss mask of supervised training. One with the weight 0 is only context."""
    return turn.trained and bool(turn.message.get("weight", 1))


def _with_number(cells: Record) -> Record:
    """Returns a row of CSV, whose cells are all text, with its reward as a number if it is one."""
    record = filled(cells, FIELDS)
    with suppress(KeyError, ValueError):
        record["reward"] = float(record["reward"])
    return record


def _transcript(found: Record, where: str, scored: bool, for_policy: bool) -> Transcript:
    record = filled(found, FIELDS)
    episode = _episode(record, where)
    group = record.get("group")
    reward = record.get("reward")
    require(
        episode.turns or not for_policy, f"{where} has no assistant message that follows a message of another role."
    )
    if scored:
        named = isinstance(group, str | int) and not is_empty(group)
        require(named, f'{where} needs a "group": a name that episodes of one task share.')
        if not (isinstance(reward, int | float) and abs(reward) < 1e30):
            raise InputError(f'{where} needs a "reward" that is a finite number, and has {reward!r:.60}.')
        episode.reward = float(reward)
    return Transcript(where, str(group).strip(), episode)


def _episode(record: Record, where: str) -> Episode:
    messages = messages_of(record, where)
    tools = _tools(record, where)
    require(isinstance(gold := record.get("gold_answer") or "", str), f'{where}: "gold_answer" must be text.')
    require_whole_characters([tools, gold, record.get("group")], where)
    functions = (tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools)
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    padded = are_padded(messages)
    episode = Episode(prompt=[], tools=tools, rerendered=True, gold_answer=gold)
    asked = False
    for number, raw in enumerate(messages, 1):
        message = _message(raw, f"{where}, message {number}", schemas, padded)
        asked = asked or message["role"] != "assistant"
        if message["role"] == "assistant" and asked:  # A greeting that nothing comes before is part of the prompt.
            episode.turns.append(Turn(message=message))
        else:
            message.pop("weight", None)
            (episode.turns[-1].observation if episode.turns else episode.prompt).append(message)
    return episode


def _tools(record: Record, where: str) -> list[Record]:
    """Returns a record's tool schemas, without Arrow's padding. Schemas that are held as JSON text have none."""
    given = record.get("tools") or record.get("functions") or []
    here = f'{where}: "tools"'
    tools = decoded(given, here)
    tools = [decoded(tool, here) for tool in tools] if isinstance(tools, list) else tools
    require(_is_list_of_objects(tools), f"{here} must be a list of JSON schemas.")
    return unpadded_schemas(tools) if tools == given else list(tools)


def _message(raw: Any, where: str, schemas: Record, padded: bool) -> Message:
    require(isinstance(raw, dict), f'{where} must be an object with "role" and "content".')
    message = with_openai_role(filled(raw, MESSAGE_FIELDS), where)
    role, content = message.get("role"), message.get("content")
    require(role in ROLES, f'{where} has the "role" {role!r:.60}. Choose from: {", ".join(ROLES)}.')
    older = message.pop("function_call", None)
    calls = decoded(message.pop("tool_calls", None) or (older and [older]), f'{where}: "tool_calls"')
    reasoning = _take_reasoning(message, where)
    weight = _take_weight(message, where)
    if isinstance(content, list):
        content = "".join(_text_of(part, where) for part in content if not _is_reasoning(part))
    require(
        isinstance(content, str) or (content is None and (calls or reasoning)), f'{where} needs "content" that is text.'
    )
    message["content"] = content or ""
    if reasoning:
        message["reasoning_content"] = reasoning
    if not weight:
        message["weight"] = 0
    if calls:
        require(isinstance(calls, list), f'{where}: "tool_calls" must be a list of objects.')
        message["tool_calls"] = [_tool_call(call, where, schemas, padded) for call in calls]
    require_whole_characters(message, where)
    return message


def _take_reasoning(message: Record, where: str) -> str:
    """Removes a message's fields of reasoning, and returns the first that is filled, or else its parts of reasoning."""
    named = [value for name in REASONING if (value := message.pop(name, None))]
    require(all(isinstance(text, str) for text in named), f"{where} has reasoning that is not text.")
    lists = (message.get("content"), message.pop("reasoning_details", None))
    parts = [part for field in lists if isinstance(field, list) for part in field if _is_reasoning(part)]
    texts = (part.get("thinking") or part.get("reasoning") or part.get("text") or "" for part in parts)
    pieces = (piece for text in texts for piece in (text if isinstance(text, list) else [text]))
    return named[0] if named else "".join(_text_of(piece, where) for piece in pieces)


def _take_weight(message: Record, where: str) -> bool:
    """Removes a message's marks for training, and returns whether it is to be trained."""
    marks = {name: message.pop(name) for name in (*WEIGHTS, "masked") if name in message}
    for name, mark in marks.items():
        require(mark in (0, 1), f'{where} has the "{name}" {mark!r:.60}. Give 0 or 1: a message is trained or not.')
    return all(mark == (name != "masked") for name, mark in marks.items())


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")).startswith(("thinking", "reasoning"))


def _text_of(part: Any, where: str) -> str:
    kind, text = (part.get("type") or "text", part.get("text")) if isinstance(part, dict) else ("text", part)
    require(kind in TEXT_PARTS and isinstance(text, str), f"{where} has a part that is not text: {part!r:.60}.")
    return str(text)


def _tool_call(given: Any, where: str, schemas: Record, padded: bool) -> Record:
    """Returns a tool call in OpenAI's shape, but with its arguments as an object, which chat templates expect."""
    call = decoded(given, f"{where}: a tool call")
    require(isinstance(call, dict), f'{where}: "tool_calls" must be a list of objects.')
    if call.get("function") is None and "arguments" in call:
        flat = {"name": call.get("name"), "arguments": call["arguments"]}
        call = {"id": call.get("id"), "type": "function", "function": flat}
    function = call.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f'{where}: a tool call needs a "function" with "name" and "arguments".')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"{where}: a tool call's arguments field")
    elif type(given) is dict:
        arguments = unpadded_arguments(arguments, schemas.get(function["name"]), padded)
    plain: Record = without_nulls(call)
    return plain | {"function": plain["function"] | {"arguments": arguments}}


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)

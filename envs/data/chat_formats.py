"""Rewrites a record of ShareGPT, TRL, verl or Alpaca as a list of messages with OpenAI's roles."""

from typing import Any

from counterturn.envs.core.errors import InputError, require
from counterturn.envs.data.files import Record, parse_json
from counterturn.envs.data.records import column_key, is_empty

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
COMPLETIONS = ("completion", "response", "output", "solution", "answer")
FIELDS = (*CONVERSATIONS, *PROMPTS, *COMPLETIONS, "system", "history", "extra_info", "label")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
OTHER_ROLES = {
    "model": "assistant",
    "function": "tool",
    "ipython": "tool",
    "tool_response": "tool",
    "developer": "system",
}
"""Roles that open models' chat templates do not know. Some templates drop such a message silently."""


def filled(record: Record, names: tuple[str, ...]) -> Record:
    """Returns a record without its null fields, and with those of `names` in that spelling."""
    ours = {column_key(name): name for name in names}
    return {ours.get(column_key(name), name): value for name, value in record.items() if value is not None}


def decoded(value: Any, where: str) -> Any:
    """Parses a list or an object that a file holds as JSON text, as CSV must and the Hub's data sets often do."""
    return parse_json(value, where) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def messages_of(found: Record, where: str) -> list[Any]:
    """Returns a record's conversation, whose messages have not been checked."""
    record = {name: value for name, value in filled(found, FIELDS).items() if not is_empty(value)}
    if name := next(filter(record.__contains__, CONVERSATIONS), ""):
        messages = decoded(record[name], f'{where}: "{name}"')
        require(isinstance(messages, list), f'{where}: "{name}" must be a list of objects with "role" and "content".')
    else:
        messages = _prompt_and_completion(record, where)
    first = messages[0] if messages and isinstance(messages[0], dict) else {}
    if isinstance(record.get("system"), str) and "system" not in (first.get("role"), first.get("from")):
        return [{"role": "system", "content": record["system"]}, *messages]
    return list(messages)


def with_openai_role(message: Record, where: str) -> Record:
    """Returns a message with `role` and `content` in place of ShareGPT's `from` and `value`, and a usual role."""
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if not isinstance(role := message.get("role"), str):
        return message
    role = role.strip().lower()
    if role in ("function_call", "tool_call"):  # LLaMA-Factory and ms-swift write calls as a message of their own.
        calls = decoded(message.get("content"), where)
        calls = calls if isinstance(calls, list) else [calls]
        return message | {"role": "assistant", "content": "", "tool_calls": calls}
    return message | {"role": (SHAREGPT_ROLES | OTHER_ROLES).get(role, role)}


def _prompt_and_completion(record: Record, where: str) -> list[Any]:
    """Returns the messages of a record that has a prompt and a completion.

    As in TRL, only the completion is trained, and not one that is labelled false.
    """
    extra = record.get("extra_info")
    if isinstance(extra, dict) and record.keys().isdisjoint(COMPLETIONS):  # verl keeps the answer there.
        record = filled(extra, FIELDS) | record
    asked, answered = (next(filter(record.__contains__, names), "") for names in (PROMPTS, COMPLETIONS))
    if not (asked and answered):
        raise InputError(
            f'{where} needs "messages", a list of objects with "role" and "content", or else "conversations", '
            'or "prompt" and "completion".'
        )
    prompt, completion = record[asked], record[answered]
    if asked == "instruction" and "input" in record:
        prompt = f"{prompt}\n\n{record['input']}"
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": _text(prompt)}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": _text(completion)}]
    pairs = record.get("history", [])
    are_pairs = isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    require(are_pairs, f'{where}: "history" must be a list of pairs of a prompt and its reply.')
    history = [{"role": role, "content": pair[at]} for pair in pairs for at, role in enumerate(("user", "assistant"))]
    if record.get("label") is False:
        completion = list(map(_untrained, completion))
    return [*history, *map(_untrained, prompt), *completion]


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _untrained(message: Any) -> Any:
    return message | {"weight": 0} if isinstance(message, dict) else message

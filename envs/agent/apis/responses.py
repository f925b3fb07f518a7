"""Reads and answers OpenAI's Responses, and keeps the responses that a later call may refer to."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web

from counterturn.envs.agent.apis.api import Api, event_stream
from counterturn.envs.agent.apis.openai_options import read_format, read_tools
from counterturn.envs.agent.apis.reply import Reply
from counterturn.envs.agent.apis.request import Request, assistant_message, role_of, text_of, tool_call, tool_result
from counterturn.envs.agent.apis.response_events import events_of
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message

TEXTS = ("input_text", "output_text", "text")
ECHOED = ("instructions", "metadata", "previous_response_id", "text")
"""A response repeats these keys of its request."""


class Responses(Api):
    """Serves `responses` to one episode, and owns what `previous_response_id` and item references name."""

    title = "OpenAI's Responses"
    refused = ("background", "conversation", "prompt", "top_logprobs")
    ignored = ("temperature", "top_p", "max_output_tokens", "max_tool_calls", "context_management")

    def __init__(self) -> None:
        self._conversations: dict[str, list[Body]] = {}
        """Each stored response's input and output items, by its id."""
        self._items: dict[str, Body] = {}

    def _read(self, body: Body) -> Request:
        logprobs = "message.output_text.logprobs" in (body.get("include") or ())
        require(not logprobs, "The policy is served without logprobs.")
        instructions = text_of(body.get("instructions"))
        messages = [{"role": "system", "content": instructions}] if instructions else []
        messages += _messages(self._input(body))
        form = read_format((body.get("text") or {}).get("format"))
        return Request(messages, read_tools(body), form, [], body, "resp_")

    def _input(self, body: Body) -> list[Body]:
        """Returns all the items of a conversation: those of the previous response, and then the request's own."""
        given = body.get("input") or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else list(map(self._resolved, given))
        if not (previous := body.get("previous_response_id")):
            return items
        require(previous in self._conversations, f"This episode has stored no response {previous!r:.80}.")
        return self._conversations[previous] + items

    def _resolved(self, item: Body) -> Body:
        """Returns the stored item in place of a reference, or of reasoning that is sent back by its id alone."""
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "reasoning" and not item.get("content"):
            return self._items.get(item.get("id", ""), item)
        if kind != "item_reference":
            return item
        require(item["id"] in self._items, f"This episode has stored no item {item['id']!r:.80}.")
        return self._items[item["id"]]

    def _respond(self, request: Request, reply: Reply) -> web.Response:
        response = _response(request, reply)
        if request.body.get("store") is not False:
            self._store(response["id"], self._input(request.body) + response["output"])
        return event_stream(events_of(response)) if request.body.get("stream") else web.json_response(response)

    def _store(self, name: str, items: list[Body]) -> None:
        # Most agents send their whole history each time. Sharing it keeps the memory linear in the episode's length.
        for index, earlier in enumerate(next(reversed(self._conversations.values()), [])[: len(items)]):
            if items[index] == earlier:
                items[index] = earlier
        self._conversations[name] = items
        self._items |= {item["id"]: item for item in items if isinstance(item.get("id"), str)}


@dataclass
class _Earlier:
    """Collects the items of one earlier reply."""

    calls: list[Body]
    reasoning: str = ""
    text: str | None = None

    def takes(self, kind: str) -> bool:
        """Says whether an item of this kind belongs to the same reply, which has one reasoning and then one text."""
        return kind == "function_call" or (self.text is None and not (kind == "reasoning" and self.calls))


def _messages(items: list[Body]) -> list[Message]:
    """Converts items to chat messages. The items of a reply's reasoning, text and calls become one message."""
    found: list[Message | _Earlier] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            found.append(tool_result(item["call_id"], text_of(item["output"], TEXTS)))
        elif kind == "message" and role_of(item) != "assistant":
            found.append({"role": role_of(item), "content": text_of(item["content"], TEXTS)})
        else:
            if not (found and isinstance(reply := found[-1], _Earlier) and reply.takes(kind)):
                found.append(reply := _Earlier([]))
            _add(reply, kind, item)
    return [
        assistant_message(own.reasoning, own.text or "", own.calls) if isinstance(own, _Earlier) else own
        for own in found
    ]


def _add(reply: _Earlier, kind: str, item: Body) -> None:
    if kind == "message":
        reply.text = text_of(item["content"], TEXTS)
    elif kind == "reasoning":
        reply.reasoning += text_of(item.get("content") or item.get("summary"), ("reasoning_text", "summary_text"))
    elif kind == "function_call":
        reply.calls.append(tool_call(item["call_id"], item["name"], item["arguments"]))
    else:
        raise InputError(f"An input item of the type {kind!r:.60} is not served.")


def _response(request: Request, reply: Reply) -> Body:
    body = request.body
    cut = reply.end == "length"
    status = "incomplete" if cut else "completed"
    return {key: body.get(key) for key in ECHOED} | {
        "id": request.reply_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": reply.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": list(_output(reply, status, summarised=_asks_for_summary(body))),
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": reply.context_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.context_tokens + reply.tokens,
        },
    }


def _asks_for_summary(body: Body) -> bool:
    return isinstance(body.get("reasoning"), dict) and bool(body["reasoning"].get("summary"))


def _output(reply: Reply, status: str, summarised: bool) -> Iterator[Body]:
    if reply.reasoning:
        yield {
            "id": f"rs_{reply.name}",
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": reply.reasoning}] if summarised else [],
            "content": [{"type": "reasoning_text", "text": reply.reasoning}],
        }
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        yield {"id": f"msg_{reply.name}", "type": "message", "role": "assistant", "status": status, "content": [part]}
    for index, call in enumerate(reply.calls):
        yield {
            "id": f"fc_{reply.name}_{index}",
            "type": "function_call",
            "call_id": call["id"],
            "name": call["function"]["name"],
            "arguments": call["function"]["arguments"],
            "status": "completed",
        }

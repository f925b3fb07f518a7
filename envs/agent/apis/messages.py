"""Reads and answers Anthropic's Messages."""

import itertools
import json
from collections.abc import Iterator

from aiohttp import web

from counterturn.envs.agent.apis.api import OVERFLOW, Api, event_stream
from counterturn.envs.agent.apis.reply import Reply
from counterturn.envs.agent.apis.request import (
    Format,
    Request,
    ToolChoice,
    assistant_message,
    function_tool,
    role_of,
    text_of,
    tool_call,
    tool_result,
)
from counterturn.envs.core.errors import require
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.calls import CLOSE, OPEN, UNREADABLE

ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
STOP_REASONS = {"finished": "end_turn", "length": "max_tokens", "stop": "stop_sequence"}
SIGNATURE = "unsigned"
"""Some clients drop a thinking block whose signature is empty."""


class Messages(Api):
    """Serves `messages` to one episode, and owns its threads, which the SDK's tool runner uses by default.

    As with Anthropic's server, reasoning is returned only if the request turns on thinking.
    """

    title = "Anthropic's Messages"
    refused = ("mcp_servers", "container", "compaction")
    ignored = ("temperature", "top_p", "top_k", "max_tokens", "context_management")

    def __init__(self) -> None:
        self._threads: dict[str, Body] = {}
        """The `system`, `tools` and `messages` up to each reply of a thread, by the reply's id."""

    def refuse(self, message: str, status: int = 400) -> web.Response:
        kind = ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
        return web.json_response({"type": "error", "error": {"type": kind, "message": message}}, status=status)

    def overflow(self, message: str) -> web.Response:
        # Frameworks know this error by its first words, since Anthropic's has no code.
        message = f"prompt is too long: {message} ({OVERFLOW})"
        error = {"type": "invalid_request_error", "message": message, "code": OVERFLOW}
        return web.json_response({"type": "error", "error": error}, status=400)

    def _read(self, body: Body) -> Request:
        whole = self._with_thread(body)
        system = text_of(whole.get("system"))
        messages = [{"role": "system", "content": system}] if system else []
        messages += itertools.chain.from_iterable(map(_messages, whole["messages"]))
        prefilled = messages and messages[-1]["role"] == "assistant"
        require(not prefilled, "The policy cannot continue a reply that the agent began. End with a user's message.")
        given = (body.get("output_config") or {}).get("format") or body.get("output_format")
        form = Format(given["schema"]) if given else None
        return Request(messages, _tools(whole), form, body.get("stop_sequences") or [], body, "msg_")

    def _with_thread(self, body: Body) -> Body:
        """Returns a request that continues a thread as if it had sent the whole conversation."""
        if not (thread := body.get("thread")) or thread["type"] == "create":
            return body
        previous = thread["previous_message_id"]
        require(previous in self._threads, f"This episode has no thread with the message {previous!r:.80}.")
        held = self._threads[previous]
        return body | held | {"messages": held["messages"] + body["messages"]}

    def _respond(self, request: Request, reply: Reply) -> web.Response:
        thinking = request.body.get("thinking")
        content = _content(reply, thinks=isinstance(thinking, dict) and thinking.get("type") != "disabled")
        calls = content[-1]["type"] == "tool_use"
        message = {
            "id": request.reply_id,
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": content,
            "stop_reason": "tool_use" if calls and reply.end == "finished" else STOP_REASONS[reply.end],
            "stop_sequence": reply.stop,
            "usage": {"input_tokens": reply.context_tokens, "output_tokens": reply.tokens},
        }
        if request.body.get("thread"):
            whole = self._with_thread(request.body)
            messages = [*whole["messages"], {"role": "assistant", "content": content}]
            fixed = {key: whole.get(key) for key in ("system", "tools")}
            self._threads[request.reply_id] = fixed | {"messages": messages}
        return event_stream(_events(message)) if request.body.get("stream") else web.json_response(message)


def _tools(body: Body) -> ToolChoice:
    tools = []
    for tool in body.get("tools") or []:
        kind = tool.get("type") or "custom"
        require(kind == "custom", f"A tool must be a function with its own input_schema, unlike {kind!r:.60}.")
        tools.append(function_tool(tool, "input_schema"))
    choice = body.get("tool_choice") or {"type": "auto"}
    kind = choice["type"]
    require(kind in ("auto", "none", "any", "tool"), f"tool_choice is {kind!r:.60}, and not auto, none, any or tool.")
    return ToolChoice(
        [] if kind == "none" else tools,
        required=kind in ("any", "tool"),
        name=choice["name"] if kind == "tool" else "",
        parallel=not choice.get("disable_parallel_tool_use"),
    )


def _messages(given: Body) -> Iterator[Message]:
    """Converts a message to chat messages, among which each tool's result is one of its own."""
    role = role_of(given)
    blocks = given["content"]
    if not (isinstance(blocks, list) and blocks):
        yield {"role": role, "content": text_of(blocks)}
    elif role == "assistant":
        reasoning = "".join(block["thinking"] for block in blocks if block["type"] == "thinking")
        calls = [tool_call(own["id"], own["name"], own["input"]) for own in blocks if own["type"] == "tool_use"]
        said = [block for block in blocks if block["type"] not in ("thinking", "redacted_thinking", "tool_use")]
        yield assistant_message(reasoning, text_of(said), calls)
    else:
        for are_results, run in itertools.groupby(blocks, lambda block: block["type"] == "tool_result"):
            parts = list(run)
            yield from map(_result, parts) if are_results else [{"role": role, "content": text_of(parts)}]


def _result(block: Body) -> Message:
    text = text_of(block.get("content"))
    if block.get("is_error") and not text.lower().startswith("error"):  # Chat templates have no such flag.
        text = f"Error: {text}"
    return tool_result(block["tool_use_id"], text)


def _content(reply: Reply, thinks: bool) -> list[Body]:
    """Returns a reply's blocks. A call whose arguments are no JSON object stays text, as any malformed call does."""
    text = reply.text
    uses = []
    for call in reply.calls:
        function = call["function"]
        try:
            arguments = {**json.loads(function["arguments"] or "{}")}
        except UNREADABLE:
            text += f"{OPEN}{json.dumps(function)}{CLOSE}"
        else:
            uses.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments})
    blocks = []
    if thinks and reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE})
    if text or not uses:
        blocks.append({"type": "text", "text": text})
    return blocks + uses


def _events(message: Body) -> Iterator[Body]:
    """Yields the events from which a client builds the message. Each block's content comes in one delta."""
    end = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    begun: Body = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | dict.fromkeys(end) | begun}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            emptied: Body = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            emptied = {key: "" for key in block if key != "type"}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in emptied]
        yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": end, "usage": message["usage"]}
    yield {"type": "message_stop"}

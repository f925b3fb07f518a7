"""Serves OpenAI's chat completions on loopback, and writes the answers: a completion, a stream, or an error."""

import json
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message

LARGEST_REQUEST = 64 * 2**20
CUT = ("length", "content_filter")


async def listen(route: str, handler: Handler) -> tuple[web.AppRunner, str]:
    """Starts a server on loopback, and returns its runner, whose `cleanup` stops it, and its address.

    A handler is cancelled when its client disconnects.
    """
    application = web.Application(client_max_size=LARGEST_REQUEST)
    application.router.add_route("*", route, handler)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    return runner, f"http://127.0.0.1:{runner.addresses[0][1]}"


def completion(name: str, model: str, message: Message, reason: str, prompt_tokens: int, tokens: int) -> Body:
    """Returns the body of a chat completion.

    The finish reason is mapped to one of OpenAI's, since a strict client refuses the words of other servers.
    """
    message = {"refusal": None} | message
    if calls := message.get("tool_calls"):
        calls = [whole_call(call, f"call_{name}_{index}") for index, call in enumerate(calls)]
        message |= {"content": message["content"] or None, "tool_calls": calls}
    reason = reason if reason in CUT else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens},
    }


def whole_call(call: Body, identity: str) -> Body:
    """Returns a tool call as the protocol wants it, with an id and with its arguments as JSON text.

    An environment or another server may give no id, and the arguments as an object.
    """
    arguments = call["function"].get("arguments", {})
    function = call["function"] | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    return call | {"id": call.get("id") or identity, "type": "function", "function": function}


def respond(request: Body, response: Body) -> web.Response:
    """Returns a completion as an HTTP response, or as a stream that is sent all at once if the request asks for one.

    A stream's first chunk has only the role, since the client's accumulator reads neither content nor an end from it.
    """
    if not request.get("stream"):
        return web.json_response(response)
    (choice,) = response["choices"]
    message = choice["message"]
    texts = {key: message[key] for key in ("reasoning_content", "content") if message.get(key)}
    deltas = [{"role": "assistant", "content": message["content"] and ""}, *[texts] * bool(texts)]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(message.get("tool_calls") or ())]
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": choice["finish_reason"]})
    frame = response | {"object": "chat.completion.chunk"}
    chunks = [frame | {"choices": [{"index": 0, **part}], "usage": None} for part in choices]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append(frame | {"choices": []})
    events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
    return web.Response(text=events, content_type="text/event-stream")


def refuse(message: str, status: int, kind: str = "invalid_request_error", code: str | None = None) -> web.Response:
    """Returns an error response in OpenAI's format."""
    return web.json_response({"error": {"message": message, "type": kind, "param": None, "code": code}}, status=status)

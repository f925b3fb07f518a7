"""Reads and answers OpenAI's Chat Completions."""

from aiohttp import web

from counterturn.envs.agent.apis.api import Api
from counterturn.envs.agent.apis.openai_options import read_format, read_tools
from counterturn.envs.agent.apis.reply import Reply
from counterturn.envs.agent.apis.request import Request, assistant_message, role_of, text_of, tool_call
from counterturn.envs.core.errors import require
from counterturn.envs.core.llm import Body
from counterturn.envs.core.protocol import Message
from counterturn.envs.toolkit.completions import completion, respond


class ChatCompletions(Api):
    """Serves `chat/completions`. Reasoning goes in `reasoning_content`, as with the servers of open models."""

    title = "OpenAI's Chat Completions"
    refused = ("logprobs", "top_logprobs", "functions", "function_call", "audio", "web_search_options")
    ignored = (
        *("temperature", "top_p", "max_tokens", "max_completion_tokens", "seed", "reasoning_effort"),
        *("frequency_penalty", "presence_penalty", "logit_bias"),
    )

    def _read(self, body: Body) -> Request:
        require(body.get("n") in (None, 1), "The policy gives one reply to a call, so n must be 1.")
        require(isinstance(body.get("stream_options") or {}, dict), "stream_options must be a JSON object.")
        messages = list(map(_message, body["messages"]))
        stops = body.get("stop") or []
        stops = [stops] if isinstance(stops, str) else stops
        return Request(messages, read_tools(body), read_format(body.get("response_format")), stops, body, "chatcmpl-")

    def _respond(self, request: Request, reply: Reply) -> web.Response:
        message: Message = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = reply.calls
        response = completion(reply.name, reply.model, message, reply.end, reply.context_tokens, reply.tokens)
        return respond(request.body, response)


def _message(given: Body) -> Message:
    """Returns a message with text content, without the empty fields that clients add to a reply."""
    message = {"role": role_of(given), "content": text_of(given.get("content"))}
    if message["role"] == "assistant":
        calls = [
            tool_call(call.get("id"), call["function"]["name"], call["function"]["arguments"])
            for call in given.get("tool_calls") or ()
        ]
        message = assistant_message(text_of(given.get("reasoning_content")), message["content"], calls)
    return message | {key: text_of(given[key]) for key in ("name", "tool_call_id") if given.get(key)}

"""Finds the API that a path belongs to."""

import json
from typing import Any, NoReturn

from aiohttp import web

from counterturn.envs.agent.apis.api import Api
from counterturn.envs.agent.apis.chat import ChatCompletions
from counterturn.envs.agent.apis.messages import Messages
from counterturn.envs.agent.apis.request import Request
from counterturn.envs.agent.apis.responses import Responses
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.llm import Body

MODEL = "policy"
COUNTING = {"messages/count_tokens": "messages", "responses/input_tokens": "responses"}
"""The paths that count a request's tokens, each with that of the API in whose form the request is."""
BYTES_PER_TOKEN = 3
"""It is on the low side, so that an agent which trims its history by the count stays within its budget."""


class Apis:
    """Owns one episode's APIs. A path is what follows `/v1/`."""

    def __init__(self) -> None:
        self._served = {"chat/completions": ChatCompletions(), "responses": Responses(), "messages": Messages()}

    def at(self, path: str) -> Api:
        """Returns a path's API. For a path that is not served, that refuses every request with HTTP 404."""
        if api := self._served.get(COUNTING.get(path, path)):
            return api
        message = f"The policy is served as {', '.join(self._served)}, and not as {path:.80}."
        return _Missing(message, like=self._served.get(path.partition("/")[0], self._served["responses"]))

    def listing(self, path: str) -> web.Response | None:
        """Answers a question about the models, in a form that both SDKs read. Returns None for any other path."""
        if path == "models":
            page = {"object": "list", "has_more": False, "first_id": MODEL, "last_id": MODEL}
            return web.json_response(page | {"data": [_model(MODEL)]})
        return web.json_response(_model(path.removeprefix("models/"))) if path.startswith("models/") else None


def token_count(request: Request) -> web.Response:
    """Answers a request at a path of `COUNTING` with an estimate, since a sandbox has no tokenizer."""
    size = len(json.dumps([request.messages, request.tools], ensure_ascii=False).encode())
    return web.json_response({"object": "response.input_tokens", "input_tokens": size // BYTES_PER_TOKEN})


class _Missing(ChatCompletions):
    """Stands for a path that is not served. Its errors have the shape of the API that the path is nearest to."""

    def __init__(self, message: str, like: Api) -> None:
        self._message = message
        self._like = like

    def read(self, body: Any) -> NoReturn:
        raise InputError(self._message)

    def refuse(self, message: str, status: int = 400) -> web.Response:
        return self._like.refuse(message, 404 if status == 400 else status)


def _model(name: str) -> Body:
    for_openai = {"object": "model", "created": 0, "owned_by": "counterturn"}
    for_anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": name, "lifecycle": "active"}
    return {"id": name} | for_openai | for_anthropic

"""Finds the API that a path belongs to."""

from typing import Any, NoReturn

from aiohttp import web

from counterturn.envs.agent.apis.api import Api
from counterturn.envs.agent.apis.chat import ChatCompletions
from counterturn.envs.agent.apis.messages import Messages
from counterturn.envs.agent.apis.responses import Responses
from counterturn.envs.core.errors import InputError
from counterturn.envs.core.llm import Body

MODEL = "policy"


class Apis:
    """Owns one episode's APIs. A path is what follows `/v1/`."""

    def __init__(self) -> None:
        self._served = {"chat/completions": ChatCompletions(), "responses": Responses(), "messages": Messages()}

    def at(self, path: str) -> Api:
        """Returns a path's API. For a path that is not served, that refuses every request with HTTP 404."""
        if path in self._served:
            return self._served[path]
        message = f"The policy is served as {', '.join(self._served)}, and not as {path:.80}."
        return _Missing(message, like=self._served.get(path.partition("/")[0], self._served["responses"]))

    def listing(self, path: str) -> web.Response | None:
        """Answers a question about the models, in a form that both SDKs read. Returns None for any other path."""
        if path == "models":
            page = {"object": "list", "has_more": False, "first_id": MODEL, "last_id": MODEL}
            return web.json_response(page | {"data": [_model(MODEL)]})
        return web.json_response(_model(path.removeprefix("models/"))) if path.startswith("models/") else None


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

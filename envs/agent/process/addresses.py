"""Leads the LLM clients of an agent's process to its episode's endpoint, and away from the paid APIs.

A client that is made at import has the fork server's address. In an episode's process, a connection to that address is
made to the episode's endpoint instead. What still arrives at the fork server belongs to no episode, and is refused.
"""

import json
import os
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

LOOPBACK = "127.0.0.1"
STAND_IN = "counterturn-stand-in"
WITH_VERSION = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
WITHOUT_VERSION = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL", "AZURE_OPENAI_ENDPOINT")
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY")
REMOVED = ("OPENAI_ADMIN_KEY", "OPENAI_PROXY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_PROXY", "AZURE_OPENAI_AD_TOKEN")
PINNED = frozenset((*WITH_VERSION, *WITHOUT_VERSION, *KEYS, *REMOVED))
PROVIDERS = (
    *("GEMINI", "GOOGLE", "GOOGLE_GENERATIVE_AI", "MISTRAL", "GROQ", "CO", "COHERE", "DEEPSEEK", "XAI", "OPENROUTER"),
    *("TOGETHER", "TOGETHERAI", "TOGETHER_AI", "FIREWORKS", "FIREWORKS_AI", "CEREBRAS", "SAMBANOVA", "DEEPINFRA"),
    *("PERPLEXITY", "PERPLEXITYAI", "PPLX", "DASHSCOPE", "MOONSHOT", "MOONSHOTAI", "ZAI", "ZHIPUAI", "MINIMAX"),
    *("NVIDIA", "NVIDIA_NIM", "NEBIUS", "AZURE", "AZURE_AI", "ANTHROPIC_FOUNDRY", "AI_GATEWAY", "PYDANTIC_AI_GATEWAY"),
)
OTHER_KEYS = frozenset((*(f"{name}_API_KEY" for name in PROVIDERS), "AWS_BEARER_TOKEN_BEDROCK", "REPLICATE_API_TOKEN"))
"""The keys of paid APIs whose clients cannot be led to the policy."""
NO_PROXY = ("no_proxy", "NO_PROXY")
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DO_NOT_TRACK": "1",
}
"""These keep frameworks from calling their makers. The user's own value of one of them is kept."""
NO_EPISODE = (
    "This call belongs to no episode, so the policy does not answer it. It was made while the agent's file was being "
    "imported, or it went to an address that was saved at import, from a subprocess or from a client that does not use "
    "Python's sockets. Make the call inside the agent's function, and read OPENAI_BASE_URL there."
)

_Environ: Any = type(os.environ)


class _PinnedEnviron(_Environ):  # type: ignore[misc]
    """Ignores changes to `PINNED`, so that `load_dotenv(override=True)` cannot bring a paid API back."""

    withheld: frozenset[str] = frozenset()
    """These variables get the stand-in, whatever they are set to."""

    def __setitem__(self, name: str, value: str) -> None:
        if value and name in self.withheld:
            super().__setitem__(name, STAND_IN)
        elif name not in PINNED:
            super().__setitem__(name, _with_loopback(value) if name in NO_PROXY else value)

    def __delitem__(self, name: str) -> None:
        if name not in PINNED:
            super().__delitem__(name)

    def clear(self) -> None:
        for name in list(self):
            del self[name]


def base_url(port: int, secret: str) -> str:
    """Returns an endpoint's URL, without the `/v1` that OpenAI's clients expect."""
    return f"http://{LOOPBACK}:{port}/{secret}"


def point_clients_at(url: str) -> None:
    """Sets the variables from which clients take their address and key, and keeps proxies out of the way."""
    os.environ.__class__ = _Environ
    for name in REMOVED:
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(WITH_VERSION, f"{url}/v1") | dict.fromkeys(WITHOUT_VERSION, url))
    os.environ.update(dict.fromkeys(KEYS, STAND_IN))
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ.update(dict.fromkeys(NO_PROXY, _with_loopback(exempt)))
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    os.environ.__class__ = _PinnedEnviron


def withhold_other_keys() -> None:
    """Puts the stand-in in place of `OTHER_KEYS`, now and whenever one is set. It follows `point_clients_at`."""
    _PinnedEnviron.withheld = OTHER_KEYS
    os.environ.update({name: os.environ[name] for name in OTHER_KEYS & os.environ.keys()})


def noting_withheld_keys(report: dict[str, Any]) -> dict[str, Any]:
    """Returns a process's report with a `note` on the keys that were withheld, which also ends its `error`."""
    if not (names := sorted(filter(os.environ.get, _PinnedEnviron.withheld))):
        return report
    note = (
        f"\nIn this trial the agent had a stand-in for {', '.join(names)}. "
        "Only clients of OpenAI's and Anthropic's APIs reach the policy. "
        "To use another paid API before the first call of the policy, read its key from a variable of another name."
    )
    return report | {"note": note} | ({"error": report["error"] + note} if "error" in report else {})


def _with_loopback(hosts: str) -> str:
    listed = [host.strip() for host in hosts.split(",") if host.strip()]
    return hosts if hosts == "*" or LOOPBACK in listed else ",".join([*listed, LOOPBACK])


def redirect(port: int, to: int) -> None:
    """Makes every connection of this process to one port on loopback go to another.

    httpx, requests, urllib, aiohttp and asyncio all connect through this one method.
    """
    connect = socket.socket.connect

    def redirected(self: socket.socket, address: Any) -> None:
        connect(self, (LOOPBACK, to) if address == (LOOPBACK, port) else address)

    socket.socket.connect = redirected  # type: ignore[method-assign,assignment]


class _Refusal(BaseHTTPRequestHandler):
    """Refuses a request, in a shape that the clients of both OpenAI and Anthropic read."""

    timeout = 5

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": NO_EPISODE}}).encode()
        self.send_response(400)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def refuse_strays() -> socket.socket:
    """Starts a server on loopback that refuses every call with `NO_EPISODE`, and returns its socket."""
    server = socketserver.TCPServer((LOOPBACK, 0), _Refusal)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.socket

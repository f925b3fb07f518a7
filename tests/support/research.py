"""Web servers on loopback, and short ways to play the research environment."""

import contextlib
import json
import shutil
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import pytest

from counterturn.envs.benchmarks.research.game import Research

HTML = {"Content-Type": "text/html"}


def require_chromium():
    if not shutil.which("chromium"):
        pytest.skip("Needs Chromium: apt-get install chromium")


@dataclass
class Site:
    """`pages` maps a path to HTML, to (status, headers, body), or to a function of the request that gives either."""

    pages: dict
    url: str = ""
    port: int = 0
    requests: list = field(default_factory=list)
    connections: int = 0
    closing: threading.Event = field(default_factory=threading.Event)

    def hang(self, request):
        self.closing.wait(60)
        return ""

    def asked(self, path):
        return [request for request in self.requests if request.path.partition("?")[0] == path]


@contextlib.contextmanager
def serving(pages=None, host="127.0.0.1", port=0):
    site = Site(dict(pages or {}))

    class Handler(BaseHTTPRequestHandler):
        def setup(self):
            site.connections += 1
            super().setup()

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            site.requests.append(self)
            reply = site.pages.get(self.path.partition("?")[0], (404, HTML, "Nothing is here."))
            reply = reply(self) if callable(reply) else reply
            status, headers, body = (200, HTML, reply) if isinstance(reply, str) else reply
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body.encode() if isinstance(body, str) else body)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingTCPServer((host, port), Handler) as server:  # An HTTPServer would look its own name up.
        server.daemon_threads, site.port = True, server.server_address[1]
        site.url = f"http://{host}:{site.port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.closing.set()
            server.shutdown()


def redirect(location):
    return 302, {"Location": location}, ""


def write_questions(folder, *records):
    path = folder / "questions.jsonl"
    records = records or [{"question": "What is the capital of Peru?", "answer": "Lima"}]
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def web_keys(folder, site):
    """For the web as far as 127.0.0.1, with the site's /search as the search service."""
    service = {"search": "searxng", "search_url": f"{site.url}/search", "allow_networks": ("127.0.0.1",)}
    return {"data": write_questions(folder), **service}


@contextlib.contextmanager
def playing(folder, task=0, **keys):
    with contextlib.closing(Research(**{"cache": folder / "cache", "budget": 50} | keys)) as environment:
        environment.reset(task, 0)
        yield environment


def act(environment, text):
    return environment.step({"role": "assistant", "content": text})


def seen(step):
    (message,) = step.observation
    return message["content"]

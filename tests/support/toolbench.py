"""Files in ToolBench's formats, and a stand-in for its server on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from counterturn.envs.benchmarks.toolbench.prompts import finish
from counterturn.envs.benchmarks.toolbench.tasks import Request

WEATHER = "now_for_sky_watch"
QUERY = {
    "query": "How warm is Oslo?",
    "api_list": [
        {
            "category_name": "Weather",
            "tool_name": "Sky-Watch",
            "api_name": "/Now",
            "api_description": "The weather.",
            "required_parameters": [{"name": "ID", "type": "STRING", "description": "", "default": "Bergen"}],
            "optional_parameters": [{"name": "3 days", "type": "BOOLEAN", "description": None, "default": ""}],
        }
    ],
}


def call(name, **arguments):
    return {"role": "assistant", "content": Request(name, arguments).text()}


def answer(text):
    return {"role": "assistant", "content": finish(text).text()}


def recording(observation, final="It is 17.5 degrees."):
    """One call for Oslo, and an answer."""

    def action(name, arguments, observed, children):
        given = {"node_type": "Action Input", "description": json.dumps(arguments), "observation": observed}
        return {"node_type": "Action", "description": name, "children": [given | {"children": children}]}

    last = action(*finish(final), "", [])
    root = {"node_type": "Action Input", "children": [action(WEATHER, {"is_id": "Oslo"}, observation, [last])]}
    function = {"name": WEATHER, "description": "", "parameters": {"properties": {}, "required": []}}
    return {"tree": {"tree": root}, "answer_generation": {"query": QUERY["query"], "function": [function]}}


def write(path, content):
    path.write_text(json.dumps(content))
    return path


@contextlib.contextmanager
def server(*replies):
    """Each reply is a body, (status, headers), or a function of the handler. `requests` holds headers and bodies."""
    left = list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            own.requests.append((self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            reply = left.pop(0)
            status, headers = reply if isinstance(reply, tuple) else (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(OSError):
                reply(self) if callable(reply) else self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url, own.requests = f"http://127.0.0.1:{own.server_port}/rapidapi", []
        thread = threading.Thread(target=own.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield own
        finally:
            own.shutdown()
            thread.join()

"""A small shop on loopback, with the login form that BrowserGym expects, and tasks for it in WebArena's format."""

import contextlib
import ctypes
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

LOGIN = """<form action="/in"><label for=e>Email</label><input id=e name=email>
<label for=p>Password</label><input id=p name=password><button>Sign In</button></form>"""
HOME = """<title>Shop</title><h1>Hello {user}</h1><a href="/kettle">Kettle</a> <a href="/away">Partner</a>
<form action="/save"><label for=n>Note</label><input id=n name=note><button>Save</button></form>
<p id=note>{note}</p><img src="{other}/pixel" alt=""><p style="margin-top:3000px">Small print</p>"""
NETWORK = 0x40000000
"""CLONE_NEWNET."""


def stop(reason):
    pytest.skip(reason)


def interpreter():
    return os.environ.get("WEBARENA_PYTHON") or stop("Needs BrowserGym's WebArena in WEBARENA_PYTHON")


@contextlib.contextmanager
def loopback_only():
    """For this thread and all that it starts. Chromium asks for the route to a public address as it loads a page."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        if libc.unshare(NETWORK):
            stop("Needs the right to make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), NETWORK) == 0


def task(number=0, start="__SHOPPING__", **evaluation):
    kinds = {"reference_answers": "string_match", "reference_url": "url_match", "program_html": "program_html"}
    return {
        "task_id": number,
        "intent_template_id": number,
        "sites": ["shopping"],
        "start_url": start,
        "intent": "See to the kettle.",
        "eval": {"eval_types": [kinds[key] for key in evaluation if key in kinds], **evaluation},
    }


def write_tasks(path, tasks):
    path.write_text(json.dumps(tasks))
    return path


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        site, parts = self.server, urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(parts.query).items()}
        site.paths.append(parts.path)
        if parts.path == "/broken" or site.down:
            return
        site.note, site.user = query.get("note", site.note), query.get("email", site.user)
        target = {"/in": "/", "/save": "/", "/away": f"{site.other}/landing"}.get(parts.path)
        self.send_response(302 if target else 200)
        self.send_header(*(("Location", target) if target else ("Content-Type", "text/html; charset=utf-8")))
        self.end_headers()
        pages = {"/customer/account/login/": LOGIN, "/kettle": "<title>Kettle</title><p>Price: 42 crowns</p>"}
        self.wfile.write(pages.get(parts.path, HOME.format_map(vars(site))).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def shop(other=""):
    """`other` is a server that its pages refer to. `paths` holds what was asked for. `down` drops connections."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as site:
        vars(site).update(url=f"http://127.0.0.1:{site.server_port}", other=other, paths=[], note="", user="")
        site.down = False
        thread = threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield site
        finally:
            site.shutdown()
            thread.join()

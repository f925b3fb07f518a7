"""A stand-in for the Hugging Face Hub on loopback, which serves data sets to the real client libraries."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub(ThreadingHTTPServer):
    """`downloads` lists the files whose content it has sent, and `requests` counts all that it has answered."""

    daemon_threads = True

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.downloads, self.requests = {}, [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, repository, files):
        """Makes these files, which are text or bytes by path, the head of `main`. Returns the commit."""
        files = {path: content.encode() if isinstance(content, str) else content for path, content in files.items()}
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.revisions.setdefault(repository, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _entries(files):
    folders = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
    entries = {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in folders}
    for path, content in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    return entries


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        url = urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        found = API.fullmatch(url.path) or FILE.fullmatch(url.path)
        repository, kind, revision, path = map(unquote, found.groups("")) if found else [""] * 4
        if repository not in self.server.revisions:
            return self._send({}, 404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in self.server.revisions[repository]:
            return self._send({}, 404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.revisions[repository][revision or "main"]
        entries = _entries(files)
        if path and path not in entries:
            return self._send({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "resolve":
            self.server.downloads += [path] * (self.command == "GET")
            return self._send(files[path], 200, {"X-Repo-Commit": commit, "ETag": entries[path]["oid"]})
        if kind == "tree":
            deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            inside = rf"{re.escape(path + '/' * bool(path))}{'.' if deep else '[^/]'}+"
            return self._send([entry for name, entry in entries.items() if re.fullmatch(inside, name)])
        if kind == "paths-info":
            return self._send([entries[name] for name in parse_qs(sent)["paths"] if name in entries])
        return self._send({"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_POST = do_GET

    def _send(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass

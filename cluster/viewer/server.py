"""Serves the page and its JSON API from the folders of runs, which it never writes to."""

import asyncio
import functools
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer import held_out
from counterturn.cluster.viewer.document import as_json, document
from counterturn.cluster.viewer.groups import find_group
from counterturn.cluster.viewer.listing import Filter, page
from counterturn.cluster.viewer.overview import overview, stamp
from counterturn.cluster.viewer.peers import is_another_user
from counterturn.cluster.viewer.runs import Runs
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.images import NAME

Query = Mapping[str, str]
"""The parameters of a request, and the variable parts of its path."""


def application(shown: RunFolder | Runs, host: str) -> web.Application:
    """Returns the web application for one run or several. It refuses unknown host names, and other users on loopback.

    Each of several runs has its own page and API under `/runs/KEY/`.
    """
    html, policy = document()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _is_ours(request.headers.get("Host", ""), host):
            raise web.HTTPForbidden(text="Ask for this page by its address, or by the name given to --host.")
        if request.transport is None or _is_from_another_user(request.transport):
            raise web.HTTPForbidden(text="Another user of this machine started this viewer.")
        return await handler(request)

    async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers["Content-Security-Policy"] = f"{policy}; frame-ancestors 'none'"
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-cache"

    async def index(_: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_security_headers)
    app.router.add_get("/", index)
    if isinstance(shown, RunFolder):
        app.add_routes(_routes_of_a_run("", lambda _: shown, lambda: [shown]))
        app.router.add_get("/api/overview", _answering(lambda _: overview(shown)))
        return app

    def overview_among_others(query: Query) -> object:
        return overview(shown.folder(query["key"])) | {"key": query["key"], "up": "../../"}

    prefix = "/runs/{key}"
    app.router.add_get("/api/stamp", _answering(lambda _: shown.stamp()))
    app.router.add_get("/api/overview", _answering(lambda _: shown.overview()))
    app.router.add_get("/api/metric", _answering(lambda query: shown.metric(query.get("name", ""))))
    app.router.add_get(f"{prefix}/", index)
    app.router.add_get(f"{prefix}/api/overview", _answering(overview_among_others))
    app.router.add_get(f"{prefix}/api/runs", _answering(lambda _: shown.overview()))
    app.add_routes(
        _routes_of_a_run(
            prefix, lambda query: shown.folder(query.get("run") or query["key"]), lambda: shown.folders().values()
        )
    )
    return app


def _routes_of_a_run(
    prefix: str, run_of: Callable[[Query], RunFolder], all_runs: Callable[[], Iterable[RunFolder]]
) -> list[web.RouteDef]:
    """Returns the routes that read the run which `run_of` finds for a request.

    An image is named by its content, so any of `all_runs` may supply it. A page may show another run's episode.
    """
    tokens_of = functools.lru_cache(maxsize=4)(lambda path: Tokens(RunFolder(path)))

    def find_image(name: str) -> Path | None:
        return next(filter(None, (run.image(name) for run in all_runs())), None)

    async def image(request: web.Request) -> web.FileResponse:
        name = request.match_info["name"]
        if NAME.fullmatch(name) and (path := await asyncio.to_thread(find_image, name)):
            return web.FileResponse(path)
        raise web.HTTPNotFound

    def episodes(run: RunFolder, query: Query) -> object:
        wanted = Filter(**{name: query.get(name, "") for name in Filter.__dataclass_fields__})
        return page(run, wanted, query.get("after", ""))

    def group(run: RunFolder, query: Query) -> object:
        return find_group(run, tokens_of(run.path), _number(query, "step"), _number(query, "group"))

    def previews(run: RunFolder, query: Query) -> object:
        groups = {_number({"group": text}, "group") for text in query.get("groups", "").split(",")}
        return held_out.previews(run, _number(query, "step"), groups)

    def attempts(run: RunFolder, query: Query) -> object:
        return held_out.attempts(run, tokens_of(run.path), _number(query, "step"), _number(query, "group"))

    def route(name: str, answer: Callable[[RunFolder, Query], object]) -> web.RouteDef:
        return web.get(f"{prefix}/api/{name}", _answering(lambda query: answer(run_of(query), query)))

    return [
        web.get(f"{prefix}/images/{{name}}", image),
        route("stamp", lambda run, _: stamp(run)),
        route("episodes", episodes),
        route("group", group),
        route("outcomes", lambda run, query: held_out.outcomes(run, _number(query, "step"))),
        route("previews", previews),
        route("attempts", attempts),
        route("history", lambda run, query: held_out.history(run, _number(query, "group"))),
    ]


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Opens a listening socket, and returns it with its URL."""
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {name}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
    return listener, f"http://{name}:{listener.getsockname()[1]}/"


def _answering(answer: Callable[[Query], object]) -> Callable[[web.Request], Awaitable[web.Response]]:
    """Wraps a function as a JSON handler that runs in a thread. An `InputError` becomes status 400."""

    async def handle(request: web.Request) -> web.Response:
        query = {**request.query, **request.match_info}
        try:
            return web.json_response(text=await asyncio.to_thread(lambda: as_json(answer(query))))
        except InputError as error:
            return web.json_response({"error": str(error)}, status=400)

    return handle


def _number(query: Query, name: str) -> int:
    text = query.get(name, "")
    require(text.isdecimal() and len(text) < 20, f"The {name} must be a number, and is {text!r}.")
    return int(text)


def _is_from_another_user(connection: asyncio.BaseTransport) -> bool:
    """Says whether another user has connected on loopback. An address that `--host` opens is open to all."""
    client, server = (connection.get_extra_info(end) for end in ("peername", "sockname"))
    return ipaddress.ip_address(server[0]).is_loopback and is_another_user(client[1], server[1])


def _is_ours(header: str, host: str) -> bool:
    """Checks the Host header against DNS rebinding: it must be an IP address, localhost or the `--host` name.

    Another site can point its own name at this machine, but not an address. Any port is accepted, for tunnels.
    """
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ("localhost", host.lower())
    return True

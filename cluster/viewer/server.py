"""Serves the page and its JSON API from a run's folder, which it never writes to."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.document import as_json, document
from counterturn.cluster.viewer.groups import find_group
from counterturn.cluster.viewer.listing import Filter, page
from counterturn.cluster.viewer.overview import overview, stamp
from counterturn.cluster.viewer.peers import is_another_user
from counterturn.cluster.viewer.tokens import Tokens
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.images import NAME
from counterturn.envs.data.store import IMAGES

Query = Mapping[str, str]


def application(run: RunFolder, host: str) -> web.Application:
    """Returns the web application for a run. It refuses unknown host names, and other users on loopback."""
    html, policy = document()
    tokens = Tokens(run)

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

    async def image(request: web.Request) -> web.FileResponse:
        if not NAME.fullmatch(name := request.match_info["name"]):
            raise web.HTTPNotFound
        return web.FileResponse(run.path / "episodes" / IMAGES / name)

    def episodes(query: Query) -> object:
        wanted = Filter(**{name: query.get(name, "") for name in Filter.__dataclass_fields__})
        return page(run, wanted, query.get("after", ""))

    def group(query: Query) -> object:
        return find_group(run, tokens, _number(query, "step"), _number(query, "group"))

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_security_headers)
    app.router.add_get("/", index)
    app.router.add_get("/images/{name}", image)
    app.router.add_get("/api/stamp", _answering(lambda _: stamp(run)))
    app.router.add_get("/api/overview", _answering(lambda _: overview(run)))
    app.router.add_get("/api/episodes", _answering(episodes))
    app.router.add_get("/api/group", _answering(group))
    return app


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
        try:
            return web.json_response(text=await asyncio.to_thread(lambda: as_json(answer(request.query))))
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

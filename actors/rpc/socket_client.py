"""Calls an actor of the same machine over a Unix socket, which costs a small part of what a Ray call does."""

import asyncio
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from counterturn.actors.rpc.actor import ActorDied, remote_result
from counterturn.actors.rpc.client import BatchedRpcClient
from counterturn.actors.rpc.frames import Frames
from counterturn.actors.rpc.server import SOCKET_PACE


class SocketRpcClient(BatchedRpcClient):
    """A client that offers its actor a socket, and calls through Ray if the actor cannot open it, as on another node.

    The offer is a Ray call that stays pending while the socket is in use, so Ray still says when the actor has died.
    The socket is in a folder that only its user can enter, and that is removed once the actor has answered.
    """

    def __init__(self, handle: Any) -> None:
        super().__init__(handle)
        self._through_ray = False
        self._session: asyncio.Task[None] | None = None
        self._frames: Frames | None = None

    def _send(self) -> None:
        if self._through_ray:
            super()._send()
        elif self._frames:
            calls, self._unsent = self._unsent, []
            self._frames.send(calls)
        elif self._unsent and not self._session:
            self._session = asyncio.create_task(self._use_socket())

    async def _use_socket(self) -> None:
        """Carries the calls until the actor is lost, and then fails those in flight. The next makes a new offer."""
        try:
            with ExitStack() as stack:
                if connection := await self._offer(stack):
                    await self._carry(*connection)
        except Exception as error:
            self._fail_all(error)
        else:
            self._through_ray = True
            self._send()
        finally:
            self._session = self._frames = None

    async def _offer(self, stack: ExitStack) -> tuple[Frames, asyncio.Task[None]] | None:
        """Returns the socket and the pending Ray call once the actor has connected, or None if it cannot."""
        connected: asyncio.Future[Frames] = asyncio.get_running_loop().create_future()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            connected.set_result(stack.enter_context(closing(Frames(reader, writer))))

        with ExitStack() as listening:
            try:
                folder = listening.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                path = str(Path(folder, "rpc"))
                listening.enter_context(closing(await asyncio.start_unix_server(accept, path)))
            except OSError:  # A socket's path may have about 100 characters.
                return None
            attached = asyncio.create_task(remote_result(self._handle.attach.remote(path)))
            stack.callback(attached.cancel)
            await asyncio.wait([connected, attached], return_when=asyncio.FIRST_COMPLETED)
        return attached.result() if attached.done() else (connected.result(), attached)

    async def _carry(self, frames: Frames, attached: asyncio.Task[None]) -> None:
        """Sends calls and takes their results. It ends only by raising why the actor was lost."""

        async def take_results() -> None:
            async for results in frames.received():
                self._settle(results)

        self._frames = frames
        self._throttle.pace = SOCKET_PACE
        self._send()
        taking = asyncio.create_task(take_results())
        try:
            # The socket's end says nothing: a child of a dead actor may hold it open, and only Ray knows the cause.
            for ended in asyncio.as_completed([taking, attached]):
                await ended
        finally:
            taking.cancel()
        raise ActorDied("It has closed its socket.")

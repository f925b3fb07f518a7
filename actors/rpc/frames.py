"""Writes and reads the messages on a Unix socket between two of a run's actors."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

LENGTH_BYTES = 8


class Frames:
    """One end of a socket that carries lists, each behind its length."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, items: list[Any]) -> None:
        """Sends a list, unless it is empty or the socket is closed. An error in pickling it is raised by `received`."""
        if not items or self._writer.is_closing():
            return
        try:
            data = _pickled(items)
        except Exception as error:
            self._reader.set_exception(error)
        else:
            self._writer.write(len(data).to_bytes(LENGTH_BYTES) + data)

    async def received(self) -> AsyncIterator[list[Any]]:
        """Yields each list that arrives, until the other end has closed the socket."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(length))
                # Its work begins before the next is read, or a backlog would move on as one burst again.
                await asyncio.sleep(0)
                await asyncio.sleep(0)

    def close(self) -> None:
        """Closes the socket, and drops what has not been sent."""
        self._writer.transport.abort()


def _pickled(items: list[Any]) -> bytes:
    try:
        return pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
    except Exception:  # Ray takes more than pickle does, such as a user's subclass of `Step` that cannot be imported.
        from ray import cloudpickle

        return bytes(cloudpickle.dumps(items))

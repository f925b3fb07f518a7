"""The process that stands in for a fork: see `support.warm`. Usage: python -IS stand_in.py SOCKET ARGUMENT...

It passes on its arguments, variables, folder, open files, namespaces and signals, and gives back the exit code.
"""

import marshal
import os
import signal
import socket
import sys
from contextlib import suppress

KILL = signal.SIGUSR1
"""Ends a plain Python as SIGKILL does. A stand-in sends SIGKILL in its place, and so ends only after its fork."""
NAMESPACES = [f"/proc/self/ns/{kind}" for kind in ("pid", "net", "uts", "mnt") if sys.platform == "linux"]


def _inherited():
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # That of the listing, which is closed by now.
            if os.get_inheritable(number):
                yield number


def _stand_in(address, *arguments):
    numbers, connection = list(_inherited()), socket.socket(socket.AF_UNIX)
    request = marshal.dumps([numbers, NAMESPACES, arguments, dict(os.environ), os.getcwd()])  # noqa: PTH109
    connection.connect(address)
    socket.send_fds(connection, [b"%8d" % len(request)], [*numbers, *(os.open(own, os.O_RDONLY) for own in NAMESPACES)])
    connection.sendall(request)
    for number in set(numbers) - {0, 1, 2}:  # The other end of a pipe waits for every copy.
        os.close(number)

    def pass_on(number, _):
        with suppress(ConnectionError):  # The fork has just ended.
            connection.sendall(bytes([signal.SIGKILL if number == KILL else number]))

    for number in (signal.SIGINT, signal.SIGTERM, KILL):
        signal.signal(number, pass_on)
    code = int(connection.recv(8))
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    _stand_in(*sys.argv[1:])

"""Finds out whether a connection comes from another user of this machine."""

import os
from pathlib import Path


def is_another_user(client_port: int, server_port: int) -> bool:
    """Says whether Linux lists the client's socket under a user who is neither this process's nor root."""
    ends = (f"{client_port:04X}", f"{server_port:04X}")
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, owner, *_ = line.split()
            if (local[-4:], remote[-4:]) == ends and int(owner) not in (0, os.getuid()):
                return True
    return False

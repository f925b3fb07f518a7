"""Runs first inside a jail. It is passed as text, and imports nothing of ours."""

import json
import os
import resource
import sys

STARTED = b"started\n"
"""This is written before any of the policy's code runs. What goes wrong before it is our fault."""


def main() -> None:
    """Reads a job from standard input, applies its resource limits, and calls its script's `main(request)`."""
    job = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name, wanted in job["rlimits"].items():
        kind = getattr(resource, name)
        most = resource.getrlimit(kind)[1]
        limit = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
        resource.setrlimit(kind, (limit, limit))
    script = {"__name__": "script"}
    exec(job["script"], script)
    os.write(1, STARTED)
    eval("main", script)(job["request"])


if __name__ == "__main__":
    main()

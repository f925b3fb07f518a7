"""Runs the learner's checks on this machine: `python -m counterturn.learner.doctor`."""

import argparse
import asyncio
import json
import signal
import socket
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from counterturn.envs.core.errors import InputError
from counterturn.learner.doctor.checks import CHECKS, FSDP, check_devices, fsdp, require_known
from counterturn.learner.doctor.examination import Examination
from counterturn.learner.doctor.node import this_node
from counterturn.learner.doctor.report import render_summary


async def _examine(examination: Examination) -> None:
    with tempfile.TemporaryDirectory(prefix="counterturn-") as folder:
        examination.nodes = {socket.gethostname(): this_node()}
        try:
            await check_devices(examination)
            await examination.run(FSDP, partial(fsdp, examination, Path(folder)))
        finally:
            await examination.close_nodes()


def main() -> int:
    """Runs the checks in `sys.argv`, and returns the exit code, which is 1 if any failed."""
    parser = argparse.ArgumentParser(f"python -m {__package__}", description="Checks this machine for the learner.")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(check.name for check in CHECKS))
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="Replace the time limit of every check.")
    parser.add_argument("--json", action="store_true", help="Print the report alone, as JSON.")
    arguments = parser.parse_args()
    try:
        require_known(arguments.checks, CHECKS, arguments.timeout)
    except InputError as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    examination = Examination(arguments.checks, arguments.timeout)
    try:
        with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            asyncio.run(_examine(examination))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    report = examination.report()
    print(json.dumps(report) if arguments.json else render_summary(report))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())

"""Plays the agent's side of one episode, in a fork of the fork server, and reports how it ended."""

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from counterturn.envs.agent.process.addresses import base_url, noting_withheld_keys, point_clients_at, redirect
from counterturn.envs.agent.process.command import Command
from counterturn.envs.agent.process.descendants import adopt_orphans, end_descendants
from counterturn.envs.agent.process.function import call_function
from counterturn.envs.agent.process.inheritance import Inheritance
from counterturn.envs.agent.process.preloading import Preloader
from counterturn.envs.agent.process.tether import Tether
from counterturn.envs.core.errors import require
from counterturn.envs.core.faults import chain_of
from counterturn.envs.core.reads import RECORDING, Reads, start_recording
from counterturn.envs.hosting.child import error_report
from counterturn.envs.hosting.plain import MOST_CHARACTERS

LIMIT = "The episode has reached rollout.max_turns or rollout.max_context."
"""The message with which a call beyond a limit is refused. It is found again in whatever a client makes of that."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """Says what an episode's process is to run, and where its endpoint is."""

    task: dict[str, Any]
    port: int
    secret: str
    function: str
    command: list[str]
    folder: str
    records_reads: bool


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Holds what an episode's process takes over from the fork server."""

    file: str
    port: int
    """The port that clients which were made at import connect to."""
    reimports: bool
    inheritance: Inheritance
    preloader: Preloader


def play(connection: socket.socket, origin: Origin) -> None:
    """Runs the job that arrives on `connection`. Its last message follows the end of all that the agent started."""
    os.setsid()
    adopt_orphans()
    origin.inheritance.disown_cleanups()
    tether = Tether(connection)
    job: Job = tether.job
    RECORDING.set(None)
    if job.records_reads:
        reads = start_recording()
        tether.before_stop = lambda: tether.send(reads=listed(reads))
    process = os.getpid()
    try:
        try:
            tether.listen()
            report = {"result": _as_json(_run(job, origin, tether))}
        finally:
            tether.stop = lambda: None
    except BaseException as error:
        # A command shows no exception, so any failure after the refusal is taken to stem from it.
        report = error_report(error) | {"at_limit": bool(job.command) or any(map(_quotes_limit, chain_of(error)))}
    if os.getpid() == process:
        origin.inheritance.clean_up()
    origin.inheritance.flush()
    if os.getpid() != process:  # A fork that the agent made has returned here too.
        os._exit(0)
    origin.preloader.report()
    end_descendants()
    tether.before_stop()
    tether.send(ended=noting_withheld_keys(report))


def listed(reads: Reads) -> list[list[str]]:
    """Returns a recording of reads as JSON data."""
    return [list(paths) for paths in vars(reads).values()]


def _run(job: Job, origin: Origin, tether: Tether) -> Any:
    point_clients_at(base_url(job.port, job.secret))
    if job.command:
        command = Command(job.command, job.folder, job.task)
        tether.describe = command.describe
        return command.result()
    redirect(origin.port, job.port)
    origin.inheritance.separate()
    if origin.reimports:
        origin.inheritance.forget_users_modules()
    return call_function(origin.file, job.function, job.task, tether)


def _quotes_limit(error: BaseException) -> bool:
    """Returns whether an error holds `LIMIT`, or is a plain HTTP client's for the status that comes with it."""
    with suppress(Exception):
        status = getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))
        return LIMIT in str(error) or (status == 400 and not hasattr(error, "body"))
    return False


def _as_json(result: Any) -> Any:
    """Returns an agent's result as JSON data. A part that has no such form becomes text, and costs no reward."""
    plain = {str(key): _part(value) for key, value in result.items()} if isinstance(result, Mapping) else _part(result)
    require(len(json.dumps(plain)) <= MOST_CHARACTERS, f"The agent's result is over {MOST_CHARACTERS:,} characters.")
    return plain


def _part(value: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(value, default=_simpler))
    return str(value)


def _simpler(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return (
            value.item() if getattr(value, "ndim", 0) > 1 and all(size == 1 for size in value.shape) else value.tolist()
        )
    return dict(value) if isinstance(value, Mapping) else float(value) if hasattr(value, "__float__") else str(value)

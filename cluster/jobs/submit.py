"""Runs Counterturn's commands on a cluster, through the Ray Jobs API."""

import asyncio
import json
import logging
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient
from requests.exceptions import InvalidHeader

from counterturn.cluster.jobs import packaging
from counterturn.cluster.runtime.local_ray import environment
from counterturn.envs.core.errors import InputError, RunError, require

logger = logging.getLogger(__name__)

STOP_SECONDS = 1800
"""The time from SIGTERM to SIGKILL for a stopped job. An 8B model's checkpoint is 98 GB, and Ray allows 3 s."""
LIVE_SECONDS = 3600
"""How long `ask` waits for `check --live` and `doctor`."""
ASK_SECONDS = 300
"""How long `ask` waits for any other command."""
OUTAGE_SECONDS = 600
"""How long the cluster may stay out of reach while a job is followed."""
SILENCE_SECONDS = 300
"""A log stream can die without being closed, so one that is silent for this long is opened anew."""
REQUEST_SECONDS = (15, 120)
"""The timeouts for connecting and for reading an answer."""
RETRY_SECONDS = 3

_FAILURES = (OSError, RuntimeError, AuthenticationError)
"""What Ray's client raises when a request fails."""


def submit(address: str, recipe: str, overrides: Sequence[str], out: Path, *, follow: bool) -> dict[str, Any]:
    """Starts `train` as a job and returns its id and status, with the run's summary if it is followed to its end.

    `out` is a folder on the cluster's shared file system.
    """
    out = Path(os.path.normpath(out.absolute()))
    require(out.name, "--out must name a folder for the run.")
    client = _connect(address)
    with _packaged((recipe, overrides)) as packaged:
        # Ray's job supervisor waits between the two signals, and reads this variable from the job's environment.
        runtime = packaged | {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}}
        job = _start(client, out.name, ["train", packaging.RECIPE, "--out", str(out)], runtime)
    known = {"job": job, "name": out.name, "out": str(out)}
    if not follow:
        return known | {"status": JobStatus.PENDING.value}
    logger.info(f"Submitted job {job}.")
    try:
        details, logs = _follow(client, job)
    except KeyboardInterrupt:
        logger.info(f"\nThe job goes on. To stop it: ray job stop --address {shlex.quote(address)} {job}")
        raise
    return _result(details, logs) | known | {"status": details.status.value}


def ask(address: str, arguments: Sequence[str], recipe: tuple[str, Sequence[str]] | None = None) -> dict[str, Any]:
    """Runs a short command as a job on the head node, returns its result, and deletes the job.

    `recipe` is a name and its overrides. It is packaged and passed as the last argument.
    """
    client = _connect(address)
    with _packaged(recipe) as packaged:
        job = _start(client, f"counterturn-{arguments[0]}", [*arguments, *[packaging.RECIPE] * bool(recipe)], packaged)
    try:
        is_long = "--live" in arguments or arguments[0] == "doctor"
        details = _wait(client, job, seconds := LIVE_SECONDS if is_long else ASK_SECONDS)
        if details is None:
            raise RunError(f"counterturn {arguments[0]} gave no answer on the cluster within {seconds} seconds.")
        return _result(details, _logs(client, details))
    except _FAILURES as error:
        raise RunError(f"Lost the cluster at {address} before it answered.") from error
    finally:
        with suppress(*_FAILURES):
            _remove(client, job)


class _Client(JobSubmissionClient):
    """Ray's job client, with a timeout on every request."""

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        """Overrides a private method, since Ray's requests have no timeout and no public way to set one."""
        options.setdefault("timeout", REQUEST_SECONDS)
        return super()._do_request(method, endpoint, **options)


def _connect(address: str) -> JobSubmissionClient:
    """Returns a client for the dashboard at `address`, or raises an `InputError` that quotes no secret."""
    # Ray would join a cluster, or import a module, for any other form. The message omits it: it may hold a secret.
    require(
        re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", address),
        "--address must be the URL of Ray's dashboard, as in http://HEAD:8265, with no password or query.",
    )
    for module in ("dashboard_sdk", "job.sdk"):
        logging.getLogger(f"ray.dashboard.modules.{module}").setLevel(logging.ERROR)
    # The errors are raised without their causes, since an error about a header quotes the token.
    try:
        with environment({"RAY_API_SERVER_ADDRESS": address}):  # It outranks both the argument and RAY_ADDRESS.
            return _Client(address)
    except (AuthenticationError, InvalidHeader):
        raise InputError(
            f"The token for {address} is missing or wrong. Set RAY_AUTH_MODE=token, and put the cluster's token in "
            "RAY_AUTH_TOKEN, in the file that RAY_AUTH_TOKEN_PATH names, or in ~/.ray/auth_token. "
            "For a cluster without tokens, set RAY_AUTH_MODE=disabled."
        ) from None
    except (*_FAILURES, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"No Ray job server answers at {address} ({type(error).__name__}). "
            "Give the URL of the head's dashboard, which is on port 8265 by default."
        ) from None


@contextmanager
def _packaged(recipe: tuple[str, Sequence[str]] | None) -> Iterator[dict[str, Any]]:
    """Yields the job's runtime environment, with the recipe and its files in an archive.

    Ray sends an archive unchanged, whereas it would filter a folder by its ignore rules.
    """
    if recipe is None:
        yield {}
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "job")
        folder.mkdir()
        packaging.package_job(*recipe, folder)
        yield {"working_dir": shutil.make_archive(str(folder), "zip", folder)}


def _start(client: JobSubmissionClient, name: str, arguments: Sequence[str], runtime: dict[str, Any]) -> str:
    """Submits `counterturn ARGUMENTS --json` as a job, and returns its id."""
    # Ray puts the id in URLs and in the names of files as it is.
    stem = re.sub(r"^-|[^A-Za-z0-9_.-]", "_", name)[:100]
    job = f"{stem}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    line = shlex.join(["exec", "counterturn", *arguments, "--json"])
    try:
        return client.submit_job(entrypoint=line, submission_id=job, runtime_env=runtime)
    except _FAILURES as error:
        raise RunError(f"The cluster did not confirm job {job}: {error}") from error


def _wait(client: JobSubmissionClient, job: str, seconds: float) -> JobDetails | None:
    """Returns the job's details once it has ended, or None if it is still running after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (details := client.get_job_info(job)).status.is_terminal():
        if time.monotonic() > deadline:
            return None
        time.sleep(0.25)
    return details


def _remove(client: JobSubmissionClient, job: str) -> None:
    """Stops a job and deletes its record."""
    for _ in range(120):
        if not client.stop_job(job) and client.get_job_status(job).is_terminal():  # Its supervisor has gone.
            break
        time.sleep(0.25)
    # Ray's monitor notices the end after two polls, a second apart. A job that is deleted sooner reappears as failed.
    time.sleep(3)
    client.delete_job(job)


def _follow(client: JobSubmissionClient, job: str) -> tuple[JobDetails, str]:
    """Copies a job's log to standard error until it ends, through outages, and returns its details and whole log."""
    shown = 0

    async def stream() -> None:
        """Prints the part of the log that is new. Ray starts each stream at the log's first character."""
        nonlocal shown
        read = 0
        chunks = client.tail_job_logs(job)
        while (chunk := await asyncio.wait_for(anext(chunks, None), SILENCE_SECONDS)) is not None:
            print(chunk[shown - read :], end="", file=sys.stderr, flush=True)
            read += len(chunk)
            shown = max(shown, read)

    lost = None
    while True:
        with suppress(*_FAILURES, aiohttp.ClientError):
            asyncio.run(stream())
        try:
            details = client.get_job_info(job)
            lost = None
            if details.status.is_terminal():
                logs = _logs(client, details)
                print(logs[shown:], end="", file=sys.stderr, flush=True)
                return details, logs
        except _FAILURES as error:
            if lost is None:
                lost = time.monotonic()
                logger.warning(f"The cluster gives no word of job {job}. Trying again for {OUTAGE_SECONDS} seconds.")
            if time.monotonic() - lost >= OUTAGE_SECONDS:
                raise RunError(f"Lost sight of job {job}, which may still be running.") from error
        time.sleep(RETRY_SECONDS)


def _logs(client: JobSubmissionClient, details: JobDetails) -> str:
    try:
        return client.get_job_logs(str(details.submission_id))
    except RuntimeError:  # The log's node is gone, or the log is not UTF-8. The job's status still stands.
        return ""


def _result(details: JobDetails, logs: str) -> dict[str, Any]:
    """Returns the JSON result in a finished job's log, or raises the error that the command ended with.

    The log mixes the command's standard output and standard error with Ray's own lines.
    """
    job, code = details.submission_id, details.driver_exit_code
    if details.status == JobStatus.STOPPED:
        raise RunError(f"Job {job} was stopped.")
    # Ray's message about a failure ends with the log's last lines. Its echo of the command holds the user's text.
    logs = (logs or details.message or "").replace(f"Running entrypoint for job {job}: {details.entrypoint}\n", "")
    succeeded = details.status == JobStatus.SUCCEEDED
    for line in reversed(logs.splitlines()):
        with suppress(ValueError):
            # `doctor` exits with 1 when a check has failed, and its report is still the result.
            if isinstance(result := json.loads(line), dict) and (succeeded or (code == 1 and "checks" in result)):
                return result
    if succeeded:
        raise RunError(f"Job {job} succeeded, but its log shows no result.")
    if code == 127:
        raise RunError(f"Job {job} failed: counterturn is not on the PATH of the cluster's head. Install it there.")
    *before, last = re.split(r"^Error: ", logs, flags=re.MULTILINE)
    message = last.strip() if before and code in (1, 2) else f"Job {job} failed. {details.message}".strip()
    raise InputError(message) if code == 2 else RunError(message)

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

STOP_SECONDS = 600
"""Between SIGTERM and SIGKILL when a run's job is stopped. Ray's own 3 would not be enough for a checkpoint."""
LIVE_SECONDS = 3600
ASK_SECONDS = 300
OUTAGE_SECONDS = 600
"""How long the cluster may stay out of reach while a job is followed."""
SILENCE_SECONDS = 300
"""A log stream can die without being closed, so one that is silent for this long is opened anew."""
REQUEST_SECONDS = (15, 120)
"""To connect, and to wait for an answer."""
RETRY_SECONDS = 3

_FAILURES = (OSError, RuntimeError, AuthenticationError)
"""What Ray's client raises when a request fails."""


def submit(address: str, recipe: str, overrides: Sequence[str], out: Path, *, follow: bool) -> dict[str, Any]:
    """Starts `train` as a job. `out` is a folder on the cluster's shared file system."""
    out = Path(os.path.normpath(out.absolute()))
    require(out.name, "--out must name a folder for the run.")
    client = _connect(address)
    with _shipped((recipe, overrides)) as shipped:
        # The job's supervisor, which does the waiting, runs in the job's environment.
        runtime = shipped | {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}}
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
    """The result of a short command on the head. A `recipe`, with its overrides, is sent as the last argument."""
    client = _connect(address)
    with _shipped(recipe) as shipped:
        job = _start(client, f"counterturn-{arguments[0]}", [*arguments, *[packaging.RECIPE] * bool(recipe)], shipped)
    try:
        details = _wait(client, job, seconds := LIVE_SECONDS if "--live" in arguments else ASK_SECONDS)
        if details is None:
            raise RunError(f"counterturn {arguments[0]} gave no answer on the cluster within {seconds} seconds.")
        return _result(details, _logs(client, details))
    except _FAILURES as error:
        raise RunError(f"Lost the cluster at {address} before it answered.") from error
    finally:
        with suppress(*_FAILURES):
            _remove(client, job)


class _Client(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        """Ray's requests have no deadline of their own."""
        options.setdefault("timeout", REQUEST_SECONDS)
        return super()._do_request(method, endpoint, **options)


def _connect(address: str) -> JobSubmissionClient:
    # Ray would join a cluster, or import a module, for any other form. The message omits it: it may hold a secret.
    require(
        re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", address),
        "--address must be the URL of Ray's dashboard, as in http://HEAD:8265, with no password or query.",
    )
    for module in ("dashboard_sdk", "job.sdk"):
        logging.getLogger(f"ray.dashboard.modules.{module}").setLevel(logging.ERROR)
    # The causes are left out, since an error about a header quotes it.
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
def _shipped(recipe: tuple[str, Sequence[str]] | None) -> Iterator[dict[str, Any]]:
    """The job's runtime environment. Ray sends an archive as it is, where it would filter a folder by ignore rules."""
    if recipe is None:
        yield {}
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "job")
        folder.mkdir()
        packaging.stage(*recipe, folder)
        yield {"working_dir": shutil.make_archive(str(folder), "zip", folder)}


def _start(client: JobSubmissionClient, name: str, arguments: Sequence[str], runtime: dict[str, Any]) -> str:
    # Ray puts the id in URLs and in the names of files as it is.
    stem = re.sub(r"^-|[^A-Za-z0-9_.-]", "_", name)[:100]
    job = f"{stem}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    line = shlex.join(["exec", "counterturn", *arguments, "--json"])
    try:
        return client.submit_job(entrypoint=line, submission_id=job, runtime_env=runtime)
    except _FAILURES as error:
        raise RunError(f"The cluster did not confirm job {job}: {error}") from error


def _wait(client: JobSubmissionClient, job: str, seconds: float) -> JobDetails | None:
    deadline = time.monotonic() + seconds
    while not (details := client.get_job_info(job)).status.is_terminal():
        if time.monotonic() > deadline:
            return None
        time.sleep(0.25)
    return details


def _remove(client: JobSubmissionClient, job: str) -> None:
    for _ in range(120):
        if not client.stop_job(job) and client.get_job_status(job).is_terminal():  # Its supervisor has gone.
            break
        time.sleep(0.25)
    # Ray's monitor needs two looks, a second apart, to see that. A job that is deleted sooner comes back as failed.
    time.sleep(3)
    client.delete_job(job)


def _follow(client: JobSubmissionClient, job: str) -> tuple[JobDetails, str]:
    shown = 0

    async def stream() -> None:
        """Each stream starts at the log's first character."""
        nonlocal shown
        read, chunks = 0, client.tail_job_logs(job)
        while (chunk := await asyncio.wait_for(anext(chunks, None), SILENCE_SECONDS)) is not None:
            print(chunk[shown - read :], end="", file=sys.stderr, flush=True)
            read += len(chunk)
            shown = max(shown, read)

    lost = None
    while True:
        with suppress(*_FAILURES, aiohttp.ClientError):
            asyncio.run(stream())
        try:
            details, lost = client.get_job_info(job), None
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
    """A job's log mixes both of its outputs with Ray's own lines."""
    job, code = details.submission_id, details.driver_exit_code
    if details.status == JobStatus.STOPPED:
        raise RunError(f"Job {job} was stopped.")
    # Ray's message about a failure ends with the log's last lines. Its echo of the command holds the user's text.
    logs = (logs or details.message or "").replace(f"Running entrypoint for job {job}: {details.entrypoint}\n", "")
    if details.status == JobStatus.SUCCEEDED:
        for line in reversed(logs.splitlines()):
            with suppress(ValueError):
                if isinstance(result := json.loads(line), dict):
                    return result
        raise RunError(f"Job {job} succeeded, but its log shows no result.")
    if code == 127:
        raise RunError(f"Job {job} failed: counterturn is not on the PATH of the cluster's head. Install it there.")
    *before, last = re.split(r"^Error: ", logs, flags=re.MULTILINE)
    message = last.strip() if before and code in (1, 2) else f"Job {job} failed. {details.message}".strip()
    raise InputError(message) if code == 2 else RunError(message)

"""A real S3 server and a real MLflow server on loopback, and the trackers' own readers."""

import contextlib
import json
import logging
import os
import secrets
import shutil
import socket
import sys
import threading
import urllib.request
from pathlib import Path
from unittest import mock

import pytest

from support.commands import started, until


@contextlib.contextmanager
def closed_port():
    """The address of a port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def s3_server(folder):
    """MinIO, with a bucket named `runs`, and with AWS's variables set to it. It yields a boto3 client."""
    program = shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))
    if not program:
        pytest.skip("Needs MinIO: micromamba create -p .venv/minio -c conda-forge minio-server")
    user, password = secrets.token_hex(8), secrets.token_hex(16)
    own = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder), "PATH": os.environ["PATH"]}
    own |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    # The port stays bound, so that no other test takes it. MinIO sets the same option on its socket.
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        arguments = ["server", folder / "data", "--address", address, "--quiet"]
        with (
            started(folder / "minio.log", *arguments, command=[program], env=own) as server,
            mock.patch.dict(os.environ, variables, clear=True),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(server.kill)
            import boto3

            until(lambda: _answers(f"http://{address}/minio/health/cluster"), server)
            client = boto3.Session().client("s3")
            client.create_bucket(Bucket="runs")
            yield client


def _answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=60):
        return True
    return False


def objects(client, url):
    """The size of each object under a mirror's prefix."""
    prefix = url.removeprefix("s3://runs/") + "/"
    listed = client.list_objects_v2(Bucket="runs", Prefix=prefix).get("Contents", ())
    return {item["Key"].removeprefix(prefix): item["Size"] for item in listed}


def place(url, key):
    return {"Bucket": "runs", "Key": f"{url.removeprefix('s3://runs/')}/{key}"}


def manifest(client, url):
    with contextlib.suppress(client.exceptions.NoSuchKey):
        return json.load(client.get_object(**place(url, "manifest.json"))["Body"])
    return {}


@contextlib.contextmanager
def mlflow_server(folder):
    """MLflow's own server on SQLite, in this process. It yields a client, whose `gate` is called on each request."""
    from counterturn.cluster.monitoring.mlflow_log import ENVIRONMENT

    with mock.patch.dict(os.environ, ENVIRONMENT):
        from mlflow import MlflowClient
        from mlflow.server import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR, app, handlers
        from werkzeug.serving import make_server

        def serve(request, answer):
            if status := client.gate(request["PATH_INFO"]):
                answer(status, [])
                return []
            return app(request, answer)

        os.environ[BACKEND_STORE_URI_ENV_VAR] = f"sqlite:///{folder}/mlflow.db"
        os.environ[ARTIFACT_ROOT_ENV_VAR] = str(folder)
        handlers._get_tracking_store()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, serve, threaded=True)
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{server.port}"
        client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
        client.gate = lambda _: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield client
        finally:
            server.shutdown()


def mlflow_runs(client, experiment):
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id]) if found else []


def mlflow_curves(client, experiment, *names):
    """The steps and values of the metrics, by default all, of the experiment's only run."""
    (run,) = mlflow_runs(client, experiment)
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in names or run.data.metrics}
    return {name: sorted((point.step, point.value) for point in points) for name, points in histories.items()}


def tensorboard_reader(out):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(out / "tensorboard"))


def tensorboard_curves(reader):
    reader.Reload()
    curves = {name: [(event.step, event.value) for event in reader.Scalars(name)] for name in reader.Tags()["scalars"]}
    return {name: points for name, points in curves.items() if points}


def curves(rows, number=float):
    """What a tracker should show for these rows of metrics."""
    names = {name for row in rows for name, value in row.items() if value is not None} - {"step"}
    return {name: [(row["step"], number(row[name])) for row in rows if row.get(name) is not None] for name in names}

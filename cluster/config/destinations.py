"""Checks the keys that say where a run is copied to. No message repeats the value, which may hold a secret."""

import re

from counterturn.envs.core.errors import require

S3_URL = re.compile(r"s3://(?P<bucket>[\w.-]{3,255})(?P<prefix>(/(?!\.\.?(/|$))[^/?#@\\\x00-\x1f]+)*)/?", re.ASCII)
LONGEST_URL = 700
"""S3 allows 1,024 bytes in an object's name, and a run's files need the rest."""
LONGEST_EXPERIMENT = 256


def require_s3_url(name: str, url: str) -> None:
    """Raises `InputError` unless the key `name` is empty or names a bucket and a prefix, and nothing else."""
    require(
        not url or (S3_URL.fullmatch(url) and len(url.encode(errors="replace")) <= LONGEST_URL),
        f"{name} must be of the form s3://BUCKET/PREFIX, with no password, port or query. The store's address goes in "
        "the variable AWS_ENDPOINT_URL, and its keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    )


def require_experiment(name: str, experiment: str) -> None:
    """Raises `InputError` unless the key `name` could be the name of an MLflow experiment."""
    require(
        "://" not in experiment and len(experiment) <= LONGEST_EXPERIMENT,
        f"{name} is an experiment's name, of at most {LONGEST_EXPERIMENT} characters. "
        "The server's address goes in the variable MLFLOW_TRACKING_URI.",
    )

"""Reads and writes the objects under one prefix of an S3-compatible store, through boto3."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from counterturn.actors.sandbox.threads import DaemonPool
from counterturn.envs.core.errors import InputError, RunError
from counterturn.learner.doctor.redaction import redact

PART_BYTES = 16 * 2**20
MOST_PARTS = 9000
"""S3 takes at most 10,000 parts for one object."""
FILES_AT_ONCE = 8
PARTS_AT_ONCE = 4
ATTEMPTS = 3
"""How often a request is sent before it counts as failed."""
PASSING = {"RequestTimeout", "ConditionalRequestConflict", "PreconditionFailed", "NoSuchUpload", "SlowDown", "429"}
"""The codes of errors that blame the request, and that may yet go away."""
KEYS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_DEFAULT_REGION and AWS_ENDPOINT_URL."


class StoreDown(RunError):
    """The store did not do what it was asked, and may on another try."""


class Missing(StoreDown):
    """The store has no object of the name that was asked for."""


class Reading(NamedTuple):
    """Holds a small object as it was read."""

    data: bytes
    version: str
    """The object's ETag."""
    age: float
    """The seconds since it was written, by the store's own clock."""


class Bucket:
    """The objects under `s3://BUCKET/PREFIX`, which are named by their keys below the prefix.

    Wrong keys, settings or permissions raise `InputError`, and any other failure of the store raises `StoreDown`.
    """

    def __init__(self, url: str) -> None:
        import botocore.session
        from botocore.config import Config

        self.url = url.removesuffix("/")
        self._bucket, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        config = Config(
            connect_timeout=10,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
            max_pool_connections=FILES_AT_ONCE * PARTS_AT_ONCE + 1,
            defaults_mode="legacy",  # The mode `auto` asks the cloud's metadata address for the region.
        )
        with self._explained():
            session = botocore.session.get_session()
            if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
                session.get_component("credential_provider").remove("iam-role")
            try:
                self._client = session.create_client("s3", config=config)
            except ValueError:
                raise InputError("AWS_ENDPOINT_URL must be of the form https://HOST[:PORT].") from None

    def read(self, key: str) -> Reading | None:
        """Returns a small object, or None if there is none."""
        with suppress(Missing), self._explained():
            answer = self._client.get_object(**self._at(key))
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            return Reading(answer["Body"].read(), answer["ETag"], (now - answer["LastModified"]).total_seconds())
        return None

    def replace(self, key: str, data: bytes, version: str | None) -> None:
        """Writes a small object, but only if it still has this version, or with None if it does not exist."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._explained():
            self._client.put_object(**self._at(key), Body=data, **condition)

    def upload(self, key: str, source: BinaryIO, progressed: Callable[[], None]) -> tuple[int, str]:
        """Sends a file, in parts if it is large, and returns the size and the SHA-256 of what was sent.

        `progressed` is called as bytes go out, and may raise to abandon the upload.
        """
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        summed = _SummingReader(source)
        with self._explained(), self._transfers(size) as transfers:
            transfers.upload(summed, self._bucket, self._prefix + key, subscribers=_subscribers(progressed)).result()
        return summed.size, summed.digest.hexdigest()

    def download(self, key: str, path: Path, progressed: Callable[[], None]) -> None:
        """Writes an object to a file, or raises `Missing`."""
        with self._explained(), path.open("wb") as file, self._transfers(0) as transfers:
            transfers.download(self._bucket, self._prefix + key, file, subscribers=_subscribers(progressed)).result()

    def sizes(self, most: int | None = None) -> dict[str, int]:
        """Returns the size of each object, or of the first `most`. The markers of empty folders are left out."""
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix, PaginationConfig={"MaxItems": most}
            )
            listed = (item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
            return {item["Key"].removeprefix(self._prefix): item["Size"] for item in listed}

    def delete(self, key: str) -> None:
        """Deletes an object if it exists."""
        with suppress(Missing), self._explained():
            self._client.delete_object(**self._at(key))

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Drops the parts of abandoned uploads, which a store keeps and charges for, if the keys permit that."""
        with suppress(InputError), self._explained():
            pages = self._client.get_paginator("list_multipart_uploads")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for upload in page.get("Uploads", ()):
                    if is_abandoned(key := upload["Key"].removeprefix(self._prefix)):
                        self._client.abort_multipart_upload(**self._at(key), UploadId=upload["UploadId"])

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _transfers(self, size: int) -> Any:
        """Returns boto3's manager of multipart transfers, with parts that suit a file of this size."""
        from boto3.s3.transfer import TransferConfig, TransferManager

        config = TransferConfig(
            multipart_threshold=PART_BYTES,
            multipart_chunksize=max(PART_BYTES, size // MOST_PARTS),
            max_concurrency=PARTS_AT_ONCE,
        )
        config.max_in_memory_upload_chunks = PARTS_AT_ONCE
        # A request to a store that has gone silent must not keep a job that has given up from exiting.
        return TransferManager(self._client, config, executor_cls=DaemonPool)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns boto3's errors into ours. Their causes are dropped, since they may quote a request's headers."""
        from boto3.s3.transfer import S3TransferRetriesExceededError
        from botocore import exceptions

        try:
            yield
        except exceptions.ClientError as error:
            raise self._from_answer(error.response) from None
        except exceptions.NoCredentialsError:
            raise InputError(
                f"There are no keys for {self.url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY where the trainer "
                "runs, or AWS_EC2_METADATA_DISABLED=false to use an EC2 instance's role."
            ) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            exceptions.FlexibleChecksumError,
            exceptions.CredentialRetrievalError,
            S3TransferRetriesExceededError,
        ) as error:
            raise StoreDown(f"Cannot reach {self.url} ({type(error).__name__}).") from None
        except exceptions.BotoCoreError as error:
            raise InputError(f"Cannot use {self.url}: {redact(str(error))}") from None

    def _from_answer(self, answer: dict[str, Any]) -> Exception:
        code = answer.get("Error", {}).get("Code", "")
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in ("NoSuchKey", "404"):
            return Missing(f"An object under {self.url} is missing.")
        if code == "NoSuchBucket":
            return InputError(f"The bucket of {self.url} does not exist. Create it, or check AWS_ENDPOINT_URL.")
        if code == "NotImplemented":
            return InputError(f"The store of {self.url} lacks what a mirror needs, such as conditional writes.")
        if status >= 500 or code in PASSING or str(status) in PASSING:
            return StoreDown(f"The store of {self.url} answers {code or status}.")
        return InputError(f"The store refuses access to {self.url} ({code or status}). {KEYS}")


class _SummingReader:
    """Reads a file once from start to end, and sums what it has read. It has no `seek`, so boto3 reads it in order."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        self.digest = hashlib.sha256()
        self.size = 0

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(size)
        self.digest.update(data)
        self.size += len(data)
        return data


def _subscribers(progressed: Callable[[], None]) -> list[Any]:
    from boto3.s3.transfer import ProgressCallbackInvoker

    return [ProgressCallbackInvoker(lambda _: progressed())]

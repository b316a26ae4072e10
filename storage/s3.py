"""Keep objects on S3. Keys, region and endpoint come from the standard AWS variables."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import Loader
from botocore.session import Session

from .errors import BatchlineError, Missing, Unavailable
from .objects import ObjectStore
from .remote_files import Stamp, read_by_ranges

_CONFIG = Config(
    signature_version="s3v4",
    # Callers retry with their own patience, so one call should not hide an outage for long.
    connect_timeout=5,
    read_timeout=20,
    retries={"mode": "standard"},
    # Stores other than Amazon's reject its newer checksums. Shards and parts have hashes of their own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_IN_ONE_REQUEST = TransferConfig(multipart_threshold=5 * 10**9)  # S3 copies up to 5 GB so
_DENIED = ("403", "AccessDenied")
DELETED_AT_ONCE = 8
DESCRIPTIONS = Loader()  # of S3's API. Each session would parse its own, which takes a tenth of a second


class S3Store(ObjectStore):
    """Keep each key as an object below one prefix of a bucket. Nothing outside that prefix is touched."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        try:
            with self._explained():
                session = Session()
                session.register_component("data_loader", DESCRIPTIONS)
                self._client: Any = boto3.Session(botocore_session=session).client("s3", config=_CONFIG)
        except ValueError:
            raise BatchlineError(
                "the S3 endpoint (AWS_ENDPOINT_URL) must look like https://host or http://host:port"
            ) from None

    @contextmanager
    def _explained(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            where = f"s3://{self._bucket}/{self._prefix}{key}"
            if _code(error) == "NoSuchKey":
                raise Missing(f"{where} does not exist") from error
            raise Unavailable(f"cannot use {where}: {error}") from error

    def create(self) -> None:
        with self._explained():
            try:
                self._client.head_bucket(Bucket=self._bucket)
            except ClientError as error:
                if _code(error) in ("404", "NoSuchBucket"):
                    self._create_bucket()
                elif _code(error) in _DENIED:  # a policy may cover only our prefix
                    self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
                else:
                    raise

    def _create_bucket(self) -> None:
        region = self._client.meta.region_name
        place = {}
        if region not in ("us-east-1", "aws-global"):  # the default, which S3 refuses to be told
            place = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            self._client.create_bucket(Bucket=self._bucket, **place)
        except ClientError:  # fine if another `db upgrade` was quicker
            self._client.head_bucket(Bucket=self._bucket)

    @contextmanager
    def reader(self, key: str) -> Iterator[IO[bytes]]:
        with self._explained(key):
            try:
                body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"]
            except ClientError as error:
                # S3 denies a missing key to whoever may not list the whole bucket.
                if _code(error) in _DENIED and key not in self.keys(key):
                    raise Missing(f"s3://{self._bucket}/{self._prefix}{key} does not exist") from error
                raise
            with closing(body):
                yield body

    def put(self, key: str, data: bytes) -> None:
        with self._explained(key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)

    def put_file(self, key: str, file: IO[bytes]) -> None:
        with self._explained(key):
            self._client.upload_fileobj(file, self._bucket, self._prefix + key)

    def keys(self, prefix: str) -> list[str]:
        return sorted(self.stamps(prefix))

    def stamps(self, prefix: str) -> dict[str, Stamp]:
        with self._explained(prefix):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix
            )
            return {
                item["Key"].removeprefix(self._prefix): Stamp(item["Size"], item.get("ETag", "").strip('"'))
                for page in pages
                for item in page.get("Contents", [])
            }

    def stamp(self, key: str) -> Stamp:
        with self._explained(key):
            try:
                found = self._client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            except ClientError as error:
                if _code(error) == "404":
                    raise Missing(f"s3://{self._bucket}/{self._prefix}{key} does not exist") from error
                raise
        return Stamp(found["ContentLength"], found.get("ETag", "").strip('"'))

    def seekable_reader(self, key: str, size: int) -> IO[bytes]:
        def fetch(start: int, end: int) -> bytes:
            with self._explained(key):
                wanted = {
                    "Bucket": self._bucket,
                    "Key": self._prefix + key,
                    "Range": f"bytes={start}-{end - 1}",
                }
                with closing(self._client.get_object(**wanted)["Body"]) as body:
                    return body.read()

        return read_by_ranges(fetch, size)

    def move(self, key: str, target: str) -> None:
        source = {"Bucket": self._bucket, "Key": self._prefix + key}
        try:
            with self._explained(key):
                self._client.copy(source, self._bucket, self._prefix + target, Config=_IN_ONE_REQUEST)
        except Unavailable:
            self.stamp(key)  # which raises Missing. Stores differ in what they say of a copy of nothing
            raise
        self._delete_one(key)

    def delete(self, keys: list[str]) -> None:
        """Delete objects one by one, since the stores that have a bulk delete disagree on its checksum."""
        with ThreadPoolExecutor(DELETED_AT_ONCE) as pool:
            list(pool.map(self._delete_one, keys))

    def _delete_one(self, key: str) -> None:
        with suppress(Missing), self._explained(key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)


def _code(error: Exception) -> str | None:
    return error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None

"""Read files on Hugging Face's hub, Google Cloud Storage and Azure. Each library finds its own keys."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from typing import IO, Any

import fsspec

from .errors import Missing, Refused, Unavailable
from .remote_files import Stamp, read_by_ranges

_EXTRAS = {"gs": "gcs", "az": "azure"}
# What each library calls a file's version. The first that a file has is taken, so hashes of its content come first.
_VERSIONS = ("blob_id", "md5Hash", "crc32c", "etag", "mtime", "created")


class FsspecFiles:
    """Read the files of one bucket through fsspec. On the hub, the bucket is `datasets`."""

    def __init__(self, scheme: str, bucket: str) -> None:
        if scheme == "hf" and bucket != "datasets":
            raise Refused(f"hf://{bucket} is no data set. Name one as hf://datasets/OWNER/NAME/.")
        self._scheme = scheme
        self._bucket = bucket
        with self._explained(""):
            try:
                # A shared one would keep its listings from one tick of a schedule to the next.
                self._files: Any = fsspec.filesystem(scheme, skip_instance_cache=True)
            except ImportError:
                advice = f"In batchline's clone, run pip install '.[{_EXTRAS.get(scheme, '')}]'."
                raise Refused(f"{scheme}:// needs a library that is not installed. {advice}") from None

    def is_folder(self, key: str) -> bool:
        with self._explained(key):
            return self._files.isdir(self._path(key))

    def stamps(self, prefix: str) -> dict[str, Stamp]:
        try:
            with self._explained(prefix):
                found = self._files.find(self._path(prefix.rpartition("/")[0]), detail=True)
        except Missing:
            return {}
        keys = {path.lstrip("/").removeprefix(f"{self._bucket}/"): info for path, info in found.items()}
        return {key: _stamp_in(info) for key, info in keys.items() if key.startswith(prefix)}

    def stamp(self, key: str) -> Stamp:
        with self._explained(key):
            self._files.invalidate_cache()
            return _stamp_in(self._files.info(self._path(key)))

    def reader(self, key: str) -> Any:
        return self.seekable_reader(key, self.stamp(key).size)

    @contextmanager
    def seekable_reader(self, key: str, size: int) -> Iterator[IO[bytes]]:
        def fetch(start: int, end: int) -> bytes:
            with self._explained(key):
                file.seek(start)
                return file.read(end - start)

        with self._explained(key):
            file = self._files.open(self._path(key), "rb")
        with closing(file), read_by_ranges(fetch, size) as ranges:
            yield ranges

    def _path(self, key: str) -> str:
        return f"{self._bucket}/{key}".rstrip("/")

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        where = f"{self._scheme}://{self._path(key)}"
        try:
            yield
        except Refused:
            raise
        except FileNotFoundError:
            raise Missing(f"{where} does not exist, or you may not read it") from None
        except Exception as error:  # each library has its own
            cause = re.sub(r"\?\S+", "", str(error))  # a URL's query may hold a signature
            raise Unavailable(f"cannot use {where}: {cause[:300] or type(error).__name__}") from None


def _stamp_in(info: dict[str, Any]) -> Stamp:
    version = next((info[name] for name in _VERSIONS if info.get(name)), "")
    # A library may spell it in one way for a folder's files, and in another for one file.
    return Stamp(
        info["size"], str(version.timestamp() if isinstance(version, datetime) else version).strip('"')
    )

"""Files in an object store, through fsspec: S3, Google Cloud Storage or Azure Blob Storage."""

import errno
import io
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from itertools import chain
from typing import IO, Any, TypeVar

from distreg_storage.errors import FormatError, UnsafeStoreError

Item = TypeVar("Item")
Result = TypeVar("Result")

# An S3 client keeps this many connections, so more threads would only wait for one.
CONCURRENT_REQUESTS = 10
_BULK_DELETION = 1000
_CONFLICT_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
# In ``abfss://container@account``, what comes before the @ is part of the address.
_CONTAINER = re.compile(r"^(abfss?|wasbs?|az|oci)://[\w$-]+@")
_CREDENTIALS = re.compile(r"://([^/]*|[^/:]*:(?!\d+/)[^@]*)@|\?")
_STAMP_KEYS = ("size", "ETag", "etag", "generation", "mtime", "created")
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "abfs": "azure", "abfss": "azure", "az": "azure"}


def open_filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, which caches no listing, and the path there.

    Raises `FormatError` if the URL's scheme needs an extra that is not installed.
    """
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError:
        scheme = url.partition("://")[0]
        if scheme not in _EXTRAS:
            raise
        raise FormatError(
            f"A {scheme}:// URL needs the {_EXTRAS[scheme]!r} extra. Install it from the "
            f'project\'s folder with: pip install ".[{_EXTRAS[scheme]}]"'
        ) from None
    return filesystem, path


def download(filesystem: Any, path: str) -> bytes:
    """Read a whole file with one request."""
    # Unless it is told not to split the download, s3fs first asks for the file's size.
    options = {"max_concurrency": 1} if _is_s3(filesystem) else {}
    return bytes(filesystem.cat_file(path, **options))


def concurrently(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return the result of a request for each item, with several of them under way at a time."""
    items = list(items)
    if len(items) < 2:
        return [*map(request, items)]
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(request, items))


class RemoteFiles:
    """Files in an object store. Each process takes its credentials from its own environment."""

    is_remote = True

    def __init__(self, root: str) -> None:
        if _CREDENTIALS.search(_CONTAINER.sub("://", root)):
            raise FormatError(
                "A study's URL must not hold credentials or a query, since it is logged. "
                "Put them in the environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self.root = root.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFiles, (self.root,)

    @cached_property
    def _filesystem(self) -> Any:
        return open_filesystem(self.root)[0]

    def server(self) -> str:
        """Return the address of the S3 server, which its URLs leave out, or else an empty one."""
        client = getattr(self._filesystem, "s3", None)
        return "" if client is None else str(client.meta.endpoint_url)

    @contextmanager
    def _request(self, path: str) -> Iterator[str]:
        """Yield a file's URL, and raise any error of the store's client as `OSError`."""
        try:
            yield f"{self.root}/{path}"
        except FormatError:
            raise
        except Exception as error:
            # The Azure client gives a status, and gcsfs says only "Forbidden".
            status = getattr(error, "status_code", None)
            if status == HTTPStatus.FORBIDDEN or str(error).startswith("Forbidden: "):
                raise PermissionError(errno.EACCES, f"{self.root}/{path} is forbidden") from error
            if status == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(f"{self.root}/{path}") from error
            if isinstance(error, OSError):
                raise
            raise OSError(f"{self.root}/{path}: {error}") from error

    def open(self, path: str) -> IO[bytes]:
        with self._request(path) as url:
            return io.BytesIO(download(self._filesystem, url))

    def write(
        self,
        path: str,
        buffers: Sequence[bytes | memoryview],
        durable: bool,
        exclusive: bool = False,
    ) -> bool:
        data = b"".join(buffers)
        try:
            if exclusive:
                return self._create(path, data)
            with self._request(path) as url:
                self._filesystem.pipe_file(url, data, mode="overwrite")
        except FileNotFoundError as error:
            if _s3_response(error).get("Error", {}).get("Code") not in ("NoSuchBucket", None):
                raise
            bucket = "/".join(self.root.split("/")[:3])
            raise FormatError(
                f"There is no bucket {bucket}. Check its name, or create it first."
            ) from None
        return True

    def _create(self, path: str, data: bytes) -> bool:
        """Write a file, and return True, unless another writer has created it."""
        for pause in _CONFLICT_PAUSES:
            try:
                with self._request(path) as url:
                    self._filesystem.pipe_file(url, data, mode="create")
            except OSError as error:
                # s3fs recognizes only some servers' refusals, so the HTTP status decides.
                status = _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
                if status == HTTPStatus.NOT_IMPLEMENTED:
                    reason = "the store refuses conditional writes (If-None-Match)"
                    raise UnsafeStoreError(self.root, reason) from None
                if isinstance(error, FileExistsError) or status == HTTPStatus.PRECONDITION_FAILED:
                    # If a request succeeds but its response is lost, the client retries it and
                    # finds the file that it wrote itself. That counts as a successful write.
                    with suppress(FileNotFoundError), self._request(path) as url:
                        return download(self._filesystem, url) == data
                elif status != HTTPStatus.CONFLICT:
                    raise
                time.sleep(pause)  # Another write of this file is under way, and may yet fail.
            else:
                return True
        raise OSError(errno.EBUSY, f"{self.root}/{path} keeps conflicting with another write")

    def list(self, folder: str) -> Sequence[str]:
        return [*self.stamps(folder)]

    def stamps(self, folder: str) -> dict[str, str]:
        """Return, for each name directly under a folder, a token that changes with its content."""
        try:
            with self._request(folder) as url:
                entries = self._filesystem.ls(url, detail=True)
        except FileNotFoundError:
            return {}
        # A store may list a stray file, or a folder's own marker, as if it were inside itself.
        inside = self._filesystem._strip_protocol(url).rstrip("/")
        return {
            path.rpartition("/")[2]: str([entry.get(key) for key in _STAMP_KEYS])
            for entry in entries
            if (path := entry["name"].rstrip("/")) != inside
        }

    def delete(self, path: str) -> None:
        self.delete_all([path])

    def delete_all(self, paths: Sequence[str]) -> None:
        """Delete files or folders one after another or, on S3, many with each request."""
        # The name of a document tells that it is a file, which saves listing it as a folder.
        found = [[path] if path.endswith(".json") else [*self._sizes(path)] for path in paths]
        for files in [[*dict.fromkeys(chain(*found))]] if _is_s3(self._filesystem) else found:
            self._delete_files(files)

    def _delete_files(self, paths: Sequence[str]) -> None:
        if len(paths) < 2 or not _is_s3(self._filesystem):
            concurrently(self._delete_file, paths)
            return
        bucket, prefix, _ = self._filesystem.split_path(self.root)
        for start in range(0, len(paths), _BULK_DELETION):
            batch = paths[start : start + _BULK_DELETION]
            keys = [{"Key": f"{prefix}/{path}".lstrip("/")} for path in batch]
            with self._request(batch[0]):  # The bulk deletion of s3fs drops the errors.
                reply = self._filesystem.call_s3(
                    "delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True}
                )
            if reply.get("Errors"):
                concurrently(self._delete_file, batch)  # This raises the store's own reason.

    def _delete_file(self, path: str) -> None:
        with suppress(FileNotFoundError), self._request(path) as url:
            self._filesystem.rm_file(url)

    def size(self, folder: str) -> int:
        return sum(self._sizes(folder).values())

    def _sizes(self, folder: str) -> dict[str, int]:
        """Return the size of each file under a folder, or of a file itself, by path."""
        return {path: entry["size"] for path, entry in self._find(folder).items()}

    def _find(self, folder: str) -> dict[str, Mapping[str, Any]]:
        with self._request(folder) as url:
            found = self._filesystem.find(url, detail=True)
            if not isinstance(found, dict):  # For a file, adlfs gives a name without details.
                found = {name: self._filesystem.info(name) for name in found}
        top = len(self._filesystem._strip_protocol(self.root).rstrip("/")) + 1
        return {name[top:]: entry for name, entry in found.items()}

    def partial_files(self, folder: str) -> Sequence[str]:
        return []

    def free_space(self) -> int | None:
        return None


def _is_s3(filesystem: Any) -> bool:
    return hasattr(filesystem, "call_s3")


def _s3_response(error: OSError) -> Mapping[str, Any]:
    """Return the server's response that s3fs turned into this error, or else an empty one."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, Mapping) else {}

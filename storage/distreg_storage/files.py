"""Reading and writing whole files on a local disk, at a URL, or in a zip archive."""

import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

from distreg_storage.errors import DamagedError, FormatError

Buffers: TypeAlias = Sequence[bytes | memoryview]
PARTIAL_SUFFIX = ".partial"


class Files(Protocol):
    """Files under a `root`. Writes are atomic: a file appears whole or not at all."""

    root: str

    def open(self, path: str) -> IO[bytes]:
        """Open a file for reading, or raise `FileNotFoundError`."""

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        """Write the buffers, one after another, as a file, and return whether it was written.

        A `durable` file survives a power cut once this returns. An `exclusive` write leaves an
        existing file as it is, and returns False.
        """

    def list(self, folder: str) -> Sequence[str]:
        """Return the names directly under a folder, which need not exist."""

    def delete(self, path: str) -> None:
        """Remove a file or a folder, if it is there."""

    def size(self, folder: str) -> int:
        """Return the total bytes of the files under a folder, or the size of a file."""

    def partial_files(self, folder: str) -> Sequence[str]:
        """Return the temporary files under a folder, of writes in progress or interrupted."""

    def free_space(self) -> int | None:
        """Return the bytes that can still be written, or None if no limit is known."""


def files_at(location: str | os.PathLike[str]) -> Files:
    """Return the `Files` at a local path or an fsspec URL."""
    location = os.fspath(location).removeprefix("file://")
    return RemoteFiles(location) if "://" in location else LocalFiles(location)


class LocalFiles:
    """Files on a disk, written under a temporary name and then renamed or, if exclusive, linked."""

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))

    def open(self, path: str) -> IO[bytes]:
        try:
            return open(os.path.join(self.root, path), "rb")
        except NotADirectoryError as error:
            raise FileNotFoundError(path) from error

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        final = Path(self.root, path)
        new_folders = [folder for folder in final.parents if not folder.exists()]
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        try:
            with partial.open("wb") as file:
                file.writelines(buffers)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(partial, final)
        except FileExistsError:
            return False
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            _sync_folders(entry.parent for entry in [final, *new_folders])
        return True

    def list(self, folder: str) -> Sequence[str]:
        try:
            return os.listdir(os.path.join(self.root, folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, path: str) -> None:
        target = Path(self.root, path)
        if target.is_dir():
            shutil.rmtree(target, ignore_errors=True)
        else:
            with suppress(FileNotFoundError, NotADirectoryError):
                target.unlink()

    def size(self, folder: str) -> int:
        total = 0
        for path in self._files_under(folder):
            with suppress(FileNotFoundError):
                total += os.path.getsize(path)
        return total

    def partial_files(self, folder: str) -> Sequence[str]:
        found = [path for path in self._files_under(folder) if path.endswith(PARTIAL_SUFFIX)]
        return [Path(path).relative_to(self.root).as_posix() for path in found]

    def free_space(self) -> int | None:
        return shutil.disk_usage(self.root).free

    def _files_under(self, folder: str) -> Sequence[str]:
        top = os.path.join(self.root, folder)
        below = [os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names]
        return [top] if os.path.isfile(top) else below


def _sync_folders(folders: Iterable[Path]) -> None:
    """Sync folders, so that new names in them survive a power cut. Windows cannot do this."""
    for folder in folders if os.name == "posix" else ():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class RemoteFiles:
    """Files in an object store. Each process takes its credentials from its own environment."""

    def __init__(self, root: str) -> None:
        if "@" in root.split("/")[2] or "?" in root:
            raise FormatError(
                "A study's URL must not hold credentials or a query, since it is logged. "
                "Put them in the environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self.root = root.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFiles, (self.root,)

    @cached_property
    def _filesystem(self) -> Any:
        import fsspec

        return fsspec.filesystem(self.root.partition("://")[0], use_listings_cache=False)

    def _request(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the file system, and raise any error of its client as `OSError`."""
        try:
            return getattr(self._filesystem, method)(f"{self.root}/{path}", *arguments, **options)
        except OSError:
            raise
        except Exception as error:
            raise OSError(f"{self.root}/{path}: {error}") from error

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self._request("cat_file", path))

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        data = b"".join(buffers)
        try:
            self._request("pipe_file", path, data, mode="create" if exclusive else "overwrite")
        except FileExistsError:
            # If a request succeeds but its response is lost, the client retries it and finds the
            # file that it wrote itself. That counts as a successful write.
            return self.open(path).read() == data
        return True

    def list(self, folder: str) -> Sequence[str]:
        try:
            return [
                path.rstrip("/").rpartition("/")[2] for path in self._request("ls", folder, False)
            ]
        except FileNotFoundError:
            return []

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._request("rm", path, recursive=True)

    def size(self, folder: str) -> int:
        return sum(entry["size"] for entry in self._request("find", folder, detail=True).values())

    def partial_files(self, folder: str) -> Sequence[str]:
        return []

    def free_space(self) -> int | None:
        return None


class ZipFiles:
    """The members of an open archive. They are read in place, never extracted."""

    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        self._archive = archive
        self.root = root

    def open(self, path: str) -> IO[bytes]:
        try:
            # An uncompressed member is no larger than the archive, so it cannot be a zip bomb.
            if self._archive.getinfo(path).compress_type != zipfile.ZIP_STORED:
                raise DamagedError(path, "it is compressed")
            return io.BytesIO(self._archive.read(path))
        except KeyError as error:
            raise FileNotFoundError(path) from error
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError) as error:
            raise DamagedError(path, str(error)) from error

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        self._archive.writestr(zipfile.ZipInfo(path), b"".join(buffers))
        return True

    def _members_under(self, folder: str) -> Sequence[zipfile.ZipInfo]:
        return [file for file in self._archive.filelist if file.filename.startswith(f"{folder}/")]

    def list(self, folder: str) -> Sequence[str]:
        depth = folder.count("/") + 1
        return sorted({file.filename.split("/")[depth] for file in self._members_under(folder)})

    def delete(self, path: str) -> None:
        raise PermissionError(f"{self.root} is an archive: nothing can be deleted from it")

    def size(self, folder: str) -> int:
        return sum(file.file_size for file in self._members_under(folder))

    def partial_files(self, folder: str) -> Sequence[str]:
        return []

    def free_space(self) -> int | None:
        return None

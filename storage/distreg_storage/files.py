"""The `Files` protocol, and whole files on a local disk or in a zip archive."""

import errno
import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol, TypeAlias, TypeVar

from distreg_storage.errors import DamagedError, UnsafeStoreError
from distreg_storage.remote import RemoteFiles

Buffers: TypeAlias = Sequence[bytes | memoryview]
Result = TypeVar("Result")
PARTIAL_SUFFIX = ".partial"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)


class Readable(Protocol):
    """Files that can be opened by their paths."""

    def open(self, path: str) -> IO[bytes]:
        """Open a file for reading, or raise `FileNotFoundError`."""


class Writable(Protocol):
    """Files that can be written whole."""

    def write(self, path: str, buffers: Buffers, durable: bool, exclusive: bool = False) -> bool:
        """Write the buffers, one after another, as a file, and return whether it was written.

        A `durable` file survives a power cut once this returns. An `exclusive` write leaves an
        existing file as it is, and returns False.
        """


class Files(Readable, Writable, Protocol):
    """Files under a `root`. Writes are atomic: a file appears whole or not at all.

    If they are remote, each operation is a request, so that few and concurrent ones pay.
    """

    root: str
    is_remote: bool

    def list(self, folder: str) -> Sequence[str]:
        """Return the names directly under a folder, which need not exist."""

    def delete(self, path: str) -> None:
        """Remove a file or a folder, if it is there. Raise `OSError` if that is refused."""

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

    is_remote = False

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))

    def open(self, path: str) -> IO[bytes]:
        try:
            return self._look_up(path, lambda found: open(found, "rb"))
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
            if not exclusive:
                os.replace(partial, final)
            elif not self._link(partial, final):
                return False
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            _sync_folders(entry.parent for entry in [final, *new_folders])
        return True

    def list(self, folder: str) -> Sequence[str]:
        try:
            return self._look_up(folder, os.listdir)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, path: str) -> None:
        target = Path(self.root, path)
        try:
            if target.is_dir():
                shutil.rmtree(target, ignore_errors=True)  # Another process may be deleting it too.
                shutil.rmtree(target)  # If anything is left, this says why.
            else:
                target.unlink()
        except OSError as error:
            # A folder is not empty if a writer has just come back to it.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY):
                raise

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

    def _link(self, partial: Path, final: Path) -> bool:
        """Give a file its final name, and return True, unless that name is taken."""
        try:
            os.link(partial, final)
        except FileExistsError:
            # If its reply is lost, NFS repeats the request and finds the link that it has made.
            return partial.stat().st_nlink == 2
        except OSError as error:
            if error.errno in _NO_HARD_LINKS:
                reason = f"the disk cannot make hard links ({error.strerror})"
                raise UnsafeStoreError(self.root, reason) from None
            raise
        return True

    def _look_up(self, path: str, read: Callable[[str], Result]) -> Result:
        """Read a file or folder, even one that another machine has created since the last attempt.

        NFS remembers for up to a minute that a name was missing. Opening the folders above it makes
        the client ask the server again.
        """
        with suppress(FileNotFoundError):
            return read(os.path.join(self.root, path))
        with suppress(OSError):
            for folder in reversed(Path(path).parents):
                os.scandir(self.root / folder).close()
        return read(os.path.join(self.root, path))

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


class ZipFiles:
    """The members of an open archive. They are read in place, never extracted."""

    is_remote = False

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

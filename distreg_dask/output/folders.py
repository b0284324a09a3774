"""An output folder that workers fill, and that no reader can take for whole until it is.

Workers write their files under ``_distreg/``, which Parquet readers skip, so an earlier output
stays whole for as long as the work takes. The driver then publishes them, in this order:

1. It writes `INCOMPLETE`, on which every reader of Parquet fails, and deletes the *seal*: the files
   without which a reader cannot open the folder, such as Zarr's metadata.
2. It deletes the files that are no longer wanted, and moves the new ones into place.
3. It writes the seal, and deletes `INCOMPLETE`.

``_distreg/files.json`` lists each file that distreg has put in the folder, with a fingerprint of
what it was made from and of its size and time. So a file that was altered since is written again.
No other file is ever replaced or deleted.
"""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import quote

from distreg_dask.errors import InputError, RunError, listing, without_secrets
from distreg_dask.output.files import PathOrUrl
from distreg_dask.readers.filesystems import files_under, filesystem_of, is_local
from distreg_dask.readers.sources import make_stamp
from distreg_storage import FormatError, ZarrStore, fingerprint, lease
from distreg_storage.files import Buffers, Files, files_at
from distreg_storage.remote import concurrently

WORK = "_distreg"
INCOMPLETE = "0-incomplete.parquet"
_MANIFEST = f"{WORK}/files.json"
_EXPLANATION = b"distreg has not finished writing this folder. If it was stopped, run it again.\n"


@dataclass(frozen=True)
class StagedFile:
    """A file of an output. It has its `content` only if the worker could not write it."""

    path: str
    content: bytes | None = None


@dataclass(frozen=True)
class OutputStaging:
    """Where one run's files wait to be published. It is sent to the workers."""

    files: Files
    folder: str

    def put(self, path: str, buffers: Buffers) -> StagedFile:
        """Write a file, or return it for the driver to write if this process cannot."""
        with suppress(OSError, FormatError):
            # Without this check, a worker on another machine would write to a disk of its own.
            self.files.open(f"{self.folder}/token").close()
            self.files.write(self.place(path), buffers, durable=True)
            return StagedFile(path)
        return StagedFile(path, b"".join(buffers))

    def place(self, path: str) -> str:
        """Return where a file waits. No pattern such as ``**/*.parquet`` matches the name."""
        return f"{self.folder}/{quote(path, safe='').replace('%', '-')}.staged"


class OutputFolder:
    """A folder that this process alone is writing. `claim_folder` makes one."""

    def __init__(
        self, files: Files, confirm: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        self._files, self._confirm, self._say = files, confirm, say
        self._filesystem, self._root = filesystem_of(files.root)
        self._recorded, self._present = _read_manifest(files), _visible_files(files)
        self._staged: set[str] = set()
        self._relayed = False
        self.staging = OutputStaging(files, f"{WORK}/run-{uuid.uuid4().hex}")
        if foreign := sorted(self._present.keys() - self._recorded.keys() - {INCOMPLETE}):
            raise _not_ours(files, foreign)

    @property
    def is_new(self) -> bool:
        """Whether no run has begun to publish anything here."""
        return not self._recorded

    def holds(self, path: str, made_from: str) -> bool:
        """Return whether a file was made from the same things, and is as that run left it."""
        return path in self._present and self._recorded.get(path) == self._entry(path, made_from)

    def is_whole(self, wanted: Mapping[str, str], seal: Mapping[str, bytes]) -> bool:
        """Return whether `publish` would change nothing."""
        everything = _with_seal(wanted, seal)
        has_no_others = self._recorded.keys() == self._present.keys() == everything.keys()
        return has_no_others and all(map(self.holds, everything, everything.values()))

    def begin(self) -> None:
        """Delete what killed runs have left, and let the workers write."""
        if self.is_new:  # A reader would take a folder with no part for an empty table.
            self._files.write(INCOMPLETE, [_EXPLANATION], durable=True)
        for name in self._files.list(WORK):
            if name.startswith("run-"):
                self._files.delete(f"{WORK}/{name}")
        self._files.write(f"{self.staging.folder}/token", [b"."], durable=False)

    def receive(self, staged: Iterable[StagedFile]) -> None:
        """Take note of files that a worker has written, and write those that it could not."""
        for file in staged:
            if file.content is not None:
                self._files.write(self.staging.place(file.path), [file.content], durable=True)
                if not self._relayed:
                    self._say(
                        f"A worker cannot write to {self._files.root}, so this process writes its "
                        "files. A shared disk or a URL would spare it that."
                    )
                self._relayed = True
            self._staged.add(file.path)

    def publish(self, wanted: Mapping[str, str], seal: Mapping[str, bytes] = {}) -> None:
        """Make the folder hold the `wanted` files, each of which it `holds` or has received.

        `wanted` has the fingerprint of what each was made from. `seal` is written in its order.
        """
        files, staged = self._files, self._staged & wanted.keys()
        self._confirm()
        kept = {path: self._recorded[path] for path in wanted if path not in staged}
        self._record(dict.fromkeys([*self._recorded, *wanted, *seal], "") | kept)
        files.write(INCOMPLETE, [_EXPLANATION], durable=True)
        for path in [path for path in reversed([*seal]) if path in self._present]:
            files.delete(path)
        concurrently(files.delete, self._present.keys() - {*wanted, *seal, INCOMPLETE})
        concurrently(self._move, staged)
        for path, content in seal.items():
            files.write(path, [content], durable=True)
        files.delete(INCOMPLETE)
        self._present, everything = _visible_files(files), _with_seal(wanted, seal)
        self._record({path: self._entry(path, made_from) for path, made_from in everything.items()})

    def _entry(self, path: str, made_from: str) -> str:
        return fingerprint(made_from, self._present.get(path))

    def _move(self, path: str) -> None:
        source, target = (f"{self._root}/{name}" for name in (self.staging.place(path), path))
        if is_local(self._filesystem):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(source, target)
        else:
            self._filesystem.cp_file(source, target)  # The store copies it, and nothing is fetched.

    def _record(self, recorded: dict[str, str]) -> None:
        self._files.write(_MANIFEST, [json.dumps(recorded, indent=0).encode()], durable=True)
        self._recorded = recorded


@contextmanager
def claim_folder(location: PathOrUrl, say: Callable[[str], None]) -> Iterator[OutputFolder]:
    """Yield a folder that is new, empty or an earlier output, and keep other runs out of it.

    `say` is told if the driver has to write for the workers.
    """
    with ExitStack() as stack:
        try:
            files = files_at(location)
            names = files.list("")
            if WORK not in names and (visible := [name for name in names if name[:1] != "."]):
                raise _not_ours(files, sorted(visible))
            existed = "://" in files.root or os.path.exists(files.root)
            if not names and _is_file(files):
                raise FileExistsError(0, "it is a file")
            confirm = stack.enter_context(lease.exclusive(ZarrStore.at(f"{files.root}/{WORK}")))
        except lease.BusyError as error:
            reason = str(error).replace("the study", "it")
            raise RunError(f"Another run is writing {location}: {reason}.") from None
        except FormatError as error:
            raise InputError(str(error).replace("A study's", "An output's")) from None
        except (NotADirectoryError, FileExistsError, PermissionError) as error:
            raise InputError(
                f"{without_secrets(os.fspath(location))} cannot be written as a folder: "
                f"{error.strerror or error}. Choose another name."
            ) from None
        folder = OutputFolder(files, confirm, say)
        try:
            yield folder
        finally:
            with suppress(OSError):
                files.delete(folder.staging.folder)
                stack.close()
                if folder.is_new:
                    files.delete(WORK)
                    files.delete(INCOMPLETE)
                    if not existed:
                        os.rmdir(files.root)


def folder_stamp(location: PathOrUrl) -> str:
    """Return a text that changes whenever an output folder gains, loses or changes a file."""
    return fingerprint(_visible_files(files_at(location)))


def _with_seal(wanted: Mapping[str, str], seal: Mapping[str, bytes]) -> dict[str, str]:
    return {**wanted, **{path: fingerprint(content.hex()) for path, content in seal.items()}}


def _read_manifest(files: Files) -> dict[str, str]:
    try:
        with files.open(_MANIFEST) as file:
            return dict(json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _visible_files(files: Files) -> dict[str, str]:
    """Return the stamp of each file in a folder by its path, unless it is hidden or in `WORK`."""
    filesystem, root = filesystem_of(files.root)
    stamps = {}
    for place, details in files_under(filesystem, root).items():
        path = place[len(root) + 1 :]
        if not path.startswith(f"{WORK}/") and "/." not in f"/{path}":
            with suppress(FileNotFoundError):  # Another run has just deleted it.
                stamps[path] = _local_stamp(place) if is_local(filesystem) else make_stamp(details)
    return stamps


def _local_stamp(path: str) -> str:
    status = os.lstat(path)
    return f"{status.st_size}:{status.st_mtime_ns}"


def _is_file(files: Files) -> bool:
    filesystem, root = filesystem_of(files.root)
    return bool(filesystem.isfile(root))


def _not_ours(files: Files, names: list[str]) -> InputError:
    return InputError(
        f"{files.root} holds {listing(names)}, which distreg did not write there as an output. "
        "Choose a new or empty folder."
    )

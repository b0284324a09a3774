"""Searching one path, folder or pattern for the files and folders that hold data."""

from __future__ import annotations

import glob
import hashlib
import os
import posixpath
import re
import stat
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TypeAlias, cast
from zipfile import BadZipFile, ZipFile

from distreg_dask.errors import InputError, without_secrets
from distreg_dask.readers.filesystems import (
    Details,
    files_under,
    filesystem_of,
    find_matches,
    fixed_folder,
    has_buckets,
    is_local,
    is_outage,
    list_folder,
    require_bucket,
)
from distreg_dask.readers.lakes import DELTA, find_lake_tables, lake_table_around, refusal
from distreg_dask.readers.sources.names import (
    NOT_DATA,
    SHARD_NAME,
    format_of,
    is_hidden,
    is_parquet,
    split_name,
    table_files,
)
from distreg_dask.readers.sources.source import (
    Layout,
    Source,
    describe_error,
    make_stamp,
    modified_at,
)
from distreg_dask.readers.zipped import ZARR_MARKERS, zarr_prefix
from distreg_storage.remote import concurrently

# The table of a lake, if any, that each folder has been found to lie in.
Lakes: TypeAlias = dict[str, dict[str, str]]

# Beside other data, these are more often a backup, a model or an instrument's raw output.
_RESERVE_ENDINGS = (".zip", ".h5", ".hdf5", ".arrows", ".ipc")
_LABELS_NAME = re.compile(r"([a-z]+[_ -])?(labels?|targets?|outcomes?|metadata|manifest)", re.I)
_LABELS_BYTES = 1 << 20


def search_pattern(pattern: str, lakes: Lakes) -> PatternSearch:
    """Search a pattern. A failure of the network or the store is raised as `ConnectionError`."""
    try:
        search = PatternSearch(pattern, lakes)
        search.run()
    except InputError:
        raise
    except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
        name, reason = without_secrets(pattern), describe_error(error, pattern)
        if is_outage(error):
            raise ConnectionError(f"{name} could not be listed ({reason})") from None
        raise InputError(f"{name} cannot be opened ({reason}).") from None
    return search


class PatternSearch:
    """The `sources`, `faults`, `root` and `unread` files of one pattern, as in `Listing`."""

    def __init__(self, pattern: str, lakes: Lakes) -> None:
        self._pattern, self._lakes = pattern, lakes
        self._filesystem, self._path = filesystem_of(pattern)
        self._local = is_local(self._filesystem)
        self._web = pattern.startswith(("http://", "https://"))
        self.sources: list[Source] = []
        self.faults: dict[str, str] = {}
        self.root = ""
        self.unread: list[str] = []
        self._in_folders: set[str] = set()
        self._reserves: dict[str, Details] = {}

    def run(self) -> None:
        """List the pattern, and fill in the attributes."""
        path, details = self._path, None
        is_pattern = glob.has_magic(path) and not self._web
        # A name that looks like a pattern stands for itself if it exists. If its only wildcard is
        # *, it is among its own matches, which saves an object store two requests.
        matches, seen = None, list[str]()
        if is_pattern and has_buckets(self._filesystem) and not re.search(r"[?[]", path):
            matches, seen = find_matches(self._filesystem, path, self._record_fault)
            details = matches.get(path)
        else:
            try:
                details = self._as_folder(path) or self._examine(path, None)
            except OSError as error:
                if not is_pattern:
                    self._record_fault(path, error)
        if details is None and is_pattern:
            self.root = self._name(fixed_folder(path))
            if matches is None:
                matches, seen = find_matches(self._filesystem, path, self._record_fault)
            tables = find_lake_tables(self._filesystem, seen)
            for match, entry in self._outside(tables, matches).items():
                if not is_hidden(PurePosixPath(match).name):
                    self._visit(match, entry, listed=True)
            self._refuse_lake_files(fixed_folder(path), is_listed=True)
        else:
            # The name decides where it can, so that the root stays as files come and go.
            is_file = split_name(path)[1] or (details and not self._is_folder(details))
            name = self._name(path)
            self.root = posixpath.dirname(name) if is_file else name
            if details is not None:
                self._visit(path, details, listed=False)
                is_folder = self._is_folder(details)
                self._refuse_lake_files(path if is_folder else posixpath.dirname(path), is_folder)
        self._settle_reserves()
        if not self.sources and not self.faults:
            require_bucket(self._filesystem, path)

    def _refuse_lake_files(self, folder: str, is_listed: bool) -> None:
        """Put a fault in place of the Parquet sources, if their `folder` is in a lake's table."""
        others = [
            source
            for source in self.sources
            if source.layout != "partitioned"
            and not (source.layout == "file" and is_parquet(source.path))
        ]
        if self._web or len(others) == len(self.sources):
            return
        if (name := self._name(folder)) not in self._lakes:
            self._lakes[name] = lake_table_around(self._filesystem, folder, is_listed)
        for table, title in self._lakes[name].items():
            self.sources = others
            self.faults[self._name(table)] = refusal(self._name(table), title)

    def _outside(self, tables: dict[str, str], paths: dict[str, Details]) -> dict[str, Details]:
        """Leave out what lies inside a lake's `tables`. That is a fault, unless they are read."""
        outside = {}
        for path, details in paths.items():
            table = next((top for top in tables if path.startswith(f"{top}/")), None)
            if table is None:
                outside[path] = details
            elif table not in paths:
                self.faults[self._name(table)] = refusal(self._name(table), tables[table])
        return outside

    def _as_folder(self, path: str) -> Details | None:
        """Return the details and ``entries`` of a likely folder of an object store, if it is one.

        It has to be listed anyway, and asking first what it is would take two more requests.
        """
        if not has_buckets(self._filesystem) or "." in posixpath.basename(path):
            return None
        with suppress(FileNotFoundError, PermissionError):
            if entries := list_folder(self._filesystem, path):
                return {"type": "directory", "entries": entries}
        return None

    def _visit(self, path: str, details: Details, listed: bool) -> None:
        """Add the source at a path, or the sources in the folder there."""
        try:
            details = self._examine(path, details)
            if not self._is_folder(details):
                self.sources.append(self._file(path, details, listed))
                return
            entries = details.get("entries") or list_folder(self._filesystem, path)
            title = find_lake_tables(self._filesystem, entries).get(path)
            if title not in (None, DELTA):
                self.faults[self._name(path)] = refusal(self._name(path), title)
                return
            children = [PurePosixPath(child).name for child in entries]
            if layout := "delta" if title else _detect_layout(path, children):
                self._add_data_set(path, layout, listed)
                return
        except OSError as error:
            self._record_fault(path, error)
            return
        for child in self._select_data_entries(entries):
            if entries[child]["type"] != "directory" and child.lower().endswith(_RESERVE_ENDINGS):
                self._reserves[child] = entries[child]
            else:
                self._in_folders.add(child)
                self._visit(child, entries[child], listed=True)

    def _settle_reserves(self) -> None:
        """Take the files with `_RESERVE_ENDINGS` if the search found no other data but labels."""
        stems = {path: split_name(re.sub(r"(?i)\.zip$", "", path))[0] for path in self._reserves}
        taken: dict[tuple[str, str], str] = {}
        if stems and all(_holds_labels(source, {*stems.values()}) for source in self.sources):
            for path, kind in self._formats_by_content(stems).items():
                if kind:
                    taken.setdefault((posixpath.dirname(path), stems[path]), path)
        self._pass_over(sorted(stems.keys() - taken.values()))
        if taken:
            self._pass_over(s.path for s in self.sources if s.path in self._in_folders)
            self.sources = [s for s in self.sources if s.path not in self._in_folders]
        for path in taken.values():
            self._visit(path, self._reserves[path], listed=True)

    def _pass_over(self, paths: Iterable[str]) -> None:
        self.unread += [
            self._name(p) for p in paths if not NOT_DATA.fullmatch(posixpath.basename(p))
        ]

    def _select_data_entries(self, entries: Mapping[str, Details]) -> list[str]:
        """Return a folder's data files and subfolders, and add its other files to `unread`.

        Tables beside FCS or .npy files are left out, because they describe those files.
        """
        kinds = {}
        for path, details in sorted(entries.items()):
            name, (stem, kind) = PurePosixPath(path).name, split_name(path)
            title = stem if kind else PurePosixPath(name).stem
            if not is_hidden(name) and title.lower() not in ("readme", "license"):
                kinds[path] = "folder" if details["type"] == "directory" else kind
        named = {PurePosixPath(path).name.partition(".")[0] for path in kinds if kinds[path]}
        shards = []
        for path in [path for path, kind in kinds.items() if kind is None]:
            name = PurePosixPath(path).name
            if name.lower().endswith(".zip"):
                kinds[path] = "zarr"
            elif SHARD_NAME.fullmatch(name) and name not in named:
                shards.append(path)
        kinds |= self._formats_by_content(shards)
        samples = {"fcs", "npy"}
        wanted = {*samples, "folder"} if samples & {*kinds.values()} else {*kinds.values()} - {None}
        self._pass_over(path for path, kind in kinds.items() if kind not in wanted)
        return [path for path, kind in kinds.items() if kind in wanted]

    def _formats_by_content(self, paths: Iterable[str]) -> dict[str, str | None]:
        kinds = {path: split_name(path)[1] for path in paths}
        unknown = [path for path, kind in kinds.items() if kind is None]
        found = (map if self._local else concurrently)(self._format_by_content, unknown)
        return kinds | dict(zip(unknown, found, strict=True))

    def _format_by_content(self, path: str) -> str | None:
        """Return the format of a warehouse's shard or of a zipped store, or None for any other."""
        if self._local and not os.path.isfile(path):  # Reading a pipe would wait for ever.
            return None
        try:
            if path.lower().endswith(".zip"):
                with self._filesystem.open(path, "rb") as file, ZipFile(file) as archive:
                    return None if zarr_prefix(archive) is None else "zarr"
            kind = format_of(self._filesystem.cat_file(path, start=0, end=8))
            return kind if kind in ("parquet", "feather") else None
        except (OSError, BadZipFile) as error:
            if not self._local and is_outage(error):
                raise
        return None

    def _add_data_set(self, folder: str, layout: Layout, listed: bool) -> None:
        """Add a folder that is one source.

        A fault inside it is raised, unless it has `members` that can be read without the rest.
        """
        files, faults = {}, dict[str, OSError]()
        for path, details in files_under(self._filesystem, folder, faults.__setitem__).items():
            try:
                files[path] = self._examine(path, details)
            except OSError as error:
                faults[path] = error
        stamps = "\n".join(f"{path} {make_stamp(details)}" for path, details in files.items())
        stamp = hashlib.blake2b(os.fsencode(stamps), digest_size=16).hexdigest()
        modified = max(map(modified_at, files.values()), default=0)
        size = sum(details.get("size") or 0 for details in files.values())
        source = replace(self._source(folder, stamp, layout, listed, modified), size=size)
        data = table_files(folder, files) if layout == "partitioned" else []
        if layout == "partitioned":
            others = sorted(files.keys() - data)
            self._pass_over(path for path in others if not is_hidden(path[len(folder) :]))
        if all(
            "=" in posixpath.dirname(path[len(folder) :]) and split_name(path)[1] == "parquet"
            for path in data
        ):
            members = tuple(self._file(path, files[path], listed=True) for path in data)
            source = replace(source, members=members)
        for path, fault in faults.items():
            if not isinstance(fault, FileNotFoundError):  # Else a writer has just deleted it.
                if not source.members:
                    raise fault
                self._record_fault(path, fault)
        self.sources.append(source)

    def _file(self, path: str, details: Details, listed: bool) -> Source:
        source = self._source(path, make_stamp(details), "file", listed, modified_at(details))
        return replace(source, size=details.get("size") or 0)

    def _source(self, path: str, stamp: str, layout: Layout, listed: bool, time: float) -> Source:
        place = (self._filesystem, path)
        return Source(self._name(path), stamp, layout, listed, *place, None, time, root=self.root)

    def _examine(self, path: str, listed: Details | None) -> Details:
        """Return the details of a file or folder, given any that its folder's listing has."""
        if not self._local:
            return listed or cast(Details, self._filesystem.info(path))
        try:
            status = os.stat(path)  # fsspec rounds the time, and describes a link, not its target.
        except FileNotFoundError as error:
            raise _dangling_link(path) or error from None
        kind = "directory" if stat.S_ISDIR(status.st_mode) else "file"
        return {"type": kind, "size": status.st_size, "mtime_ns": status.st_mtime_ns}

    def _record_fault(self, path: str, error: OSError) -> None:
        """Record why a path cannot be examined, unless it is simply not there."""
        if not self._local and is_outage(error):
            raise error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            if not self._local or (link := _dangling_link(path)) is None:
                return
            error = link
        advice = " Check its permissions." if isinstance(error, PermissionError) else ""
        name, reason = self._name(path), describe_error(error, self._pattern)
        self.faults[name] = f"{name} cannot be opened ({reason}).{advice}"

    def _is_folder(self, details: Details) -> bool:
        return details["type"] == "directory" and not self._web

    def _name(self, path: str) -> str:
        return path if self._local else without_secrets(self._filesystem.unstrip_protocol(path))


def _holds_labels(source: Source, stems: set[str]) -> bool:
    """Return whether a table is named as labels are, or has a row each for some of the `stems`."""
    stem, kind = split_name(source.path)
    if source.layout != "file" or kind not in ("delimited", "workbook", "parquet", "json_lines"):
        return False
    if _LABELS_NAME.fullmatch(stem):
        return True
    if kind != "delimited" or not source.size:
        return False
    try:
        start = source.filesystem.cat_file(
            source.path, start=0, end=min(source.size, _LABELS_BYTES)
        )
    except OSError as error:
        if is_outage(error):
            raise
        return False
    rows = Counter[str]()
    for line in start.decode(errors="replace").splitlines()[1:]:
        cells = {cell.strip() for cell in re.split(r'[,;|"\t/\\]', line)}
        rows.update(stems & (cells | {re.sub(r"\.[a-zA-Z]\w*$", "", cell) for cell in cells}))
    return set(rows.values()) == {1}


def _dangling_link(path: str) -> OSError | None:
    """Return an error if a local path is missing because it, or a folder above, is a dead link."""
    for place in (PurePosixPath(path), *PurePosixPath(path).parents):
        if os.path.islink(place) and not os.path.exists(place):
            return OSError(f"the link {place.name} leads to nothing: mend it or delete it")
    return None


def _detect_layout(folder: str, children: list[str]) -> Layout | None:
    if ZARR_MARKERS.intersection(children):
        return "zarr"
    visible = [child for child in children if not is_hidden(child)]
    by_key = all("=" in child and split_name(child)[1] is None for child in visible)
    if visible and (by_key or split_name(folder)[1] == "parquet"):
        return "partitioned"
    return None

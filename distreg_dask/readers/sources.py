"""Expanding paths, folders, patterns, URLs and objects in memory into a list of sources."""

from __future__ import annotations

import glob
import hashlib
import io
import os
import posixpath
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import takewhile
from pathlib import PurePosixPath
from typing import IO, Any, Literal, TypeAlias, cast
from zipfile import BadZipFile, ZipFile

from distreg_dask.errors import InputError, counted, listing, without_secrets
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
from distreg_dask.readers.zipped import ZARR_MARKERS, zarr_prefix
from distreg_storage.remote import concurrently, download

Layout: TypeAlias = Literal["file", "zarr", "partitioned", "delta", "memory"]
# The table of a lake, if any, that each folder has been found to lie in.
_Lakes: TypeAlias = dict[str, dict[str, str]]

COMPRESSIONS = {".gz", ".bz2", ".xz"}
FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"], "delimited"),
    **dict.fromkeys([".jsonl", ".ndjson"], "json_lines"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".feather", ".arrow", ".arrows", ".ipc"], "feather"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".fcs", ".lmd"], "fcs"),
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys([".h5ad", ".h5", ".hdf5"], "h5ad"),
    ".zarr": "zarr",
}
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "feather",
    b"\xff\xff\xff\xff": "feather",
    b"\x93NUMPY": "npy",
    b"\x89HDF": "h5ad",
    b"PK\x03\x04": "workbook",
    b"FCS2.0  ": "fcs",
    b"FCS3.": "fcs",
}
_BARE_NAME = re.compile(r"[^.]+(\.c\d{3})?")
# The names that warehouses give to shards with no extension. Any other name may be that of a copy
# or an unfinished download, whose rows would count twice.
_SHARD_NAME = re.compile(
    r"""0\d{5}_\d+(_copy_\d+)?                                # Hive
    | [^.]*0{6}\d{6}                                          # BigQuery
    | \d{8}_\d{6}_\d{5}_[a-z\d]{5}[_-](bucket-)?[\da-f_-]+    # Trino and Athena
    | [^.]*\d{4}_part_\d+                                     # Redshift
    | part-([mr]-)?\d+(-(tid-)?[\da-f-]+)?(\.c\d{3})?         # Spark and Hadoop
    """,
    re.VERBOSE,
)
_LEFTOVER = re.compile(
    r".*(~|[._ -](te?mp|bak|backup|old|orig|copy|part|partial|crdownload|inprogress)_?)", re.I
)
_NOT_DATA = re.compile(
    r""".*\.(png|jpe?g|gif|bmp|svg|tiff?|webp|svs|ndpi | md5|sha\d*|crc|sig|asc
        | toml|ya?ml|ini|cfg|conf|lock|log | md|rst|pdf|docx?|pptx?|html? | py|r|sh|sql|ipynb)
    | (readme|license)(\..*)? | notes(\.txt)? | (md5|sha\d+)sums?(\.txt)? | thumbs\.db | makefile
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Beside other data, these are more often a backup, a model or an instrument's raw output.
_RESERVE_ENDINGS = (".zip", ".h5", ".hdf5", ".arrows", ".ipc")
_LABELS_NAME = re.compile(r"([a-z]+[_ -])?(labels?|targets?|outcomes?|metadata|manifest)", re.I)
_LABELS_BYTES = 1 << 20
# A file of an object store is fetched whole up to this size, since its client reads as far ahead.
_DOWNLOAD_BYTES = 32 << 20
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")
_STAMP_KEYS = ("size", "ETag", "etag", *_TIME_KEYS)


@dataclass(frozen=True)
class Source:
    """One file, one folder that is a single data set, or one object in memory.

    Attributes
    ----------
    name : str
        The absolute path, or the URL without its credentials and query. It is empty for an object
        in memory.
    stamp : str
        A token, made from sizes and modification times or ETags, that changes whenever the content
        does. Making it reads no content.
    layout : {"file", "zarr", "partitioned", "delta", "memory"}
        Whether it is a file, a Zarr store, a partitioned Parquet folder, a Delta table or an
        object in memory.
    listed : bool
        Whether it was found in a folder or by a pattern, rather than named by the user.
    filesystem, path
        The fsspec file system that holds it, and its path there.
    content
        The frame, AnnData or `Bags`, if it is in memory.
    members : tuple of Source
        The files of a folder of ``key=value`` partitions, if each can also be read on its own.
    size : int
        The bytes of its files, or 0 if that is not known.
    passed_over : tuple of str
        The names of the files in the same folders that were not taken for data. `expand` gives
        them to its first source.
    root : str
        The folder that it was searched for in, spelled as `name` is.

    Examples
    --------
    >>> (source,) = expand({"bag": ["a"], "x": [1.5]})
    >>> source.layout, source.display_name
    ('memory', 'the dict')
    """

    name: str
    stamp: str
    layout: Layout = "file"
    listed: bool = field(default=False, compare=False)
    filesystem: Any = field(default=None, repr=False, compare=False)
    path: str = field(default="", repr=False, compare=False)
    content: Any = field(default=None, repr=False, compare=False)
    _modified: float = field(default=0.0, repr=False, compare=False)
    members: tuple[Source, ...] = field(default=(), repr=False, compare=False)
    size: int = field(default=0, repr=False, compare=False)
    _display_name: str = field(default="", repr=False, compare=False)
    passed_over: tuple[str, ...] = field(default=(), repr=False, compare=False)
    root: str = field(default="", repr=False, compare=False)

    @property
    def display_name(self) -> str:
        """The name to use in messages. A path inside the working folder is made relative."""
        if self.layout == "memory":
            return f"the {type(self.content).__name__}"
        return self._display_name or self.name.removeprefix(os.getcwd() + os.sep)

    @property
    def may_have_portions(self) -> bool:
        """Whether its name and layout suggest a format that several tasks can read at once."""
        is_folder = self.layout in ("zarr", "partitioned")
        return is_folder or _is_parquet(self.name) or split_name(self.name)[1] in ("npy", "h5ad")

    def for_worker(self) -> Source:
        """Return a small copy that has the same `display_name` in any working folder."""
        return replace(self, members=(), passed_over=(), _display_name=self.display_name)

    def open(self) -> IO[bytes]:
        """Open the file for reading bytes."""
        if 0 < self.size <= _DOWNLOAD_BYTES and has_buckets(self.filesystem):
            return io.BytesIO(download(self.filesystem, self.path))
        return cast(IO[bytes], self.filesystem.open(self.path, "rb"))

    def modified(self) -> float:
        """Return when its newest file had last changed at the time of listing.

        Returns
        -------
        float
            Seconds since the epoch, or 0 if the store cannot say.
        """
        return self._modified


@dataclass(frozen=True)
class Listing:
    """What some patterns stand for at one moment, and what of it could not be examined.

    Attributes
    ----------
    sources : list of Source
        Each source once, in the order of the patterns.
    faults : dict
        A sentence for each dangling link, entry that cannot be examined and folder that cannot be
        listed, by the name that a source there would have. Nothing is known of what is at or below
        such a name. A Zarr store with a fault inside is a fault as a whole. A partitioned folder
        with one cannot be read, but its `members` can.
    root : str
        The deepest folder that holds the fixed part of every pattern, spelled as the sources' names
        are. It is empty if there is no such folder, as for patterns in two buckets.
    passed_over : tuple of str
        The names of the files in the folders that were not taken for data, except hidden ones and
        those that plainly hold none, such as pictures.

    Examples
    --------
    >>> list_sources("/no-such-folder/*/*.csv")
    Listing(sources=[], faults={}, root='/no-such-folder')
    """

    sources: list[Source]
    faults: dict[str, str]
    root: str
    passed_over: tuple[str, ...] = field(default=(), repr=False)


def list_sources(patterns: Any) -> Listing:
    """List the sources under some patterns, and go on past any entry that cannot be examined.

    Parameters
    ----------
    patterns
        A path, folder, pattern or URL, or a list of them. One that matches nothing is no fault.

    Returns
    -------
    Listing
        The sources, the faults and the folder that holds them all.

    Raises
    ------
    InputError
        If a pattern is not valid, or its bucket does not exist.
    ConnectionError
        If a remote store fails to answer, so that the listing should be tried again.

    Examples
    --------
    >>> list_sources(["/no-such-folder/a", "/no-such-folder/b/c.csv"]).root
    '/no-such-folder'
    """
    lakes: _Lakes = {}
    searches = [_search(os.fspath(pattern), lakes) for pattern in _as_list(patterns)]
    sources: dict[str, Source] = {}
    for source in (source for search in searches for source in search.sources):
        sources.setdefault(source.name, source)
    faults = {name: text for search in searches for name, text in search.faults.items()}
    others = tuple(name for search in searches for name in search.unread if name not in sources)
    root = _common_folder([search.root for search in searches])
    return Listing(list(sources.values()), faults, root, others)


def expand(patterns: Any, *, allow_empty: bool = False) -> list[Source]:
    """List the sources that paths, folders, patterns, URLs, frames or `Bags` stand for.

    Parameters
    ----------
    patterns
        One such input, or a list, tuple, set or iterator of them.
    allow_empty : bool
        Whether a path or pattern may match nothing. By default, that raises `InputError`.

    Returns
    -------
    list of Source
        Each source once, in the order given. The matches of a folder or pattern are sorted by name.

    Raises
    ------
    InputError
        If any entry is a dangling link or cannot be examined, or any folder cannot be listed.

    Examples
    --------
    >>> expand("no-such-folder/*.csv", allow_empty=True)
    []
    """
    sources: dict[object, Source] = {}
    unread: list[str] = []
    lakes: _Lakes = {}
    for pattern in _as_list(patterns):
        if not isinstance(pattern, str | os.PathLike):
            listed = isinstance(pattern, Source)
            sources[id(pattern)] = pattern if listed else Source("", "", "memory", content=pattern)
            continue
        found = _search(os.fspath(pattern), lakes)
        if found.faults:
            first, *others = found.faults.values()
            raise InputError(first + (f" {len(others):,} more cannot be read." if others else ""))
        if not found.sources and not allow_empty:
            if found.unread:
                raise InputError(
                    f"{without_secrets(os.fspath(pattern))} has no data file. "
                    f"{passed_over_warnings(found.unread)[0]}"
                )
            raise InputError(
                f"{without_secrets(os.fspath(pattern))}: there is no such file, or no data file in "
                "that folder or matching that pattern. Check the path."
            )
        for source in found.sources:
            sources.setdefault(source.name, source)
        unread += found.unread
    result = list(sources.values())
    if result and (passed_over := tuple(name for name in unread if name not in sources)):
        result[0] = replace(result[0], passed_over=passed_over)
    return result


def passed_over_warnings(names: Iterable[str]) -> list[str]:
    """Return a warning that names the files of a folder that are not read, if there are any."""
    if not (short := [name.removeprefix(os.getcwd() + os.sep) for name in dict.fromkeys(names)]):
        return []
    return [
        f"Passed over {counted(len(short), 'file')} with an unknown extension, or beside data "
        f"of another kind: {listing(short)}. To read such files, give their names or a pattern."
    ]


def format_of(start: bytes) -> str | None:
    """Return the format that a file's first eight bytes show, if they show one."""
    return next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)


def is_anndata_object(data: object) -> bool:
    """Recognise an AnnData in memory, without importing the library."""
    return all(hasattr(type(data), name) for name in ("obs", "obsm", "layers", "var_names"))


def as_partitioned(sources: list[Source]) -> Source | None:
    """Return the sources' folder as one table if they are all its files and are Parquet."""
    if not all(source.layout == "file" and _is_parquet(source.name) for source in sources):
        return None
    first = sources[0]
    folder = posixpath.commonpath([source.path for source in sources])
    try:
        files = [folder] if folder == first.path else list(files_under(first.filesystem, folder))
    except PermissionError:
        return None
    if set(table_files(folder, files)) != {source.path for source in sources}:
        return None
    name = first.name.removesuffix(first.path[len(folder) :])
    stamp = " ".join(source.stamp for source in sources)
    modified = max(source.modified() for source in sources)
    whole = Source(name, stamp, "partitioned", False, first.filesystem, folder, None, modified)
    return replace(whole, passed_over=first.passed_over)


def table_files(root: str, paths: Iterable[str]) -> list[str]:
    """Return those of the files below a folder of Parquet that hold its rows.

    A file with an unusual name counts only in a partition that has no file with a usual one.
    """
    places = {path: posixpath.split(path) for path in paths if not is_hidden(path[len(root) :])}
    named = {place for place in places.values() if split_name(place[1])[1] == "parquet"}
    twins = {(folder, name.partition(".")[0]) for folder, name in named}
    usual = named | (
        {place for place in places.values() if _SHARD_NAME.fullmatch(place[1])} - twins
    )
    filled = {folder for folder, _ in usual}
    return [
        path
        for path, (folder, name) in places.items()
        if (folder, name) in usual
        or not (
            folder in filled
            or (usual and "=" not in posixpath.basename(folder))
            or _LEFTOVER.fullmatch(name)
            or _NOT_DATA.fullmatch(name)
        )
    ]


def describe_error(error: Exception, address: str) -> str:
    """Summarize a library's error in one short line that is safe to print.

    If `address` holds secrets, only the error's type is given, since its text may quote them.
    """
    text = str(error) if without_secrets(address) == address else ""
    return re.sub(r"[^ -~]+", " ", without_secrets(text)).strip()[:160] or type(error).__name__


def split_name(path: str) -> tuple[str, str | None]:
    """Split a path into its stem and format: ``a/b.csv.gz`` gives ``("b", "delimited")``."""
    file = PurePosixPath(path.replace("\\", "/"))
    if file.suffix.lower() in COMPRESSIONS or file.name.lower().endswith(".zarr.zip"):
        file = PurePosixPath(file.stem)
    kind = FORMATS.get(file.suffix.lower())
    return (file.stem if kind else file.name), kind


def is_hidden(relative_path: str) -> bool:
    """Return whether a path holds no data, but a lock, a marker or a download in progress."""
    return any(
        part.startswith((".", "~$"))
        or part.endswith("_$folder$")
        or (part.startswith("_") and not split_name(part)[1] and "=" not in part)
        for part in relative_path.split("/")
    )


def _is_parquet(path: str) -> bool:
    """Return whether a file is named as Parquet is, with its extension or as a bare shard."""
    name = posixpath.basename(path)
    return split_name(name)[1] == "parquet" or bool(_BARE_NAME.fullmatch(name))


def _as_list(patterns: Any) -> list[Any]:
    return list(patterns) if isinstance(patterns, list | tuple | set | Iterator) else [patterns]


def _common_folder(folders: list[str]) -> str:
    columns = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]
    common = "/".join(shared)
    if not shared or common.endswith(":/"):  # URLs may have only their scheme in common.
        return ""
    return common or "/"


def _search(pattern: str, lakes: _Lakes) -> _PatternSearch:
    try:
        search = _PatternSearch(pattern, lakes)
        search.run()
    except InputError:
        raise
    except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
        name, reason = without_secrets(pattern), describe_error(error, pattern)
        if is_outage(error):
            raise ConnectionError(f"{name} could not be listed ({reason})") from None
        raise InputError(f"{name} cannot be opened ({reason}).") from None
    return search


class _PatternSearch:
    """The `sources`, `faults`, `root` and `unread` files of one pattern, as in `Listing`."""

    def __init__(self, pattern: str, lakes: _Lakes) -> None:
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
            and not (source.layout == "file" and _is_parquet(source.path))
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
            self._name(p) for p in paths if not _NOT_DATA.fullmatch(posixpath.basename(p))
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
            elif _SHARD_NAME.fullmatch(name) and name not in named:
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
        modified = max(map(_modified_at, files.values()), default=0)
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
        source = self._source(path, make_stamp(details), "file", listed, _modified_at(details))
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


def make_stamp(details: Details) -> str:
    """Return a text that changes when a file does, from its size and its time or ETag."""
    keys = ("size", "mtime_ns") if "mtime_ns" in details else _STAMP_KEYS
    return ":".join(str(details[key]) for key in keys if key in details)


def _modified_at(details: Details) -> float:
    """Return a file's time in seconds. A store may give it as a number, a date or text."""
    if "mtime_ns" in details:
        return float(details["mtime_ns"] / 1e9)
    time = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    try:
        time = datetime.fromisoformat(time) if isinstance(time, str) else time
        return time.timestamp() if isinstance(time, datetime) else float(time)
    except (TypeError, ValueError):
        return 0.0
